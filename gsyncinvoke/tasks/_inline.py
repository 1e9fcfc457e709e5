"""A queue whose tasks and jobs run in the caller's own process, for tests."""

import contextlib
import math
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextvars import Context
from dataclasses import replace
from time import monotonic
from typing import Any

import sqlalchemy as sa

from .._core import integration
from .._core.errors import ConfigError
from .._os import native
from ._access import Access, Purpose, T
from ._config import QueueConfig
from ._db.database import Database
from ._db.store import Store
from ._queue import TaskQueue
from ._run.inline import drain

# A job that is submitted from so many jobs within each other runs after them, to spare the stack.
_DEEPEST = 8
# Within one drain. No delay is waited for, so a job that always submits itself would never end.
_MOST_SUBMITS = 10_000
_MOST_FAILURES = 1000
# Threads take turns. But the job that is running may itself be waiting for the thread that wants a
# turn, so after this long that thread only stores its job. The running drain finds it.
_LONGEST_TURN = 2.0


class _LastingConnection(sqlite3.Connection):
    def close(self) -> None:
        """A database in memory would end with its connection."""
        self.rollback()


class _MemoryDatabase(Database):
    """A database that is emptied and used again, since its compiled statements cost the most."""

    def __init__(self, config: QueueConfig) -> None:
        self._raw, self._empty = (
            sqlite3.connect(":memory:", check_same_thread=False, factory=_LastingConnection)
            for _ in range(2)
        )
        self._lock = native.RLock()
        options = {"poolclass": sa.NullPool, "isolation_level": "AUTOCOMMIT"}
        engine = sa.create_engine("sqlite://", creator=lambda: self._raw, **options)
        super().__init__(config, engine=engine)
        self.run(lambda _: None)
        self._raw.backup(self._empty)

    def empty(self, config: QueueConfig) -> None:
        self.config = config
        self._empty.backup(self._raw)

    def run_unchecked(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return super().run_unchecked(*args, **kwargs)

    def slow(self) -> contextlib.AbstractContextManager[Database]:
        return contextlib.nullcontext(self)


_unused: list[_MemoryDatabase] = []


class InlineQueue(Access):
    """What ``inline(tasks)`` yields. It takes the place of the queue's way to its database."""

    def __init__(
        self, queue: TaskQueue, database: Database, runs: bool, isolate: Callable[[], Any]
    ) -> None:
        super().__init__(database.config)
        self._store, self._registry = Store(database), queue._registry
        self._runs, self._isolate = runs, isolate
        self._depth = self._submits = 0
        self._failures: list[Exception] = []
        self._turn, self._turn_ends_at = threading.RLock(), math.inf

    def drain(self) -> None:
        """Run all that is pending, and what that submits. Then raise the first failure, if any."""
        with self._turn:
            self._drain(due_only=False)

    def run(self, purpose: Purpose, work: Callable[[Store], T]) -> T:
        if purpose != "write" or not self._runs or not self._take_turn():
            return work(self._store)
        try:
            result = work(self._store)
            if self._depth < _DEEPEST:
                self._drain(due_only=True)
            return result
        finally:
            self._turn.release()

    def submit(self, row: dict[str, Any], connection: Any = None) -> int:
        self._submits = self._submits + 1 if self._depth else 0
        if self._submits > _MOST_SUBMITS:
            raise ConfigError(
                f"Jobs have submitted {_MOST_SUBMITS:,} others in one go. inline() waits for no "
                "delay, so let a job that submits itself stop after a few times."
            )
        return self.run("write", lambda store: store.submit(row))

    def sleep(self, seconds: float) -> None:
        raise TimeoutError("The task has not finished, and inline() does not wait. Call drain().")

    def _take_turn(self) -> bool:
        while not self._turn.acquire(timeout=0.01):
            if monotonic() > self._turn_ends_at:
                return False
        return True

    def _drain(self, *, due_only: bool) -> None:
        self._turn_ends_at = min(self._turn_ends_at, monotonic() + _LONGEST_TURN)
        self._depth += 1
        try:
            # In the caller's context, where Flask's application is the test's.
            integration.prepare(self._registry.integrations, inline=True)
            while len(self._failures) < _MOST_FAILURES:
                try:
                    # As in a real worker, a job sees no context variable of whoever submitted it.
                    with self._isolate():
                        Context().run(
                            drain, self._store.database, self._registry, due_only=due_only
                        )
                    break
                except Exception as error:
                    self._failures.append(error)
            # Not to a job that has submitted the one that failed: in production it would not know.
            if self._failures and self._depth == 1:
                raise self._failures[0]
        finally:
            self._depth -= 1
            if not self._depth:
                self._failures, self._submits, self._turn_ends_at = [], 0, math.inf


@contextlib.contextmanager
def run_inline(queue: TaskQueue, runs: bool, isolate: Callable[[], Any]) -> Iterator[InlineQueue]:
    """`isolate` gives a context manager that surrounds the running of jobs."""
    config = replace(queue._config, url="sqlite://", schema=None)
    database = _unused.pop() if _unused else _MemoryDatabase(config)
    database.empty(config)
    real, queue._access = queue._access, InlineQueue(queue, database, runs, isolate)
    try:
        yield queue._access
    finally:
        queue._access = real
        _unused.append(database)
