"""Logging into the server's error log, in its format, from processes that it knows nothing of."""

import contextlib
import functools
import json
import logging
import os
import re
import stat
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from select import PIPE_BUF, POLLOUT
from time import monotonic
from typing import Any

from .._core import own_code
from .._core.text import printable_lines
from . import native

log = logging.getLogger("gsyncinvoke")

_LONGEST_WRITE = 0.1
_TEXT = (
    "%(asctime)s [%(process)d] [%(levelname)s] %(name)s: %(message)s",
    "[%Y-%m-%d %H:%M:%S %z]",
)
# A socket that polls as writable has room for this much.
_LARGEST_WRITE = 2**16
_COUNTERS = 512
_COUNTER_BYTES = 8

_DATE_AND_TIME = re.compile(r"\d\d:\d\d:\d\d")
_DAY = 86400


@dataclass(frozen=True)
class LogTarget:
    """Where and how the server logs."""

    path: str | None = None  # None: `stream`
    level: int = logging.INFO
    capture_output: bool = False
    stream: int = 2
    json_template: Any = None  # None: lines of text
    drop_counts: str | None = None  # the file in which dropped records are counted


class LogFile(logging.Handler):
    """Writes records to the server's log, and drops them while the log takes no more.

    gunicorn tells only its own workers of a rotation, so this handler watches the path.
    """

    def __init__(self, target: LogTarget, modules: Sequence[str] = ()) -> None:
        """`modules` are those of the application."""
        super().__init__()
        self.target = target
        self._modules = modules
        self.fd = os.dup(target.stream)
        self._identity = (0, 0)
        self._dropped = 0
        self._in_mid_line = False
        os.register_at_fork(after_in_child=lambda: setattr(self, "_dropped", 0))
        template = target.json_template
        self.setFormatter(JsonFormatter(template) if template else logging.Formatter(*_TEXT))
        if stat.S_ISFIFO(os.fstat(self.fd).st_mode):
            # Setting O_NONBLOCK on the copy would set it for every process that shares the pipe.
            with contextlib.suppress(OSError):
                _open_as(f"/proc/self/fd/{self.fd}", self.fd)
        self.follow()

    def follow(self) -> None:
        if self.target.path is None:
            return
        # Until the server has made the new file, the old one is the log.
        with contextlib.suppress(OSError):
            found = os.stat(self.target.path)
            if (found.st_dev, found.st_ino) != self._identity:
                _open_as(self.target.path, self.fd)
                for fd in (1, 2) if self.target.capture_output else ():
                    _open_as(self.target.path, fd)
                    os.set_blocking(fd, True)
                self._identity = (found.st_dev, found.st_ino)

    def emit(self, record: logging.LogRecord) -> None:
        self.follow()
        try:
            text = self.format(record)
        except Exception:
            problem = f"Cannot format a record of {record.pathname}:{record.lineno}"
            text = self._notice(f"{problem}: {traceback.format_exc(0).strip()}")
        if record.name == log.name and not self.target.json_template:
            # Our records quote users' exceptions, which may hold escape codes.
            text = printable_lines(text)
        if self._dropped:
            notice = f"{self._dropped} log records were dropped, because the log took no more"
            text = f"{self._notice(notice)}\n{text}"
        # While records are being dropped, waiting for each would slow every call.
        if self._write(text, 0.0 if self._dropped else _LONGEST_WRITE):
            self._dropped = 0
        else:
            self._dropped += 1
            self._count_drop()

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
            self._enable_own_records(root)

    def _enable_own_records(self, root: logging.Logger) -> None:
        """The application logs at the server's level, unless it sets a level itself.

        Lowering the root's level would do so for libraries too, and they log URLs with their
        secrets. No logger's level can stand for "the application's": it may use any name.
        """
        is_enabled_for, lowest = logging.Logger.isEnabledFor, self.target.level
        roots = own_code.find_roots(self._modules)

        def is_enabled(logger: logging.Logger, level: int) -> bool:
            return is_enabled_for(logger, level) or (
                lowest <= level < logging.WARNING
                and level > logger.manager.disable
                and self in root.handlers
                and _has_default_level(logger)
                and _is_application(_find_source(logger), roots)
            )

        logging.Logger.isEnabledFor = is_enabled  # type: ignore[method-assign, assignment]

    def _notice(self, text: str) -> str:
        return self.format(logging.LogRecord(log.name, logging.WARNING, "", 0, text, (), None))

    def _write(self, text: str, seconds: float) -> bool:
        data = b"\n" * self._in_mid_line + f"{text}\n".encode(errors="backslashreplace")
        give_up = monotonic() + seconds
        poller = native.poll()
        poller.register(self.fd, POLLOUT)
        with contextlib.suppress(OSError):
            may_block = os.get_blocking(self.fd) and stat.S_ISFIFO(os.fstat(self.fd).st_mode)
            while data and poller.poll(native.poll_ms(give_up - monotonic())):
                with contextlib.suppress(BlockingIOError):
                    written = os.write(self.fd, data[: PIPE_BUF if may_block else _LARGEST_WRITE])
                    data = data[written:]
                    self._in_mid_line = bool(data)
        return not data

    def _count_drop(self) -> None:
        """Processes use different counters, so that they need no lock."""
        if self.target.drop_counts is None:
            return
        at = os.getpid() % _COUNTERS * _COUNTER_BYTES
        with contextlib.suppress(OSError), open(self.target.drop_counts, "r+b", 0) as file:
            count = int.from_bytes(os.pread(file.fileno(), _COUNTER_BYTES, at), sys.byteorder)
            os.pwrite(file.fileno(), (count + 1).to_bytes(_COUNTER_BYTES, sys.byteorder), at)


def _has_default_level(logger: logging.Logger) -> bool:
    while logger.parent is not None and not (logger.level or logger.disabled):
        logger = logger.parent
    return logger.parent is None and logger.level == logging.WARNING


def _find_source(logger: logging.Logger) -> str:
    """The file of the package that the logger is named after, or else the file that logs."""
    package = logger.name.partition(".")[0]
    path = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    if isinstance(path, str) and package not in sys.stdlib_module_names:
        return path
    frame = sys._getframe(2)
    while frame.f_globals is vars(logging) and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_filename


def _is_application(path: str, roots: Sequence[str]) -> bool:
    """`pip install --target` puts libraries outside site-packages, even beside the application."""
    return own_code.is_own(path, roots) and (
        path.startswith(tuple(roots)) or not _was_installed_by_pip(path)
    )


@functools.cache
def _was_installed_by_pip(path: str) -> bool:
    for folder in map(Path, filter(None, sys.path)):
        if Path(path).is_relative_to(folder):
            line = b"\n%s," % os.fsencode(Path(path).relative_to(folder))
            with contextlib.suppress(OSError):
                records = folder.glob("*.dist-info/RECORD")
                if any(line in b"\n" + each.read_bytes() for each in records):
                    return True
    return False


def create_drop_counts(path: str) -> None:
    """Real zeros, so that counting works on a full disk."""
    with open(path, "xb") as file:
        file.write(bytes(_COUNTERS * _COUNTER_BYTES))


def read_drop_counts(path: str) -> int:
    with open(path, "rb") as file:
        return sum(memoryview(file.read()).cast("Q"))


def _open_as(path: str, fd: int) -> None:
    opened = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
    os.dup2(opened, fd, inheritable=fd <= 2)
    native.close(opened)


def find_json_template(formatter: logging.Formatter) -> Any:
    """The shape of the server's JSON records, or None if they are not JSON.

    The formatter is the user's code, which the supervisor must not run. So the server formats one
    sample record, and each value that came from an attribute is replaced by "%(attribute)s".
    """
    record = logging.LogRecord(
        "sample.name", logging.WARNING, "/sample/path.py", 987654, "sample text", (), None, "sample"
    )
    try:
        sample = json.loads(formatter.format(record))
    except Exception:
        return None
    attributes = _attributes(record)

    def generalize(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: generalize(each) for key, each in value.items()}
        for name, known in attributes.items():
            if known and value in (known, str(known)):
                return f"%({name})s"
        if isinstance(value, str) and _DATE_AND_TIME.search(value):
            return "%(iso_time)s"
        if isinstance(value, (int, float)) and abs(value - record.created) < _DAY:
            return "%(created)s"
        if isinstance(value, str):
            # A value such as "path.py:987654" or "WARNING sample text".
            value = value.replace("%", "%%")
            for name in ("message", "name", "levelname", "pathname", "filename", "lineno"):
                value = value.replace(str(attributes[name]), f"%({name})s")
        return value

    template = generalize(sample)
    return template if isinstance(sample, dict) and "%(message)s" in str(template) else None


class JsonFormatter(logging.Formatter):
    """Fills in a template. A traceback is part of the message."""

    def __init__(self, template: Any) -> None:
        super().__init__()
        self._template = template

    def format(self, record: logging.LogRecord) -> str:
        attributes = {**_attributes(record), "message": super().format(record)}

        def fill(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: fill(each) for key, each in value.items()}
            if not isinstance(value, str):
                return value
            whole = re.fullmatch(r"%\((\w+)\)s", value)
            return attributes[whole[1]] if whole else value % attributes

        return json.dumps(fill(self._template), default=str)


def _attributes(record: logging.LogRecord) -> dict[str, Any]:
    names = "name levelname levelno pathname filename module lineno funcName process thread created"
    moment = datetime.fromtimestamp(record.created, timezone.utc)
    return {
        "message": record.getMessage(),
        "lower_levelname": record.levelname.lower(),
        "iso_time": moment.isoformat(timespec="milliseconds"),
        **{name: getattr(record, name) for name in names.split()},
    }
