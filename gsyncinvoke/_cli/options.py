"""The options that several commands share, such as -A, which names the application's modules."""

import os
import sys
from collections.abc import Callable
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


def make_spec(apps: tuple[str, ...], **settings: Any) -> Spec:
    apps = apps or frameworks.default_modules()
    if not apps:
        raise click.UsageError(
            "Name the application's module with -A, straight after `run` or `tasks`: "
            "gsyncinvoke tasks -A drivers list. Or set GSYNCINVOKE_APP."
        )
    sys.path.insert(0, os.getcwd())
    context.application = frameworks.find_factory(apps)
    return Spec(check_modules(tuple(map(_as_module, apps))), context.application, **settings)


def _as_module(app: str) -> str:
    """A shell completes `drivers` to `drivers.py`, and `shop` to `shop/`."""
    name = app.partition(":")[0]
    if os.path.exists(name) and not (path := os.path.relpath(name)).startswith("."):
        return path.removesuffix(".py").replace(os.sep, ".")
    return name
