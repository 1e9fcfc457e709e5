"""What an interrupted call may have left in this process, once its driver is gone.

Anything found here outlives the driver and could reach a later call, so the process is replaced.
The check cannot tell what is harmless, and need not: a wrong guess only costs a new process.
"""

import _socket
import contextlib
import fcntl
import gc
import locale
import os
import signal
import stat
import sys
import threading
from collections.abc import Iterable
from time import monotonic
from types import FrameType
from typing import Any

import psutil

from .._core.own_code import PACKAGE
from .._os import native

# A thread that has been joined stays in the kernel's list for a moment.
_THREAD_EXIT_WAIT = 0.1
# An epoll or kqueue descriptor has no type.
_KINDS = {stat.S_IFSOCK: "a socket", stat.S_IFIFO: "a pipe", stat.S_IFCHR: "a device"}
_HARMLESS_DEVICES = (os.devnull, "/dev/random", "/dev/urandom", "/dev/zero")

_LOCK = type(native.allocate_lock())
_RLOCK = type(native.RLock())

FileIdentity = tuple[int, int]

#: Files that a driver of ours keeps open.
own_paths: list[str] = []


class Baseline:
    """What this process looked like when no call had run in it."""

    def __init__(self, own_files: set[FileIdentity], preloaded: list[Any]) -> None:
        """`preloaded` is what `find_lockable` gave in the template, if this is a fork of one."""
        self._preloaded = preloaded
        self._own_files = own_files | _identities(_HARMLESS_DEVICES)
        self._states: list[dict[str, object]] = []
        self._native_threads = 0

    def record(self) -> None:
        """Call it before the first start hook and after it, since a stop hook may undo it."""
        self._states.append(_process_state())
        self._native_threads = _count_native_threads()

    def find_leftover(self, own_descriptors: Iterable[int]) -> str | None:
        """Says what was found, or None if the process is clean."""
        if user_threads():
            return "a thread is still running"
        if found := self._open_file(own_descriptors):
            return f"{found} is still open"
        if changed := [
            name
            for name, value in _process_state().items()
            if all(value != state.get(name) for state in self._states)
        ]:
            return f"{changed[0]} has changed"
        if found := _unfinished_object(find_lockable() + self._preloaded):
            return found
        give_up = monotonic() + _THREAD_EXIT_WAIT
        while _count_native_threads() > self._native_threads:
            if monotonic() > give_up:
                return "a native thread is still running"
            native.sleep(0.005)
        return None

    def _open_file(self, own_descriptors: Iterable[int]) -> str | None:
        """A socket or pipe may hold an unread answer, and a file half a write or a lock."""
        own = self._own_files | _identities([*own_descriptors, *own_paths])
        for fd in _descriptors():
            try:
                found, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
            except OSError:
                continue
            if (found.st_dev, found.st_ino) in own or stat.S_ISDIR(found.st_mode):
                continue
            if not stat.S_ISREG(found.st_mode):
                return _KINDS.get(stat.S_IFMT(found.st_mode), "an event loop")
            if _holds_file_lock(fd):
                return "a locked file"
            is_log = flags & os.O_ACCMODE == os.O_WRONLY and flags & os.O_APPEND
            if flags & os.O_ACCMODE != os.O_RDONLY and not is_log:
                return "a file for writing"
        return None


def open_files() -> set[FileIdentity]:
    try:
        return _identities(_descriptors())
    except OSError:
        return set()  # With no /proc, the check fails too, and the process is replaced.


def user_threads() -> set[int]:
    """Any Python thread may be running work that the call gave it, however old the thread is."""
    frames = sys._current_frames()
    del frames[native.get_ident()]
    return {
        thread
        for thread, frame in frames.items()
        if not _outermost(frame).f_code.co_filename.startswith(PACKAGE)
    }


def _outermost(frame: FrameType) -> FrameType:
    while frame.f_back is not None:
        frame = frame.f_back
    return frame


def _count_native_threads() -> int:
    return psutil.Process().num_threads() - len(sys._current_frames())


def _descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/dev/fd")]


def _holds_file_lock(fd: int) -> bool:
    """Only Linux says so."""
    with contextlib.suppress(FileNotFoundError), open(f"/proc/self/fdinfo/{fd}", "rb") as file:
        return b"\nlock:" in file.read()
    return False


def _identities(files: Iterable[int | str]) -> set[FileIdentity]:
    identities = set()
    for file in files:
        try:
            found = os.stat(file)
        except OSError:
            continue
        identities.add((found.st_dev, found.st_ino))
    return identities


def _process_state() -> dict[str, object]:
    """What code commonly changes for a while, and then changes back."""
    os.umask(umask := os.umask(0o077))
    state: dict[str, object] = {
        "the working directory": _identities(["."]),
        "the environment": dict(os.environ),
        "the umask": umask,
        "the user or group": (os.geteuid(), os.getegid()),
        "the locale": locale.setlocale(locale.LC_ALL),
        "a standard stream": (sys.stdin, sys.stdout, sys.stderr),
        "sys.path": list(sys.path),
        "the recursion limit": sys.getrecursionlimit(),
        "the garbage collector": gc.isenabled(),
        "the trace or profile function": (sys.gettrace(), sys.getprofile()),
        "the default timeout of sockets": _socket.getdefaulttimeout(),
        "a signal's handler": [
            signal.getsignal(number) for number in signal.Signals if number != signal.SIGALRM
        ],
        "the signal mask": signal.pthread_sigmask(signal.SIG_BLOCK, ()) - {signal.SIGALRM},
        "logging.disable": sys.modules["logging"].root.manager.disable,
    }
    return state


def find_lockable() -> list[Any]:
    """Locks and SQLite connections, which have no descriptor that would show them.

    A template's objects are hidden from its forks, which would copy every page just by looking.
    """
    shared_lock: Any = getattr(sys.modules.get("multiprocessing.synchronize"), "SemLock", ())
    kinds = (_LOCK, _RLOCK, threading.Semaphore, shared_lock, _sqlite_connection())
    # Not isinstance, which would run the code of a proxy.
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


def _sqlite_connection() -> Any:
    return getattr(sys.modules.get("_sqlite3"), "Connection", ())


def _unfinished_object(lockable: list[Any]) -> str | None:
    # Before Python 3.13, a thread holds a lock for as long as it lives.
    own_locks = [*native.wakeup_locks, getattr(threading.main_thread(), "_tstate_lock", None)]
    for each in lockable:
        if isinstance(each, _sqlite_connection()):
            if _is_in_transaction(each):
                return "an SQLite transaction is still open"
        elif not any(each is own for own in own_locks) and _may_be_held(each):
            return "a lock is still held"
    return None


def _may_be_held(lock: Any) -> bool:
    if type(lock) is _LOCK:
        return bool(lock.locked())
    if type(lock) is _RLOCK:
        return bool(lock._is_owned())
    if isinstance(lock, threading.Semaphore):
        # Only a bounded one knows where it began.
        return lock._value != getattr(lock, "_initial_value", None)
    return bool(lock._semlock._count() > 0)


def _is_in_transaction(connection: Any) -> bool:
    try:
        return bool(connection.in_transaction)
    except connection.ProgrammingError:  # It is closed.
        return False
