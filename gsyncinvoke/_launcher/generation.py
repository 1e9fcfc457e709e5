"""Launching a supervisor, and holding its lifeline.

The lifeline is a pipe. Forked processes inherit it and exec'd ones do not, so a generation lives
exactly as long as its server or one of that server's web workers.
"""

import contextlib
import os
import signal
import sys
import time

from .._core.context import Binding
from .._core.errors import ConfigError
from .._os import native
from .._os.control_socket import Inbox
from .._protocol import runtime
from .._supervisor.spec import HURRY, STOP, Spec

# A starting supervisor writes something every second or so.
_SILENCE = 60.0
_BETWEEN_REVIVALS = 1.0
# The application's directories come last here, so that they hide none of the supervisor's imports.
_BOOT = (
    "import sys; sys.path[:] = [p for p in sys.path if p] + sys.argv[5:]; "
    "from gsyncinvoke._supervisor.main import main; main()"
)


def default_temp_dir() -> str:
    import tempfile

    try:
        return tempfile.gettempdir()
    except FileNotFoundError as error:
        raise ConfigError(f"{error.strerror}. {runtime.TEMP_DIR_REMEDY}") from None


class Generation:
    def __init__(self, spec: Spec, temp_dir: str | os.PathLike[str] | None = None) -> None:
        parent = os.path.abspath(temp_dir or default_temp_dir())
        runtime.sweep(parent)
        self.runtime, lock = runtime.create(parent, spec.uid, spec.gid)
        self._lifeline, self._commands = os.pipe()
        os.set_blocking(self._commands, False)
        self._held = [lock, self._lifeline, self._commands]
        self._spec = spec
        self._launched: list[int] = []
        self._revived_at = 0.0
        self.binding = Binding(self.runtime.path, None if spec.private_pool else self._revive)

    def start(self) -> None:
        """Return when every worker is ready."""
        status, theirs = os.pipe()
        try:
            try:
                self._launch(theirs)
            finally:
                native.close(theirs)
            _await_ready(status)
        except BaseException:
            self.hurry()
            self.stop(5.0)
            raise
        finally:
            native.close(status)

    def hurry(self) -> None:
        self._command(HURRY)

    def release(self) -> None:
        """Let go. The generation ends when its last holder has."""
        while self._held:
            native.close(self._held.pop())

    def stop(self, seconds: float) -> None:
        """End the generation whoever else holds it, and wait that long for it to be gone."""
        self._command(STOP)
        give_up = time.monotonic() + seconds
        try:
            while self._reap() or self.runtime.is_supervised():
                if time.monotonic() > give_up:
                    return
                _pause()
                # A standby that has just taken over has not heard it.
                self._command(STOP)
            self.runtime.remove()
        finally:
            self.release()

    def mind(self) -> None:
        """For a holder that makes no calls, and so would not notice a missing supervisor."""
        if not self.runtime.is_supervised() and os.path.isdir(self.runtime.path):
            self._revive()

    def _command(self, command: bytes) -> None:
        if self._held:
            with contextlib.suppress(BlockingIOError):
                os.write(self._commands, command)

    def _revive(self) -> None:
        if self._held and time.monotonic() - self._revived_at > _BETWEEN_REVIVALS:
            self._revived_at = time.monotonic()
            self._reap()
            self._launch(None)

    def _launch(self, status: int | None) -> None:
        passed = [self._lifeline] if status is None else [self._lifeline, status]
        first = max(passed) + 1
        numbers = [str(first), str(-1 if status is None else first + 1)]
        arguments = [self._spec.dump(), self.runtime.path, *numbers, *self._spec.path]
        pid = native.posix_spawn(
            sys.executable,
            [sys.executable, "-c", _BOOT, *arguments],
            os.environ,
            file_actions=[
                *((os.POSIX_SPAWN_DUP2, fd, first + at) for at, fd in enumerate(passed)),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            ],
            # Out of reach of Ctrl-C, and of any signal until its handlers are in place.
            setpgroup=0,
            setsigmask=signal.valid_signals(),
        )
        self._launched.append(pid)

    def _reap(self) -> bool:
        """Whether a supervisor that this process launched still runs."""
        for pid in list(self._launched):
            with contextlib.suppress(ChildProcessError):
                if native.waitpid(pid, os.WNOHANG)[0] == 0:
                    continue
            self._launched.remove(pid)
        return bool(self._launched)


def _await_ready(status: int) -> None:
    inbox = Inbox()
    while not inbox.messages and _wait(status) and (data := os.read(status, 2**16)):
        inbox.feed(data)
    if "ready" not in inbox.messages:
        raise ConfigError(
            inbox.messages.get("failed", "The supervisor did not start. See standard error.")
        )


def _pause() -> None:
    if native.current_hub() is None:
        native.sleep(0.01)
    else:
        import gevent

        gevent.sleep(0.01)


def _wait(fd: int) -> bool:
    """In a gevent server, starting a generation lets the other greenlets run."""
    if native.current_hub() is None:
        return native.wait_readable(fd, _SILENCE)
    from gevent.socket import wait_read

    try:
        wait_read(fd, _SILENCE)
    except TimeoutError:
        return False
    return True
