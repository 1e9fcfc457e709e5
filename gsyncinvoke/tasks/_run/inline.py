"""Running tasks and jobs in this thread, for tests. The runners and the SQL are the real ones."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from time import monotonic
from typing import Any

import sqlalchemy as sa

from ..._core.deadline import Deadline
from ..._core.driver import Request, Worker
from ..._core.errors import ConfigError
from .._config import Options, QueueConfig
from .._db import jobs, leases, rows, sweep
from .._db.database import Database
from .._db.schema import Now, Stage, by_index, tasks
from .._endings import TryError
from .._registry import Registry
from .._task import ItemFailed
from .._worker.drivers import ItemDriver, JobDriver, TaskDriver
from .feeder import Source, WorkersFailed
from .job_runner import JobRunner
from .task_runner import TaskRunner

# No wait makes a provider recover here, so a SlowDown that is always raised would never end.
_MOST_SLOWDOWNS = 1000
_PENDING = (
    by_index(rows.BRIEF, "due")
    .where(tasks.c.stage.in_([Stage.READY.value, Stage.WAITING.value]))
    .order_by(tasks.c.run_at > Now(), tasks.c.priority.desc(), tasks.c.wake_at, tasks.c.id)
)


def drain(database: Database, registry: Registry, *, due_only: bool) -> None:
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
                ending = self._driver.do(job.number, job.message, self)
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
