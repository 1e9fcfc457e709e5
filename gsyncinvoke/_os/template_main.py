"""A template's process, which forks ready-made children for its parent.

It forks twice and the middle process exits, so that the new process becomes a child of the parent,
which is a subreaper. The parent then waits for it like any other child, and the template can die
without taking a child along.
"""

import _socket
import array
import contextlib
import gc
import json
import os
import signal
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from . import child_main, native
from .control_socket import ControlSocket

_PR_SET_CHILD_SUBREAPER = 36
_FDS_BYTES = 3 * array.array("i").itemsize
# Python itself does this for `random`.
_RESEEDED_MODULES = ("numpy.random", "torch")


def become_subreaper() -> None:
    import ctypes

    one, zero = ctypes.c_ulong(1), ctypes.c_ulong(0)
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, one, zero, zero, zero):
        raise OSError(ctypes.get_errno(), "Cannot become a subreaper")


def request_fork(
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


def find_restarted_threads() -> list[str]:
    """The names of the threads in a fork of this process, which libraries have started again.

    Others, such as NumPy's OpenBLAS, stop their threads in this process when it first forks.
    """
    ours, theirs = os.pipe()
    if (pid := _fork()) == 0:
        try:
            os.write(theirs, "\0".join(each.name for each in threading.enumerate()).encode())
        finally:
            os._exit(0)
    native.close(theirs)
    names = os.read(ours, 2**16).decode()
    native.close(ours)
    native.waitpid(pid, 0)
    return names.split("\0")


def serve_forks(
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
        # Held, so that no child finalizes one of them by dropping its last reference.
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
        if (middle := _fork()) == 0:
            try:
                if _fork() == 0:
                    os.write(answer, b"%d" % os.getpid())
                    native.close(answer)
                    ends = ControlSocket(control, parent_death_pipe)
                    child_main.run_child(title, main, ends, preloaded.prepare_child)
            finally:
                os._exit(0)
        native.waitpid(middle, 0)
    for fd in fds:
        native.close(fd)


def _fork() -> int:
    # Python's own warning about threads does not name them, as ours does.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return int(native.fork())
