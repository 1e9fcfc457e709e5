"""What the command line, the dashboard and the metrics need beyond TaskQueue's public methods."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from typing import Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from .._core.errors import ConfigError
from .._os import native
from ._access import Access
from ._config import QueueConfig
from ._db import migration, reports, schedules
from ._model import Filter
from ._outcome import Outcome, capture, unwrap
from ._queue import TaskQueue
from ._store.database import Database
from ._values import check_id

T = TypeVar("T")
P = ParamSpec("P")

# What a read raises if the database is down, silent, or in a format that this release cannot use.
OUTAGES = (sa.exc.SQLAlchemyError, ConfigError, OSError)
# Shorter than a page's script or Prometheus waits, so that either learns what is wrong.
READ_TIMEOUT = 3.0
_TIMED_THREADS = 8


class Admin:
    """An operator's access to one queue. Like the queue's own methods, none blocks a gevent hub."""

    def __init__(self, queue: TaskQueue) -> None:
        self.queue = queue
        self._free_threads = threading.Semaphore(_TIMED_THREADS)

    @property
    def _access(self) -> Access:
        """`inline` replaces it for the time of a test."""
        return self.queue._access

    @property
    def config(self) -> QueueConfig:
        return self._access.config()

    @property
    def names(self) -> list[str]:
        """The registered tasks and jobs."""
        return list(self.config.options)

    def match_name(self, typed: str) -> str:
        return match_name(typed, self.names)

    def now(self) -> datetime:
        return self.read(reports.now)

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

    def report(self, task_id: int) -> reports.TaskReport:
        return self.read(reports.report, check_id(task_id))

    def schedules(self) -> list[reports.ScheduleInfo]:
        return self.read(reports.schedules, self.config.schedules)

    def migration_sql(self) -> list[str]:
        """The statements that would bring the tables up to date. None of them is run."""
        return self._access.run("read", lambda s: s.database.run_unchecked(migration.statements))

    def migrate(self) -> bool:
        """Create or upgrade the tables. Returns whether there was anything to do."""
        statements = self.migration_sql()
        self._access.run("write", lambda store: store.database.run(lambda _: None))
        return bool(statements)

    def run_schedule(self, name: str, seen: int | None = None) -> tuple[int, bool]:
        """Returns a new task's id and True, or the last run's id and False."""
        if (schedule := self.config.schedules.get(name)) is None:
            raise ConfigError(f"There is no schedule named {name!r}.")
        return self._access.run(
            "write",
            lambda s: s.database.write(lambda c: schedules.run_now(c, name, schedule, seen)),
        )

    def retry(self, task_id: int, in_doubt: bool, only: Filter) -> int:
        return self._access.run("write", lambda s: s.retry(check_id(task_id), in_doubt, only))

    def change_all(self, verb: str, wanted: Filter, in_doubt: bool) -> int:
        return self._access.run("write", lambda store: store.change_all(verb, wanted, in_doubt))

    def count_old(self, age: timedelta) -> int:
        return self.read(reports.count_old, age.total_seconds())

    def with_timeout(self, read: Callable[[], T]) -> T:
        """Raises TimeoutError if the database is silent. The query then goes on, unseen."""
        late = TimeoutError(f"it did not answer in {READ_TIMEOUT:g} s")
        if native.current_hub() is not None:
            import gevent

            # Under a hub, each query is in another thread already.
            with gevent.Timeout(READ_TIMEOUT, late):
                return read()
        give_up = time.monotonic() + READ_TIMEOUT
        if not self._free_threads.acquire(timeout=READ_TIMEOUT):
            raise late
        outcomes: list[Outcome[T]] = []

        def run() -> None:
            outcomes.append(capture(read))
            self._free_threads.release()

        (thread := threading.Thread(target=run, daemon=True)).start()
        thread.join(give_up - time.monotonic())
        return unwrap(outcomes[0] if outcomes else late)

    def read(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls `work` with a connection, perhaps in another thread."""
        return self._access.run(
            "read", lambda store: store.database.run(lambda c: work(c, *args, **kwargs))
        )


def simplify(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def match_name(typed: str, names: Collection[str]) -> str:
    """The name that `typed` means, whatever its letter case. `typed` itself if there is none."""
    matches = [name for name in names if simplify(name) == simplify(typed)]
    if typed in names or not matches:
        return typed
    if len(matches) > 1:
        raise ConfigError(
            f"{typed!r} is ambiguous: it can mean {' or '.join(matches)}. Type one of them exactly."
        )
    return matches[0]
