"""What the command line, the dashboard and the metrics need beyond TaskQueue's public methods."""

import contextlib
import os
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import TypeVar

import sqlalchemy as sa

from .._core.errors import ConfigError
from ._db import migration, reports, schedules
from ._db.database import Database
from ._model import TaskInfo
from ._queue import TaskQueue
from ._values import check_status

T = TypeVar("T")


class Admin:
    """An operator's access to one queue. Like the queue's own methods, none blocks a gevent hub."""

    def __init__(self, queue: TaskQueue) -> None:
        self.queue = queue
        self.config = queue._config
        self._access = queue._access

    @property
    def names(self) -> list[str]:
        """The registered tasks and jobs."""
        return list(self.config.options)

    def moment_after(self, delay: timedelta) -> datetime:
        """By the database's clock, which is the one that dispatchers and `prune` use."""
        try:
            return self._read(reports.now) + delay
        except OverflowError:
            raise ConfigError("That time is after the year 9999. Give an earlier one.") from None

    def missing_file(self) -> str | None:
        """The path of the queue's SQLite file, if there is no such file yet."""
        database = Database(self.config)
        path = database.url.database or ""
        is_missing = database.is_sqlite and os.path.isabs(path) and not os.path.exists(path)
        return path if is_missing else None

    def check_settings(self) -> None:
        """Raise if a setting is wrong, but not if the database is down. Keeps no connection."""
        with contextlib.suppress(sa.exc.OperationalError):
            self.queue.search(limit=0)
        self._access.close()

    def search(
        self, statuses: Sequence[str], owner: str | None, offset: int, limit: int
    ) -> list[TaskInfo]:
        if not statuses:
            return self.queue.search(owner=owner, offset=offset, limit=limit)
        self.queue.search(offset=offset, limit=0)
        found = [
            info
            for status in set(map(check_status, statuses))
            for info in self.queue.search(owner=owner, status=status, limit=offset + limit)
        ]
        return sorted(found, key=lambda info: -info.id)[offset : offset + limit]

    def migration_sql(self) -> list[str]:
        """The statements that would bring the tables up to date. None of them is run."""
        return self._access.run("read", lambda s: s.database.run_unchecked(migration.statements))

    def migrate(self) -> bool:
        """Create or upgrade the tables. Returns whether there was anything to do."""
        statements = self.migration_sql()
        self._access.run("write", lambda store: store.database.run(lambda _: None))
        return bool(statements)

    def run_schedule(self, name: str) -> tuple[int, bool]:
        """Returns a new task's id and True, or the id of an unfinished run and False."""
        if (schedule := self.config.schedules.get(name)) is None:
            raise ConfigError(f"There is no schedule named {name!r}.")
        return self._access.run(
            "write", lambda s: s.database.write(lambda c: schedules.run_now(c, name, schedule))
        )

    def prune(self, seconds: float, dry_run: bool) -> int:
        if dry_run:
            return self._read(lambda connection: reports.count_old(connection, seconds))
        return self._access.run("write", lambda store: store.prune(seconds))

    def _read(self, work: Callable[[sa.Connection], T]) -> T:
        return self._access.run("read", lambda store: store.database.run(work))
