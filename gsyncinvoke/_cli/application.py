"""The -A option, which names the application's modules."""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from .._core import context
from .._core.discovery import check_modules
from .._integrations import frameworks
from .._supervisor.spec import Spec

F = TypeVar("F", bound=Callable[..., Any])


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
