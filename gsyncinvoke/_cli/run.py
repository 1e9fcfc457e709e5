"""`run`: pools for a server or script that is not gunicorn."""

import contextlib
import math
import os
import shutil
import signal
import subprocess
from time import monotonic

import click

from .._core.context import RUNTIME_VARIABLE
from .._integrations.frameworks import environment_of_command
from .._launcher.serving import serve
from .options import app_option, make_spec

_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
# A command that ends this many seconds after Ctrl-C was ended by it.
_INTERRUPT_WINDOW = 5.0


@click.command(context_settings={"allow_interspersed_args": False})
@app_option
@click.option("--reload/--no-reload", default=True, help="Replace the workers when code is edited.")
@click.option("--tasks/--no-tasks", default=True, help="Run the dispatcher too.")
@click.option("--temp-dir", metavar="DIR", help="Where to keep the tables and sockets.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    apps: tuple[str, ...], reload: bool, tasks: bool, temp_dir: str | None, command: tuple[str, ...]
) -> None:
    """Serve the pools for as long as COMMAND runs.

    Signals are passed on to it, and its exit code is this command's.

    \b
    Example:
      gsyncinvoke run -A drivers -- flask run --debug
    """
    spec = make_spec(apps, command, watch=reload, run_tasks=tasks)
    if shutil.which(command[0]) is None:
        click.echo(f"Error: There is no program {command[0]!r} to run. Check PATH.", err=True)
        raise SystemExit(127)
    with serve(spec, temp_dir, env=environment_of_command(command)) as generations:
        assert generations.current is not None
        directory = generations.current.runtime.path
        interrupted_at = -math.inf
        try:
            child = subprocess.Popen(command, env={**os.environ, RUNTIME_VARIABLE: directory})
        except OSError as error:
            raise click.ClickException(f"Cannot run {command[0]!r}: {error.strerror}.") from None

        def pass_on(number: int, _: object) -> None:
            nonlocal interrupted_at
            if number in _FROM_KEYBOARD:
                interrupted_at = monotonic()
            if number not in _FROM_KEYBOARD or not _in_foreground():
                child.send_signal(number)

        for name in _PASSED_ON:
            signal.signal(getattr(signal, name), pass_on)
        while child.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.5)
            generations.ensure_supervisor()
        # Not in the handler, because a command such as a shell goes on after Ctrl-C.
        if monotonic() - interrupted_at < _INTERRUPT_WINDOW:
            generations.stop_now()
        code = child.returncode
    raise SystemExit(code if code >= 0 else 128 - code)


def _in_foreground() -> bool:
    """If so, the terminal has sent its signal to the command as well."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
