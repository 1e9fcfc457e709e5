"""Finding the application's task queue."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, cast

import click

from ..._core import discovery
from ..._core.errors import ConfigError, Error
from ..._core.text import printable
from ..._os.child_main import explain
from ..._supervisor.spec import Spec
from ..application import make_spec

if TYPE_CHECKING:
    from ...tasks import TaskQueue
    from ...tasks._admin import Admin


class Application:
    """Imports nothing until it is asked, so that `--help` needs no application."""

    def __init__(self, apps: tuple[str, ...]) -> None:
        self._apps = apps

    @cached_property
    def spec(self) -> Spec:
        return make_spec(self._apps)

    @cached_property
    def definitions(self) -> list[discovery.Definition]:
        modules = self.spec.modules
        try:
            import gsyncinvoke.tasks  # noqa: F401
        except ModuleNotFoundError as error:
            raise click.ClickException(str(error)) from None
        try:
            return discovery.discover(modules)
        except Error:
            raise
        except Exception as error:
            raise ConfigError(f"Cannot import {', '.join(modules)}:\n{explain(error)}") from None

    @cached_property
    def queues(self) -> "list[TaskQueue]":
        found = [each for each in self.definitions if isinstance(each, discovery.ServiceDefinition)]
        if not found:
            raise ConfigError(
                f"Importing {', '.join(self.spec.modules)} made no TaskQueue. "
                "Name the module that makes it with -A."
            )
        return [cast("TaskQueue", each.source) for each in found]

    @cached_property
    def queue(self) -> "TaskQueue":
        queue = self._choose()
        from ...tasks._db.database import Database

        database = Database(queue._config)
        # A relative path leads somewhere else from each directory.
        path = database.url.database or ""
        if database.is_sqlite and os.path.isabs(path) and not os.path.exists(path):
            click.echo(f"Starting a new database: {printable(path)}", err=True)
        return queue

    @cached_property
    def admin(self) -> "Admin":
        queue = self.queue
        from ...tasks._admin import Admin

        return Admin(queue)

    def _choose(self) -> "TaskQueue":
        if len(self.queues) == 1:
            return self.queues[0]
        named = [
            getattr(sys.modules[module], app.partition(":")[2], None)
            for app, module in zip(self._apps, self.spec.modules, strict=True)
        ]
        chosen = [queue for queue in self.queues if any(queue is each for each in named)]
        if len(chosen) != 1:
            raise ConfigError("There are several TaskQueues. Choose one with -A MODULE:VARIABLE.")
        return chosen[0]


@contextmanager
def database_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("sqlalchemy."):
            raise
        from ...tasks._db.database import describe

        raise ConfigError(
            f"The tasks' database failed: {describe(error)}. Check it, and the TaskQueue's URL."
        ) from None
