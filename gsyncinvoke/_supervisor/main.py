"""The supervisor's process: a fresh interpreter that never runs the user's code."""

import contextlib
import gc
import io
import os
import pwd
import resource
import signal
import sys
from dataclasses import replace
from time import monotonic
from typing import NoReturn

from .._core import context
from .._core.errors import ConfigError
from .._os import child_main, native
from .._os.children import Children
from .._os.control_socket import ControlSocket
from .._os.log import LogFile, create_drop_counts, log
from .._protocol import runtime
from .spec import Lifeline, Resources, Spec, drop_counts_path
from .supervisor import BecameStandby, Supervisor

_WANTED_DESCRIPTORS = 16384


def main() -> None:
    # Keep these arguments: an older master passes them, and must be told to restart.
    text, directory, lifeline, status = sys.argv[1:5]
    gc.freeze()
    gc.enable()
    _run(text, directory, int(lifeline), int(lifeline) + 1, int(status))


def _run(text: str, directory: str, lifeline: int, commands: int, status: int) -> NoReturn:
    pipes = lifeline, commands
    child_main.ignore_service_signals()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    child_main.close_all_but((*pipes, status))
    launcher = _StatusPipe(status)
    launcher.heartbeat()
    try:
        _supervise(Spec.parse(text), runtime.Runtime(directory), pipes, launcher)
    except ConfigError as error:
        launcher.tell("failed", str(error))
    except Exception:
        log.exception("The supervisor has failed")
    # Always 0: gunicorn reaps this process, and takes some codes as its own workers' failures.
    os._exit(0)


class _StatusPipe:
    """The pipe on which a launcher waits for this start. A relaunched supervisor has none."""

    def __init__(self, fd: int) -> None:
        self.waits = fd >= 0
        self._status = ControlSocket(fd)

    def heartbeat(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._status.fd, b" ")

    def tell(self, kind: str, text: str = "") -> None:
        if self.waits:
            with contextlib.suppress(OSError):
                self._status.send(kind, text)
            self.forget()
        elif text:
            log.error("%s", text)

    def forget(self) -> None:
        if self.waits:
            self.waits = False
            os.close(self._status.fd)


def _supervise(
    spec: Spec, home: runtime.Runtime, pipes: tuple[int, int], launcher: _StatusPipe
) -> None:
    if spec.log.drop_counts is None:
        spec = replace(spec, log=replace(spec.log, drop_counts=drop_counts_path(home)))
    log_file = LogFile(spec.log, spec.modules)
    log_file.install()
    _prepare_process(spec, home)
    if not _take_supervision(home):
        return
    just_died = False
    while True:
        child_main.set_title(f"gsyncinvoke: supervisor {home.path}")
        try:
            _serve(
                Resources(spec, home, Children(log_file.fd), log_file), pipes, launcher, just_died
            )
            return
        except BecameStandby as standby:
            fd = standby.fd
        launcher.forget()
        gc.collect()
        os.setpgid(0, 0)
        child_main.set_title("gsyncinvoke: standby")
        os.read(fd, 1)
        os.close(fd)
        just_died = True


def _serve(
    resources: Resources, pipes: tuple[int, int], launcher: _StatusPipe, just_died: bool
) -> None:
    home = resources.runtime
    supervisor = Supervisor(resources, Lifeline(*pipes, resources.children))
    try:
        if launcher.waits:
            create_drop_counts(drop_counts_path(home))
            supervisor.boot(launcher.heartbeat)
            launcher.tell("ready")
        else:
            supervisor.take_over(just_died=just_died)
    except OSError as error:
        launcher.tell("failed", f"Cannot use {home.path}: {error}. {runtime.TEMP_DIR_REMEDY}")
    except ConfigError as error:
        launcher.tell("failed", str(error))
    else:
        supervisor.run(_run)
    supervisor.shut_down()
    home.remove()
    runtime.sweep(os.path.dirname(home.path))


def _prepare_process(spec: Spec, home: runtime.Runtime) -> None:
    """Set up what every child inherits."""
    # Otherwise a title is written over the environment that `ps e` and /proc show.
    os.environ["SPT_NOENV"] = "1"
    child_main.set_title("gsyncinvoke: supervisor")
    del os.environ["SPT_NOENV"]
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _WANTED_DESCRIPTORS:
        wanted = hard if 0 <= hard < _WANTED_DESCRIPTORS else _WANTED_DESCRIPTORS
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    with contextlib.suppress(OSError):
        os.chdir(spec.cwd)
    _drop_privileges(spec)
    sys.path[:] = spec.path
    sys.argv[:] = ["gsyncinvoke"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    context.supervised = True
    context.application = spec.application
    context.bind(context.Binding(home.path))


def _drop_privileges(spec: Spec) -> None:
    if (spec.uid, spec.gid) == (os.geteuid(), os.getegid()):
        return
    try:
        if spec.initgroups:
            os.initgroups(pwd.getpwuid(spec.uid).pw_name, spec.gid)
        elif os.geteuid() == 0 and spec.uid != 0:
            os.setgroups([])
        os.setgid(spec.gid)
        os.setuid(spec.uid)
    except (OSError, KeyError) as error:
        raise ConfigError(
            f"Cannot become user {spec.uid}, group {spec.gid}: {error}. "
            "Start the server as root, or leave out --user and --group."
        ) from None


def _take_supervision(home: runtime.Runtime) -> bool:
    # Whoever asks whether the generation is supervised holds the lock for an instant.
    give_up = monotonic() + 0.2
    try:
        home.hold()
        while home.take_supervision() is None:
            if monotonic() > give_up:
                return False
            native.sleep(0.005)
    except OSError as error:
        raise ConfigError(f"Cannot use {home.path}: {error}. {runtime.TEMP_DIR_REMEDY}") from None
    return True
