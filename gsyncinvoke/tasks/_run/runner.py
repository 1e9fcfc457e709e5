"""A task's own process: it keeps the progress and the lease, while workers run the user's code."""

import math
from collections.abc import Callable
from time import monotonic

import gevent

from ..._core.errors import (
    ConfigError,
    InvokeError,
    InvokeTimeout,
    PoolBusy,
    PoolUnavailable,
    WorkerLost,
)
from ..._core.settings import check_timeout
from ..._core.text import printable
from ..._os.log import log
from ..._supervisor.spec import Spec
from .._db.database import Database
from .._db.lease import Lease, LeaseLost
from .._model import Options, QueueConfig, TaskStatus
from .._outcome import capture, unwrap
from .._values import parse_json
from .driver import ItemError
from .progress import TaskProgress
from .scheduler import ItemScheduler
from .workers import TaskWorkers, WorkersFailed, start_task_workers

_MAX_CRASHES = 5
_TICK_INTERVAL = 0.1
_LOCKED_BEFORE_RENEWAL = 3.0
_LONGEST_SILENCE = 0.5
_LONGEST_LISTING = 3600.0
# After `stop_now`, running items still have this long.
_LAST_CHANCE = 1.0


class _Fatal(Exception):
    """The task cannot go on. The message becomes its memo."""


class Runner:
    def __init__(
        self,
        config: QueueConfig,
        task_id: int,
        spec: Spec,
        temp_dir: str | None,
        on_tick: Callable[[], None],
    ) -> None:
        """`on_tick` is called several times a second, and never in the middle of a write."""
        self._on_tick = on_tick
        self._workers: TaskWorkers | None = None
        self._renewed = False
        self.progress: TaskProgress | None = None
        self._config = config
        self._spec = spec
        self._temp_dir = temp_dir
        self._database = Database(config, pinned=True)
        self._claim = Lease(self._database, task_id, config.lease, self._gives_up)
        self._draining = False
        self._cut_off_at = math.inf

    def drain(self) -> None:
        """Let running items finish, and hand the task back. Safe in a signal handler."""
        self._draining = True

    def stop_now(self) -> None:
        self._draining = True
        self._cut_off_at = min(self._cut_off_at, monotonic() + _LAST_CHANCE)

    def run(self, holder: str, *, suspect: bool = False) -> None:
        """Raises Declined if the task cannot be claimed."""
        try:
            self._row = self._claim.take(holder, suspect=suspect)
            self._label = f"Task {printable(self._row.name)} {self._row.id}"
            try:
                self._hold()
            except _Fatal as fatal:
                self._claim.release(TaskStatus.FAILED, str(fatal))
                log.error("%s failed: %s", self._label, fatal)
        except LeaseLost:
            log.warning("%s has passed to another owner; this process stops", self._label)
        finally:
            self._database.close()

    def _hold(self) -> None:
        row = self._row
        crashed = _Fatal(f"Its process crashed {row.crashes} times with no progress in between.")
        if row.crashes > _MAX_CRASHES:
            # Even settling its progress crashes.
            raise crashed
        try:
            progress = self.progress = TaskProgress(self._claim, row)
        except ValueError as error:
            raise _Fatal(f"Its record of running items is damaged: {error}") from None
        options = self._config.options.get(row.name)
        idempotent = options is not None and options.idempotent
        scheduler = ItemScheduler(
            progress, self._label, idempotent, self._config.lease, self._must_stop
        )
        try:
            scheduler.settle()
            if row.crashes == _MAX_CRASHES:
                raise crashed
            finished = self._claim.is_wanted and self._oversee(
                progress, scheduler, self._check(options)
            )
        except _Fatal:
            scheduler.settle()
            raise
        scheduler.settle()
        if finished:
            if (missing := progress.total - progress.success - progress.fail) != 0:
                raise _Fatal(f"{missing} of its items are missing from the database.")
            self._claim.delete_items()
        self._claim.release(TaskStatus.DONE if finished else TaskStatus.PENDING)
        how = "is done" if finished else "is handed back"
        log.info(
            "%s %s: %d succeeded and %d failed, of %d",
            self._label,
            how if self._claim.is_wanted else "has stopped, as a user asked",
            progress.success,
            progress.fail,
            progress.total,
        )

    def _check(self, options: Options | None) -> Options:
        row = self._row
        if options is None:
            raise _Fatal(
                f"No task named {row.name!r} is registered with the dispatcher that took it. "
                "Register the class there, then retry the task."
            )
        try:
            parse_json(row.params)
        except (ValueError, RecursionError) as error:
            raise _Fatal(f"Its stored parameters are not JSON ({error}). Submit it anew.") from None
        log.info("%s %s", self._label, "started" if row.attempt == 1 else "resumed")
        return options

    def _oversee(self, progress: TaskProgress, scheduler: ItemScheduler, options: Options) -> bool:
        """Keep the lease while the work goes on. Returns whether every item has run."""
        silence = min(self._config.lease / 4, _LONGEST_SILENCE)
        work = gevent.spawn(capture, self._work, progress, scheduler, options)
        try:
            while not gevent.wait([work], min(_TICK_INTERVAL, silence)):
                progress.save(always=monotonic() - progress.saved_at >= silence)
                with progress.lock:
                    self._on_tick()
                if monotonic() > self._cut_off_at or (
                    self._must_stop() and not scheduler.are_running
                ):
                    return False
            return bool(unwrap(work.get()))
        finally:
            # Never in the middle of a write.
            with progress.lock:
                work.kill()

    def _must_stop(self) -> bool:
        return self._draining or not self._claim.is_wanted

    def _gives_up(self, waited: float) -> bool:
        """Asked again and again while the database refuses a write."""
        self._on_tick()
        if not waited:
            self._renewed = False
        if (
            waited > _LOCKED_BEFORE_RENEWAL
            and self._workers
            and not self._renewed
            and self._database.is_sqlite
        ):
            self._renewed = True
            log.warning(
                "%s: replacing its workers, in case one holds SQLite's write lock between items. "
                "If do() writes to the same file, it must commit or roll back: `with db:`.",
                self._label,
            )
            self._workers.renew()
        return monotonic() > self._cut_off_at or (self._draining and waited > self._config.lease)

    def _work(self, progress: TaskProgress, scheduler: ItemScheduler, options: Options) -> bool:
        listed = bool(self._row.listed)
        while True:
            try:
                with start_task_workers(
                    self._config.url, self._row, options, self._spec, self._temp_dir
                ) as workers:
                    self._workers = workers
                    if not listed:
                        self._list(progress, workers, options)
                        listed = True
                    return scheduler.run(workers, options)
            except (WorkersFailed, ConfigError, OSError) as failure:
                progress.crashes += 1
                if progress.crashes >= _MAX_CRASHES:
                    raise _Fatal(f"{progress.crashes} tries made no progress. {failure}") from None
                log.error("%s will try again: %s", self._label, failure)
                gevent.sleep(0.25 * 2**progress.crashes)

    def _list(self, progress: TaskProgress, workers: TaskWorkers, options: Options) -> None:
        claim, total = self._claim, 0
        budget = check_timeout(max(options.item_timeout, _LONGEST_LISTING))
        with progress.lock:
            claim.delete_items()
        try:
            for chunk in workers.call("items", (), budget):
                if isinstance(chunk, ItemError):
                    raise _Fatal(f"items() raised {chunk.error}{chunk.where}")
                with progress.lock:
                    claim.add_items(total, chunk)
                total += len(chunk)
        except (WorkerLost, PoolBusy, PoolUnavailable) as error:
            raise WorkersFailed(f"items() was cut off: {error}") from None
        except InvokeTimeout:
            raise _Fatal(f"items() did not finish in {budget:g} s. Raise item_timeout.") from None
        except InvokeError as error:
            raise _Fatal(f"items() raised {error}") from None
        with progress.lock:
            claim.finish_listing(total)
        progress.total, progress.crashes = total, 0
