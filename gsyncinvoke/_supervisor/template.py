"""A template: the process from which a preloaded pool's workers are forked.

It forks twice and the middle process exits, so that the new worker becomes a child of the
supervisor, which is a subreaper. The supervisor then waits for it like any other child, and the
template can die without taking a worker along.
"""

import _socket
import array
import contextlib
import gc
import json
import math
import os
import signal
import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from .._core.text import describe_exit
from .._os import child_main, native
from .._os.children import Child, Children, Forker, SupervisedChild
from .._os.control_socket import ControlSocket
from .._os.log import log
from .._worker.config import WorkerConfig
from .._worker.lifecycle import load
from .._worker.serve import serve
from . import fork_hazards

# The supervisor does nothing else while it waits for a fork.
_LONGEST_FORK = 5.0
_LONGEST_FREEZE = 1.0
_LONGEST_STOP = 5.0

_PR_SET_CHILD_SUBREAPER = 36
_FDS_BYTES = 3 * array.array("i").itemsize
# Python itself does this for `random`.
_RESEEDED_MODULES = ("numpy.random", "torch")


class Template:
    """Keeps one pool's template running, and forks workers from it."""

    _config: WorkerConfig

    def __init__(self, children: Children, make_config: Callable[[], WorkerConfig]) -> None:
        self._child = SupervisedChild(children, _LONGEST_FREEZE)
        self._make_config = make_config
        self._is_stopping = False
        #: Why the last template could not start.
        self.failure: str | None = None

    @property
    def is_running(self) -> bool:
        return self._child.process is not None

    @property
    def can_fork(self) -> bool:
        if (process := self._child.process) is None or self._is_stopping or process.killed:
            return False
        return self._child.is_ready and process.frozen_since is None

    def step(self, now: float, *, wanted: bool, quiet: bool) -> float:
        """Do what is due, and return when to call this again."""
        child = self._child
        was_ready = child.is_ready
        if (ended := child.collect(now, worked=self._is_stopping)) and not self._is_stopping:
            self._report_exit(ended, was_ready, quiet)
        if child.process is None and wanted and now >= child.not_before:
            self._start(now)
        if (process := child.process) is None:
            return child.not_before if wanted else math.inf
        if not wanted:
            self.stop(now)
        if child.is_ready:
            self.failure = None
        if child.is_ready or process.killed:
            return child.enforce(now)
        if now < (start_by := process.born + self._config.settings.start_timeout):
            return min(start_by, child.enforce(now))
        if process.has_given_stack(now):
            process.kill()
            return math.inf
        return process.stack_by

    def stop(self, now: float) -> None:
        """If it is still wanted, `step` starts another, which imports the code anew."""
        if (process := self._child.process) is not None:
            if not self._child.is_ready:
                process.kill()
            elif not self._is_stopping:
                process.nudge()
            self._is_stopping = True
            self._child.stop(now + _LONGEST_STOP)
        self._child.reset_backoff()

    def forker(self, title: str, config: WorkerConfig) -> Forker:
        def run(control: int, parent_death_pipe: int) -> int:
            process = self._child.process
            assert process is not None
            changes = {"slot": config.slot, "max_calls": config.max_calls}
            try:
                return _request_fork(
                    process.control, title, changes, _LONGEST_FORK, control, parent_death_pipe
                )
            except TimeoutError:
                process.kill()
                raise

        return Forker(title, run)

    def _start(self, now: float) -> None:
        config = self._config = self._make_config()
        self._is_stopping = False
        try:
            _become_subreaper()
            title = f"gsyncinvoke: template {config.settings.name}"
            self._child.start(title, partial(_main, config), now)
        except OSError as error:
            self.failure = f"The template of pool {config.settings.name!r} cannot start: {error}"
            log.error("%s", self.failure)

    def _report_exit(self, process: Child, was_ready: bool, quiet: bool) -> None:
        label = f"The template of pool {self._config.settings.name!r} (pid {process.pid})"
        if was_ready:
            log.error(
                "%s %s. The next one imports the code that is on disk now%s",
                *(label, describe_exit(process.exit_code), process.crash_output()),
            )
            return
        how, output = process.describe_failed_start()
        if process.was_asked_for_stack:
            how = f"has not started after {self._config.settings.start_timeout:g} s (start_timeout)"
        is_repeat = output and (self.failure or "").endswith(output)
        self.failure = f"{label} {how}:{output}".rstrip(":")
        if not quiet:
            log.error("%s", f"{label} {how}, as before" if is_repeat else self.failure)


def _main(config: WorkerConfig, control: ControlSocket) -> None:
    with child_main.few_collections():
        loaded = load(config)
    config.log_file.install()
    our_fds = {control.fd, config.log_file.fd}
    for hazard in fork_hazards.prepare_for_forks(config.modules, our_fds):
        log.warning(
            "Pool %r has preload=True, and its import leaves %s. Make that in on_worker_start.",
            config.settings.name,
            hazard,
        )

    def run_worker(changes: dict[str, Any], own_control: ControlSocket) -> None:
        serve(replace(config, **changes), own_control, loaded)

    _serve_forks(run_worker, control, [*fork_hazards.find_connections(our_fds)])


def _become_subreaper() -> None:
    import ctypes

    one, zero = ctypes.c_ulong(1), ctypes.c_ulong(0)
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, one, zero, zero, zero):
        raise OSError(ctypes.get_errno(), "Cannot become a subreaper")


def _request_fork(
    template: int, title: str, argument: Any, seconds: float, control: int, parent_death_pipe: int
) -> int:
    """In the parent. `template` is the template's control socket. Returns the new child's pid."""
    with contextlib.ExitStack() as stack:
        answer, theirs = os.pipe()
        stack.callback(os.close, answer)
        try:
            sock = _socket.socket(fileno=template)
            stack.callback(sock.detach)
            fds = array.array("i", (control, parent_death_pipe, theirs))
            request = json.dumps([title, argument]).encode()
            sock.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)])
        finally:
            os.close(theirs)
        if not native.wait_readable(answer, seconds):
            raise TimeoutError(f"its template did not answer in {seconds:g} s")
        if not (pid := os.read(answer, 64)):
            raise ChildProcessError("its template could not fork")
        return int(pid)


def _serve_forks(
    main: Callable[[Any, ControlSocket], None], control: ControlSocket, connections: list[int]
) -> None:
    """Run `main` in a new process for each request. Anything else that arrives ends the loop.

    In each such process, the descriptors in `connections` act as if their peer had closed them.
    """
    preloaded = _Preloaded(control, connections)
    control.send("ready")
    while True:
        # A copy of the descriptor, so that no child inherits a socket object.
        with contextlib.closing(_socket.socket(fileno=os.dup(control.fd))) as sock:
            sock.setblocking(True)
            request, passed, _, _ = sock.recvmsg(
                2**16, _socket.CMSG_SPACE(_FDS_BYTES), _socket.MSG_CMSG_CLOEXEC
            )
        if not passed:
            # So that the exit can finalize what the import made.
            gc.unfreeze()
            return
        title, argument = json.loads(request)
        fds = array.array("i", passed[0][2]).tolist()
        _fork_twice(title, partial(main, argument), fds, preloaded)


class _Preloaded:
    """What the template has loaded, which its children must use but not dispose of."""

    def __init__(self, control: ControlSocket, connections: list[int]) -> None:
        self._connections = connections
        gc.collect()
        # Otherwise each child would write the same buffered text.
        child_main.flush_files()
        self._own_fds = (control.fd, control.parent_death_pipe)
        self._handlers = {each: signal.getsignal(each) for each in child_main.SERVICE_SIGNALS}
        self._files = child_main.find_files()
        # These references keep a child from finalizing an object of the template.
        self._objects = gc.get_objects()
        self._finalizers = [each for each in self._objects if type(each) is weakref.finalize]
        # A collection writes to every object that it visits, and so would copy their pages.
        gc.freeze()

    def prepare_child(self) -> None:
        child_main.preloaded_files = self._files
        for fd in self._own_fds:
            native.close(fd)
        # Not simply closed, because the user's objects would then use another file's number.
        ended, peer = _socket.socketpair()
        for fd in self._connections:
            os.dup2(ended.fileno(), fd, inheritable=False)
        ended.close()
        peer.close()
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
            signal.siginterrupt(number, False)
        for finalizer in self._finalizers:
            finalizer.atexit = False
        if native.current_hub() is not None:
            sys.modules["gevent"].reinit()
        for name in _RESEEDED_MODULES:
            if name in sys.modules:
                sys.modules[name].seed()


def _fork_twice(
    title: str, main: Callable[[ControlSocket], None], fds: list[int], preloaded: _Preloaded
) -> None:
    control, parent_death_pipe, answer = fds
    with child_main.signals_blocked(), contextlib.suppress(OSError):
        if (middle := child_main.fork_without_warning()) == 0:
            try:
                if child_main.fork_without_warning() == 0:
                    os.write(answer, b"%d" % os.getpid())
                    native.close(answer)
                    ends = ControlSocket(control, parent_death_pipe)
                    child_main.run_child(title, main, ends, preloaded.prepare_child)
            finally:
                os._exit(0)
        native.waitpid(middle, 0)
    for fd in fds:
        native.close(fd)
