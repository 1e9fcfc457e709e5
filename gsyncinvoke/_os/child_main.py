"""The first and last steps of a process that we fork."""

import atexit
import contextlib
import faulthandler
import fcntl
import gc
import io
import os
import resource
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from .._core.errors import Error
from .._core.own_code import PACKAGE
from . import native
from .control_socket import ControlSocket

DUMP_SIGNAL = signal.SIGUSR2
# systemd sends these to every process of a service. Ours stop when the server has no more use for
# them, and not before.
SERVICE_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1)
_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_LONGEST_FAILED_EXIT = 1.0
_OBJECTS_BETWEEN_COLLECTIONS = 2**17

# In a template's fork: the template's files, which are hidden from the collector.
preloaded_files: list[Any] | None = None


def set_title(title: str) -> None:
    # On macOS, setproctitle loads system libraries that crash a forked process.
    if sys.platform != "darwin":
        from setproctitle import setproctitle

        setproctitle(title)


def ignore_service_signals() -> None:
    for number in (*SERVICE_SIGNALS, DUMP_SIGNAL):
        # Not SIG_IGN, which the programs that a driver runs would inherit.
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)


def close_all_but(keep: Iterable[int]) -> None:
    low = 3
    # A range that ends below zero would close every descriptor.
    for fd in sorted(fd for fd in keep if fd >= low):
        os.closerange(low, fd)
        low = fd + 1
    os.closerange(low, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 2**20))


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """For a fork: the child unblocks them when it has its handlers."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def few_collections() -> Iterator[None]:
    """For imports, which make many objects and little garbage. It saves a fifth of their time."""
    before = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        # If the import has set a threshold of its own, keep that one.
        if gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:
            gc.set_threshold(before[0])


def fork_without_warning() -> int:
    """Python's own warning about threads does not name them, as ours does."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return int(native.fork())


def release_inherited(keep: Iterable[int]) -> None:
    """Give up the parent's signal handlers, and all of its descriptors but `keep`."""
    # The parent's objects must never be collected here: their descriptors are closed.
    gc.freeze()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ignore_service_signals()
    close_all_but(keep)
    os.register_at_fork(after_in_child=_restore_signals)
    # The first to be registered runs last.
    atexit.register(flush_files)


def run_child(
    title: str,
    main: Callable[[ControlSocket], None],
    control: ControlSocket,
    prepare: Callable[[], None],
) -> NoReturn:
    code, returned = 1, False
    try:
        os.setsid()
        prepare()
        if control.parent_death_pipe >= 0:
            die_when_closed(control.parent_death_pipe)
        set_title(title)
        faulthandler.enable(control.fd)
        faulthandler.register(DUMP_SIGNAL, control.fd)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        main(control)
        code, returned = 0, True
        control.send("exiting")
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if code:
            control.send("failed", explain(stop))
    except BaseException as error:
        if not returned:
            control.send("failed", explain(error))
    finally:
        try:
            # Now as well as at the end, in case the exit hangs and this process is killed.
            flush_files()
            if returned:
                _exit_as_python_does()
            # A caller may be waiting to hear of the failure, so no thread is waited for.
            native.start_new_thread(_exit_after, (_LONGEST_FAILED_EXIT, code))
            atexit._run_exitfuncs()
        finally:
            os._exit(code & 0xFF)


def _exit_as_python_does() -> None:
    """Join threads, run atexit and finalize objects.

    SystemExit would do the same, but it would first unwind the parent's frames. Those must stay:
    they keep the parent's objects from closing descriptors whose numbers are now in other use.
    """
    import ctypes

    if preloaded_files is None:
        ctypes.pythonapi.Py_Exit(0)
    # A template's fork must not finalize what it shares with the others. And the destructors of C
    # libraries would crash or hang on the template's threads, which it does not have.
    sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    _finalize_own_objects()
    ctypes.CDLL(None).fflush(None)


def _finalize_own_objects() -> None:
    """Those made since the fork. A wrapper goes before the file that it writes to."""
    depths: dict[type, int] = {
        io.TextIOWrapper: 0,
        io.BufferedWriter: 2,
        io.BufferedRandom: 2,
        io.FileIO: 3,
    }
    finalizable = [each for each in gc.get_objects() if hasattr(type(each), "__del__")]
    for each in sorted(finalizable, key=lambda each: depths.get(type(each), 1)):
        with contextlib.suppress(Exception):
            # Closing a reader would wait for a thread that is blocked in it.
            if not isinstance(each, io.IOBase) or each.writable():
                each.__del__()


def _exit_after(seconds: float, code: int) -> None:
    native.sleep(seconds)
    os._exit(code & 0xFF)


def exit_now(code: int = 0) -> NoReturn:
    """Save what open files have buffered, and exit without waiting for any thread."""
    flush_files()
    os._exit(code)


def find_files() -> list[Any]:
    return [each for each in gc.get_objects() if type(each) in _BUFFERED]


def flush_files() -> None:
    """Python's own exit loses the buffer of a file that a reference cycle holds."""
    for file in (*find_files(), *(preloaded_files or ()), sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            # Flushing a reader would wait for a thread that is blocked in it.
            if file.writable():
                file.flush()


def explain(error: BaseException) -> str:
    """The traceback, from where the user's code begins."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith((PACKAGE, "<frozen importlib")):
        trace = trace.tb_next
    if trace is None and isinstance(error, Error):
        return str(error)
    return "".join(
        traceback.format_exception(type(error), error, trace or error.__traceback__)
    ).strip()


def die_when_closed(pipe: int) -> None:
    """Kill this process's group when the pipe's other end, to which nothing is written, closes."""
    if sys.platform == "linux":
        # The kernel itself kills the whole group, even in a C call that holds the GIL.
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
        if native.wait_readable(pipe, 0):
            os._exit(1)
    else:
        native.start_new_thread(_kill_group_when_closed, (pipe,))


def _kill_group_when_closed(pipe: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


def _restore_signals() -> None:
    """For a process that a driver forks, which `terminate()` must be able to end."""
    for number in SERVICE_SIGNALS:
        with contextlib.suppress(ValueError):
            signal.signal(number, signal.SIG_DFL)
