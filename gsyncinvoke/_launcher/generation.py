"""Launching a supervisor, holding its lifeline, and switching to the next one.

Forked processes inherit the lifeline and exec'd ones do not, so a generation lives exactly as long
as its server or one of that server's web workers.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from time import monotonic

from .._core import context
from .._core.errors import ConfigError
from .._os import native
from .._os.control_socket import Inbox
from .._protocol import runtime
from .._supervisor.spec import RESUME, RETIRE, STOP, STOP_NOW, Spec

# A starting supervisor writes a heartbeat twice a second.
_LONGEST_SILENCE = 60.0
_START_POLL_INTERVAL = 0.1
_STOP_POLL_INTERVAL = 0.005
_LONGEST_ABORT = 5.0
_LONGEST_FORK = 1.0
_RELAUNCH_INTERVAL = 1.0
# The application's directories come last here, so that they hide none of the supervisor's imports.
BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = [p for p in sys.path if p] + sys.argv[5:]; "
    "from gsyncinvoke._supervisor.main import main; main()"
)

TempDir = str | os.PathLike[str] | None


def default_temp_dir() -> str:
    import tempfile

    try:
        return tempfile.gettempdir()
    except FileNotFoundError as error:
        raise ConfigError(f"{error.strerror}. {runtime.TEMP_DIR_REMEDY}") from None


class Generation:
    """The launcher's handle on one supervisor, its pools and its runtime directory."""

    def __init__(self, spec: Spec, temp_dir: TempDir, env: Mapping[str, str] | None = None) -> None:
        parent = os.path.abspath(temp_dir or default_temp_dir())
        runtime.sweep(parent)
        self.runtime, lock = runtime.create(parent, spec.uid, spec.gid)
        self._lifeline = [*os.pipe(), lock]
        self._commands = [*os.pipe()]
        os.set_blocking(self._commands[1], False)
        self.spec = spec
        self._env = dict(env or {})
        self._owner = os.getpid()
        self._launched: list[int] = []
        self._relaunched_at = 0.0
        self.binding = context.Binding(
            self.runtime.path, None if spec.is_private else self._relaunch
        )

    def start(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Return when every worker is ready. `meanwhile` is called often, and may raise or fork."""
        status, theirs = os.pipe()
        try:
            try:
                if not (self._request_fork(theirs) and _wait_readable(status, _LONGEST_FORK)):
                    # If the fork comes late, the supervisor that gets the lock second exits.
                    self._launch(theirs)
            finally:
                native.close(theirs)
            _await_ready(status, meanwhile)
        except BaseException:
            # A web worker that `meanwhile` forked passes here when it exits.
            if os.getpid() == self._owner:
                self.send(STOP_NOW)
                self.stop(_LONGEST_ABORT)
            raise
        finally:
            native.close(status)

    def send(self, command: bytes) -> None:
        """Safe in a signal handler."""
        with contextlib.suppress(BlockingIOError, IndexError):
            os.write(self._commands[1], command)

    def release(self) -> None:
        """Close the lifeline. The generation ends when its last holder has done so."""
        while self._lifeline:
            native.close(self._lifeline.pop())

    def close(self) -> None:
        self.release()
        while self._commands:
            native.close(self._commands.pop())

    def stop(self, seconds: float) -> None:
        """End the generation whoever else holds it, and wait that long for it to be gone."""
        give_up = monotonic() + seconds
        try:
            while self.is_running():
                # Sent again, in case a standby has just taken over.
                self.send(STOP)
                if monotonic() > give_up:
                    return
                _pause()
            self.runtime.remove()
        finally:
            self.close()

    def is_running(self) -> bool:
        return self._reap() or self.runtime.is_supervised()

    def ensure_supervisor(self) -> None:
        """For a holder that makes no calls, and so would not notice a missing supervisor."""
        if not self.runtime.is_supervised() and os.path.isdir(self.runtime.path):
            self._relaunch()

    def _relaunch(self) -> None:
        if self._lifeline and monotonic() - self._relaunched_at > _RELAUNCH_INTERVAL:
            self._relaunched_at = monotonic()
            self._reap()
            self._launch(None)

    def _request_fork(self, status: int) -> bool:
        """Only a dispatcher's runner is sure to have the same code and user as a supervisor."""
        if not (self.spec.is_private and context.supervised and context.worker_of is None):
            return False
        from .._supervisor.fork_server import request_fork

        return request_fork(
            os.environ[context.RUNTIME_VARIABLE],
            self.spec.dump(),
            self.runtime.path,
            {**os.environ, **self._env},
            (self._lifeline[0], self._commands[0], status),
        )

    def _launch(self, status: int | None) -> None:
        passed = [self._lifeline[0], self._commands[0], *([] if status is None else [status])]
        first = max(passed) + 1
        numbers = [str(first), str(-1 if status is None else first + 2)]
        arguments = [self.spec.dump(), self.runtime.path, *numbers, *self.spec.path]
        pid = native.posix_spawn(
            sys.executable,
            [sys.executable, "-c", BOOT, *arguments],
            {**os.environ, **self._env},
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


def _await_ready(status: int, meanwhile: Callable[[], None]) -> None:
    inbox, heard_at = Inbox(), monotonic()
    while not inbox.messages:
        meanwhile()
        if _wait_readable(status, _START_POLL_INTERVAL):
            if not (data := os.read(status, 2**16)):
                break
            inbox.feed(data)
            heard_at = monotonic()
        elif monotonic() > heard_at + _LONGEST_SILENCE:
            break
    if "ready" not in inbox.messages:
        raise ConfigError(
            inbox.messages.get("failed", "The supervisor did not start. See standard error.")
        )


def _pause() -> None:
    if native.current_hub() is None:
        native.sleep(_STOP_POLL_INTERVAL)
    else:
        import gevent

        gevent.sleep(_STOP_POLL_INTERVAL)


def _wait_readable(fd: int, seconds: float) -> bool:
    """In a gevent server, starting a generation lets the other greenlets run."""
    if native.current_hub() is None:
        return native.wait_readable(fd, seconds)
    from gevent.socket import wait_read

    try:
        wait_read(fd, seconds)
    except TimeoutError:
        return False
    return True


class Generations:
    """A server's current generation, and the replaced ones that are still finishing their work."""

    def __init__(self) -> None:
        self.current: Generation | None = None
        self._all: list[Generation] = []
        self._server_id = os.urandom(8).hex()
        self._started = monotonic()

    def start_next(
        self,
        spec: Spec,
        temp_dir: TempDir,
        env: Mapping[str, str] | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Generation:
        """Start a generation and retire the current one. If the start raises, nothing changes."""
        self._forget_ended()
        spec = replace(spec, server_id=self._server_id, server_started=self._started)
        new = Generation(replace(spec, started=monotonic()), temp_dir, env)
        self._all.append(new)
        new.start(meanwhile)
        if self.current is not None:
            # Closing the lifeline is not enough: an old web worker may hold it for long.
            self.current.send(RETIRE)
            self.current.release()
        self.current = new
        return new

    def set_retired(self, retired: bool) -> None:
        """Stop or resume the current generation's dispatchers."""
        if self.current is not None:
            self.current.send(RETIRE if retired else RESUME)

    def ensure_supervisor(self) -> None:
        """Call it often in a process that makes no calls."""
        self._forget_ended()
        if self.current is not None:
            self.current.ensure_supervisor()

    def stop_now(self) -> None:
        """Stop without waiting for calls or items. Safe in a signal handler."""
        for generation in self._all:
            generation.send(STOP_NOW)

    def stop(self, seconds: float) -> None:
        """Stop every generation, and wait that long for their running items."""
        give_up = monotonic() + seconds
        for generation in self._all:
            generation.send(STOP)
        for generation in self._all:
            generation.stop(give_up - monotonic())

    def close(self) -> None:
        """In a forked process that must not keep any generation alive."""
        self.current = None
        while self._all:
            self._all.pop().close()

    def _forget_ended(self) -> None:
        for old in [each for each in self._all if each is not self.current]:
            if not old.is_running():
                self._all.remove(old)
                old.close()
