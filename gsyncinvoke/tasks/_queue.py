"""TaskQueue: what the user's code holds."""

import os
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

from .._core import discovery
from .._core.errors import ConfigError
from .._core.settings import MAX_WORKERS, check_count, check_seconds
from . import _values as values
from ._access import Access
from ._model import ItemFailure, QueueConfig, TaskInfo, TaskStatus
from ._task import Task, options_of

if TYPE_CHECKING:
    import sqlalchemy

T = TypeVar("T", bound=type[Task])

_LARGEST_INTEGER = 2**31 - 1
_LONGEST_LEASE = 86400


class TaskQueue:
    """Tasks kept in the database at `url`. A dispatcher runs up to `processes` of them at once.

    A task's process that is silent for `lease` seconds loses the task to another.
    """

    def __init__(
        self,
        url: "str | sqlalchemy.URL" = "sqlite:///tasks.db",
        *,
        processes: int = 4,
        lease: float = 30.0,
    ) -> None:
        if hasattr(url, "render_as_string"):
            url = url.render_as_string(hide_password=False)
        if not isinstance(url, str) or "://" not in url:
            raise ConfigError(
                "The TaskQueue's first argument is not a URL. Write it as sqlite:///tasks.db or "
                "postgresql+psycopg2://user:password@host/database."
            )
        check_count("processes", processes, 1, MAX_WORKERS)
        check_seconds("lease", lease)
        lease = min(lease, _LONGEST_LEASE)
        self._config = QueueConfig(url.strip(), os.getcwd(), processes, lease, {})
        self._classes: dict[str, type[Task]] = {}
        self._access = Access(self._config)
        discovery.announce(
            discovery.ServiceDefinition(
                name="dispatcher",
                identity=self._config.url,
                entry="gsyncinvoke.tasks._run.dispatcher:dispatch",
                configure=lambda: asdict(self._config),
                source=self,
            )
        )

    def register(self, kind: T) -> T:
        """A class decorator. The task's name is the class's name."""
        options = options_of(kind)
        known = self._classes.get(kind.__name__, kind)
        if known.__module__ != kind.__module__ and "__main__" not in (
            known.__module__,
            kind.__module__,
        ):
            raise ConfigError(
                f"Both {known.__module__} and {kind.__module__} register a task named "
                f"{kind.__name__}. Rename one of the classes."
            )
        self._classes[kind.__name__] = kind
        self._config.options[kind.__name__] = options
        return kind

    def submit(
        self,
        task: type[Task] | str,
        params: Any = None,
        *,
        owner: str | None = None,
        key: str | None = None,
        run_at: datetime | None = None,
        priority: int = 0,
        connection: "sqlalchemy.Connection | None" = None,
    ) -> int:
        """Store a task and return its id. A higher `priority` starts sooner.

        While a task with the same `key` is unfinished, nothing is stored and its id is returned.
        With `connection`, the task is stored in that connection's transaction.
        """
        name = task.__name__ if isinstance(task, type) else task
        if not isinstance(name, str) or name not in self._classes:
            raise ConfigError(
                f"No task named {name!r} is registered; this queue has "
                f"{', '.join(self._classes) or 'none'}. Pass a class that is decorated with "
                "@tasks.register, or its name."
            )
        values.check_label("owner", owner)
        values.check_label("key", key)
        check_count("priority", priority, -_LARGEST_INTEGER, _LARGEST_INTEGER)
        row = {
            "name": name,
            "params": values.to_json({} if params is None else params, "params"),
            "owner": owner,
            "task_key": key,
            "run_at": 0 if run_at is None else values.to_milliseconds(run_at),
            "priority": priority,
        }
        if connection is not None:
            return self._access.submit_within(connection, row)
        return self._access.run("write", lambda store: store.submit(row))

    def get(self, task_id: int) -> TaskInfo:
        """The task as it is now. Raises TaskNotFound, as every method that takes an id does."""
        return self._access.run("read", lambda store: store.get(values.check_id(task_id)))

    def search(
        self,
        *,
        owner: str | None = None,
        status: TaskStatus | str | None = None,
        offset: int = 0,
        limit: int = 10,
    ) -> list[TaskInfo]:
        """Tasks, the newest first."""
        values.check_label("owner", owner)
        _check_page(offset, limit)
        wanted = {
            "owner": owner,
            "status": None if status is None else values.check_status(status).value,
        }
        return self._access.run("read", lambda store: store.search(wanted, offset, limit))

    def failures(self, task_id: int, *, offset: int = 0, limit: int = 100) -> list[ItemFailure]:
        """The task's failed items, in the order of ``items()``."""
        _check_page(offset, limit)
        task_id = values.check_id(task_id)
        return self._access.run("read", lambda store: store.failures(task_id, offset, limit))

    def pause(self, task_id: int) -> bool:
        """Start no more items; running ones finish. False: it was not pending or running."""
        return self._change(task_id, "pause")

    def resume(self, task_id: int) -> bool:
        """Go on at the next item. False: it was not paused."""
        return self._change(task_id, "resume")

    def cancel(self, task_id: int) -> bool:
        """End the task for good; running items finish. False: it had already finished."""
        return self._change(task_id, "cancel")

    def retry(self, task_id: int, *, in_doubt: bool = False) -> int:
        """Run the failed items of a done or failed task again, and return their number.

        Items in doubt are left out unless `in_doubt`. A failed task also goes on with its rest.
        """
        task_id = values.check_id(task_id)
        return self._access.run("write", lambda store: store.retry(task_id, in_doubt))

    def _change(self, task_id: int, verb: str) -> bool:
        return self._access.run("write", lambda store: store.change(values.check_id(task_id), verb))


def _check_page(offset: int, limit: int) -> None:
    check_count("offset", offset, 0, _LARGEST_INTEGER)
    check_count("limit", limit, 0, _LARGEST_INTEGER)
