"""The options that several commands share, such as -A, which names the application's modules."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from .._core import context
from .._core.discovery import check_modules
from .._integrations import frameworks
from .._supervisor.spec import Spec

NO_POOL = (
    "No pool is running for this user. Start gunicorn with -c python:gsyncinvoke.conf, or run "
    "this as the server's user."
)

temp_dir_option = click.option(
    "--temp-dir",
    type=click.Path(file_okay=False),
    metavar="DIR",
    help="Look only at servers whose temp_dir this is.",
)

_LONGEST_MANAGE_PY = 30.0
_PRINT_PATH = """
import json, os, runpy, sys
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
from django.core.management import ManagementUtility
def execute(self):
    os.write(1, b"\\0path" + json.dumps([os.path.abspath(each) for each in sys.path]).encode())
    os._exit(0)
ManagementUtility.execute = execute
runpy.run_path(sys.argv[0], run_name="__main__")
"""

F = TypeVar("F", bound=Callable[..., Any])


class StrictGroup(click.Group):
    """A group whose commands refuse a repeated option. click would keep only its last value."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            inner = click.Context(command, ctx, name, **command.context_settings)
            _, _, given = command.make_parser(inner).parse_args(list(rest))
            for option in given:
                takes_one = isinstance(option, click.Option) and not (
                    option.multiple or option.is_flag
                )
                if takes_one and given.count(option) > 1:
                    raise click.UsageError(
                        f"{option.opts[-1]} takes one value, and was given "
                        f"{given.count(option)} times. Give it once.",
                        inner,
                    )
        return name, command, rest


def app_option(command: F) -> F:
    return click.option(
        "-A",
        "--app",
        "apps",
        multiple=True,
        envvar="GSYNCINVOKE_APP",
        show_envvar=True,
        metavar="MODULE",
        help="A module that makes the pools and task queues. May be repeated.",
    )(command)


def make_spec(apps: tuple[str, ...], command: Sequence[str] = (), **settings: Any) -> Spec:
    """Also sets up this process's path. `command` is the one that `run` was given."""
    apps = apps or frameworks.default_modules()
    if not apps:
        raise click.UsageError(
            "Name the application's module with -A, straight after `run` or `tasks`: "
            "gsyncinvoke tasks -A drivers list. Or set GSYNCINVOKE_APP."
        )
    theirs = _find_path_of_manage_py(command)
    here = [] if os.getcwd() in theirs else [os.getcwd()]
    sys.path[:] = dict.fromkeys([*here, *theirs, *sys.path])
    context.application = frameworks.find_factory(apps)
    return Spec(check_modules(tuple(map(_as_module, apps))), context.application, **settings)


def _find_path_of_manage_py(command: Sequence[str]) -> list[str]:
    """The `sys.path` with which Django's manage.py would run its command.

    A script may change the path in any way, so it is run, up to the point where Django takes over.
    That is safe to repeat: `runserver` runs it twice too.
    """
    named = [word for word in command if os.path.basename(word) == "manage.py"]
    script = Path(named[0] if named else "manage.py")
    try:
        source = script.read_text(errors="replace")
    except OSError:
        return []
    may_change_path = named or "sys.path" in source or "addsitedir" in source
    if not (may_change_path and "execute_from_command_line" in source):
        return []
    # If the script fails, so does the command, or the import of the modules, and that says why.
    with contextlib.suppress(subprocess.TimeoutExpired, ValueError):
        output = subprocess.run(
            [sys.executable, "-c", _PRINT_PATH, script.resolve(), "version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_LONGEST_MANAGE_PY,
        ).stdout
        return list(json.loads(output.partition(b"\0path")[2]))
    return []


def _as_module(app: str) -> str:
    """A shell completes `drivers` to `drivers.py`, and `shop` to `shop/`."""
    name = app.partition(":")[0]
    if os.path.exists(name) and not (path := os.path.relpath(name)).startswith("."):
        return path.removesuffix(".py").replace(os.sep, ".")
    return name
