"""A queue whose tasks and jobs run in the caller's own thread, for tests.

The runners and the SQL are the real ones. The database is in memory, and there are no workers.
"""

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
from .._core.driver import Deadline, Request, Worker
from .._core.errors import ConfigError
from .._os import native
from ._access import Access, Purpose, T
from ._config import Options, QueueConfig
from ._db import jobs, leases, rows, sweep
from ._db.schema import Now, Stage, by_index, tasks
from ._endings import TryError
from ._queue import TaskQueue
from ._registry import Registry
from ._run.feeder import Source, WorkersFailed
from ._run.job_runner import JobRunner
from ._run.task_runner import TaskRunner
from ._store.database import Database
from ._store.store import Store
from ._task import ItemFailed
from ._worker.drivers import ItemDriver, JobDriver, TaskDriver

# A job that is submitted from so many jobs within each other runs after them, to spare the stack.
_DEEPEST = 8
# Within one drain. No delay is waited for, so a job that always submits itself would never end.
_MOST_SUBMITS = 10_000
_MOST_FAILURES = 1000
# Threads take turns. But the job that is running may itself be waiting for the thread that wants a
# turn, so after this long that thread only stores its job. The running drain finds it.
_LONGEST_TURN = 2.0
# No wait makes a provider recover here, so a SlowDown that is always raised would never end.
_MOST_SLOWDOWNS = 1000
_PENDING = (
    by_index(rows.BRIEF, "due")
    .where(tasks.c.stage.in_([Stage.READY.value, Stage.WAITING.value]))
    .order_by(tasks.c.run_at > Now(), tasks.c.priority.desc(), tasks.c.wake_at, tasks.c.id)
)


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
                            run_pending, self._store.database, self._registry, due_only=due_only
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


def run_pending(database: Database, registry: Registry, *, due_only: bool) -> None:
    """Run all that is pending. With `due_only`, leave what has a run_at in the future.

    When a last try fails, its exception is raised, after the rest of that task has run.
    """
    starter: Any = _InThisThread(database, registry)
    while True:
        # Each time, since a job may have imported a module that registers others.
        database.config = _without_waits(database.config, registry.config)
        if (task := database.write(lambda c: _make_next_ready(c, database, due_only))) is None:
            return
        before, holder = registry.running_id, leases.new_holder()
        try:
            if task.is_job:
                JobRunner(database, starter, task.queue, lambda: None).run_one(holder, task)
            else:
                registry.running_id = task.id
                TaskRunner(database, starter, task.id, lambda: None).run(holder)
        finally:
            registry.running_id = before
        if starter.raised is not None:
            raise starter.raised


def _make_next_ready(connection: sa.Connection, database: Database, due_only: bool) -> Any:
    while sweep.sweep(connection, wait=True):
        pass
    for task in connection.execute(_PENDING).all():
        is_early = due_only and task.run_at > task.now and task.started_at is None
        can_run = not is_early and database.config.options_for(task) is not None
        if can_run and sweep.start_now(connection, task.id) is None:
            return rows.fetch(connection, task.id)
    return None


def _without_waits(config: QueueConfig, given: QueueConfig) -> QueueConfig:
    def change(options: Options) -> Options:
        return replace(options, rate=None, retry_delay=0, spread=False, concurrency=1, threads=1)

    options = {name: change(each) for name, each in given.options.items()}
    return replace(
        config, options=options, other_jobs=given.other_jobs and change(given.other_jobs)
    )


class _InThisThread:
    """Stands in for the launcher, for the workers that it starts, and for a job's board."""

    def __init__(self, database: Database, registry: Registry) -> None:
        self._database = database
        self._registry = registry
        self._driver: Any = None
        self._last_error: BaseException | None = None
        self._slowdowns = 0
        #: The first exception that has ended a job, an item or a task.
        self.raised: BaseException | None = None

    @contextlib.contextmanager
    def task_workers(
        self, task: dict[str, Any], options: Options, meanwhile: Callable[[], None]
    ) -> Iterator["_InThisThread"]:
        try:
            driver = self._use(TaskDriver(self._registry, task))
            driver.on_worker_start(Worker(0, 0))
        except Exception as error:
            self.raised = error
            raise WorkersFailed(TryError.of(error).traceback) from None
        try:
            yield self
        finally:
            driver.on_worker_stop()

    @contextlib.contextmanager
    def job_workers(
        self, queue: str, count: int, meanwhile: Callable[[], None]
    ) -> Iterator["_InThisThread"]:
        self._use(JobDriver(self._registry))
        yield self

    def _use(self, driver: ItemDriver) -> ItemDriver:
        (deadline := Deadline()).set(monotonic() + 1e8)
        driver.request = Request("run", (), {}, deadline)
        driver.on_error = lambda error: setattr(self, "_last_error", error)
        self._driver = driver
        return driver

    def list_items(self, options: Options) -> Iterator[list[str] | TryError]:
        for chunk in self._driver.items(options.max_items):
            yield self._note(chunk, True) if isinstance(chunk, TryError) else chunk

    def feed(self, source: Source) -> None:
        while True:
            self._last_error, item = None, source.take(None)
            started = source.commit([] if item is None else [item])
            for job in started:
                try:
                    ending = self._driver.do(job.number, job.message, self)
                except SystemExit as error:
                    # It would have ended a real worker.
                    self._last_error, ending = error, TryError.of(error)._replace(is_final=True)
                if isinstance(ending, TryError):
                    verdict = ending.judge(job.options, job.tries or 0, 0)[1]
                    ending = self._note(ending, verdict.delay is None)
                source.record(job, ending)
            if not started and source.is_over(True, True):
                return

    def _note(self, error: TryError, is_last: bool) -> TryError:
        if error.slow_down is not None:
            self._slowdowns += 1
            if self._slowdowns <= _MOST_SLOWDOWNS:
                return error._replace(slow_down=0)
            self._last_error = ConfigError(
                f"SlowDown was raised {_MOST_SLOWDOWNS} times, and inline() does not wait. "
                "Let the mock succeed after a few tries."
            )
            error, is_last = TryError.final(str(self._last_error)), True
        if is_last and self.raised is None:
            self.raised = self._last_error or ItemFailed(error.text)
        return error

    def replace(self) -> None:
        """There is no process to replace."""

    def wake(self) -> None:
        """`feed` never sleeps."""

    def report(self, job_id: int, done: int, total: int) -> None:
        self._database.write(lambda connection: jobs.report(connection, job_id, (done, total)))

    def is_cancelled(self, job_id: int) -> bool:
        return bool(self._database.run(lambda c: rows.fetch(c, job_id)).status == "cancelled")
