"""The first and last steps of a process that the supervisor forks."""

import atexit
import contextlib
import faulthandler
import fcntl
import gc
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import NoReturn

from setproctitle import setproctitle

from .._core.errors import Error
from . import native
from .control_socket import ControlSocket
from .log import flush_output

DUMP_SIGNAL = signal.SIGUSR2
# systemd sends these to every process of a service. Ours stop when the server has no more use for
# them, and not before.
_WITHSTOOD = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1)
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def withstand_signals() -> None:
    for number in (*_WITHSTOOD, DUMP_SIGNAL):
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


def live(
    title: str, main: Callable[[ControlSocket], None], link: ControlSocket, tether: int, log: int
) -> NoReturn:
    code = 1
    try:
        os.setsid()
        # The supervisor's objects must never be collected here: their descriptors are closed.
        gc.freeze()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        close_all_but((link.fd, tether, log))
        if tether >= 0:
            _die_with_supervisor(tether)
        setproctitle(title)
        faulthandler.enable(link.fd)
        faulthandler.register(DUMP_SIGNAL, link.fd)
        os.register_at_fork(after_in_child=_obey_signals)
        main(link)
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if code:
            link.send("failed", explain(stop))
    except BaseException as error:
        link.send("failed", explain(error))
    finally:
        with contextlib.suppress(BaseException):
            atexit._run_exitfuncs()
        flush_output()
        os._exit(code & 0xFF)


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


def _die_with_supervisor(tether: int) -> None:
    """Only the supervisor holds the other end of this pipe, and it writes nothing."""
    if sys.platform == "linux":
        # The kernel itself kills the whole group, even in a C call that holds the GIL.
        fcntl.fcntl(tether, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(tether, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(tether, fcntl.F_SETFL, os.O_ASYNC)
        if native.wait_readable(tether, 0):
            os._exit(1)
    else:
        native.start_new_thread(_watch_tether, (tether,))


def _watch_tether(tether: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    os.read(tether, 1)
    os.killpg(0, signal.SIGKILL)


def _obey_signals() -> None:
    """For a process that a driver forks, which `terminate()` must be able to end."""
    for number in _WITHSTOOD:
        with contextlib.suppress(ValueError):
            signal.signal(number, signal.SIG_DFL)
