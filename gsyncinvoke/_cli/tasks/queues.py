"""Finding the application's task queue."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, cast

import click

from ..._core import discovery
from ..._core.errors import ConfigError, Error
from ..._core.text import printable
from ..._integrations.frameworks import discover
from ..._os.child_main import explain
from ..._supervisor.spec import Spec
from ..options import make_spec

if TYPE_CHECKING:
    from ...tasks import TaskQueue
    from ...tasks._admin import Admin


class Application:
    """The modules that -A names. They are imported on first use, so `--help` needs none."""

    def __init__(self, apps: tuple[str, ...]) -> None:
        self._apps = apps

    @cached_property
    def spec(self) -> Spec:
        return make_spec(self._apps)

    @cached_property
    def definitions(self) -> list[discovery.Definition]:
        modules = self.spec.modules
        try:
            return discover(modules)
        except Error:
            raise
        except Exception as error:
            raise ConfigError(f"Cannot import {', '.join(modules)}:\n{explain(error)}") from None

    @cached_property
    def queues(self) -> "list[TaskQueue]":
        try:
            import gsyncinvoke.tasks  # noqa: F401
        except ModuleNotFoundError as error:
            raise click.ClickException(str(error)) from None
        found = [each for each in self.definitions if isinstance(each, discovery.ServiceDefinition)]
        if not found:
            raise ConfigError(
                f"Importing {', '.join(self.spec.modules)} made no TaskQueue. "
                "Name the module that makes it with -A."
            )
        return [cast("TaskQueue", each.source) for each in found]

    @cached_property
    def admins(self) -> "list[Admin]":
        # First, because it explains a missing SQLAlchemy.
        queues = self.queues
        from ...tasks._admin import Admin

        return [Admin(queue) for queue in queues]

    @cached_property
    def admin(self) -> "Admin":
        admin = self.admins[self.queues.index(self._choose())]
        # A relative path names another file in each directory, so this may be a mistake.
        if path := admin.missing_file():
            click.echo(f"Starting a new database: {printable(path)}", err=True)
        return admin

    @property
    def queue(self) -> "TaskQueue":
        return self.admin.queue

    def check_settings(self) -> None:
        for admin in self.admins:
            admin.check_settings()

    def _choose(self) -> "TaskQueue":
        if len(self.queues) == 1:
            return self.queues[0]
        named = [
            getattr(sys.modules[module], app.partition(":")[2], None)
            for app, module in zip(self._apps, self.spec.modules, strict=False)
        ]
        chosen = [queue for queue in self.queues if any(queue is each for each in named)]
        if len(chosen) != 1:
            raise ConfigError("There are several TaskQueues. Choose one with -A MODULE:VARIABLE.")
        return chosen[0]


@contextmanager
def database_errors() -> Iterator[None]:
    """Turn an error of SQLAlchemy's into a message, with no traceback and no SQL."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("sqlalchemy."):
            raise
        from ...tasks._db.errors import describe

        raise ConfigError(
            f"The tasks' database failed: {describe(error)}. Check it, and the TaskQueue's URL."
        ) from None
