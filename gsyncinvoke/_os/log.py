"""Logging into the server's error log, from processes that the server knows nothing of."""

import contextlib
import logging
import os
import sys
from dataclasses import dataclass

from .._core.text import printable_lines
from . import native

log = logging.getLogger("gsyncinvoke")


@dataclass(frozen=True)
class LogTarget:
    path: str | None = None  # None: standard error
    level: int = logging.INFO
    capture_output: bool = False


class LogFile(logging.Handler):
    """gunicorn tells only its own workers of a rotation, so this one watches the path."""

    def __init__(self, target: LogTarget) -> None:
        super().__init__()
        self.target = target
        self.fd = os.dup(2)
        self._identity = (0, 0)
        self.setFormatter(
            logging.Formatter(
                "%(asctime)s [%(process)d] [%(levelname)s] %(name)s: %(message)s",
                "[%Y-%m-%d %H:%M:%S %z]",
            )
        )
        self.follow()

    def follow(self) -> None:
        if self.target.path is None:
            return
        # Until the server has made the new file, the old one is the log.
        with contextlib.suppress(OSError):
            found = os.stat(self.target.path)
            if (found.st_dev, found.st_ino) != self._identity:
                fd = os.open(self.target.path, os.O_WRONLY | os.O_APPEND)
                os.dup2(fd, self.fd, inheritable=False)
                if self.target.capture_output:
                    os.dup2(fd, 1)
                    os.dup2(fd, 2)
                native.close(fd)
                self._identity = (found.st_dev, found.st_ino)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.follow()
            text = self.format(record)
            if record.name == log.name:
                # Ours quote users' exceptions.
                text = printable_lines(text)
            os.write(self.fd, f"{text}\n".encode(errors="backslashreplace"))
        except Exception:
            self.handleError(record)

    def install(self) -> None:
        """Take the library's own records. Call it again after the user's code has set up logging,
        which may have disabled the logger."""
        log.handlers[:] = [self]
        log.setLevel(self.target.level)
        log.propagate = log.disabled = False

    def adopt_root(self) -> None:
        """Take the user's records too, unless the user has chosen a place for them."""
        root = logging.getLogger()
        if not root.handlers:
            root.addHandler(self)
            if root.level == logging.WARNING:
                root.setLevel(self.target.level)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
