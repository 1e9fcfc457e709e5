"""A task's runner: it holds the lease and saves the progress, while workers run the user's code."""

from collections.abc import Callable
from functools import partial
from time import monotonic

import gevent
import sqlalchemy as sa
from gevent.lock import RLock

from ..._core.errors import ConfigError, InvokeError, InvokeTimeout, WorkerLost
from ..._core.settings import check_timeout
from ..._core.text import printable
from ..._os.log import log
from .._db import lease, rows
from .._db.errors import describe, is_transient
from .._db.lease import Declined, Lease, LeaseLost, Wait
from .._db.shares import Share
from .._model import TaskStatus
from .._outcome import capture, unwrap
from .._values import parse_json
from .feeders import Feeders
from .holder import TICK_INTERVAL, Holder
from .item_error import ItemError
from .progress import TaskProgress
from .scheduler import LONGEST_IDLE, ItemScheduler
from .workers import Launcher, Workers, WorkersFailed

#: Crashes or failed starts in a row that end a task. Its `retries` are added to this.
MAX_CRASHES = 5
_LONGEST_BACKOFF = 60.0
_LONGEST_LISTING = 3600.0


class _Fatal(Exception):
    """The task cannot go on. The message becomes its memo."""


class Runner(Holder):
    """Runs one task, or a share of it, until it ends, must stop or has long to wait."""

    def __init__(self, launcher: Launcher, task_id: int, on_tick: Callable[[], None]) -> None:
        super().__init__(launcher, f"Task {task_id}", on_tick)
        self._task_id = task_id
        # One user of the database at a time, because under monkey-patching a driver can yield.
        self._lock = RLock()
        self._is_feeding = False
        self.progress: TaskProgress | None = None

    def run(self, holder: str, *, suspect: bool = False) -> None:
        """Raises Declined if this process may not run the task now."""
        self._holder = holder
        try:
            self._row = row = self._database.run(partial(rows.fetch, task_id=self._task_id))
            self._label = f"Task {printable(row.name)} {row.id}"
            if (options := self._config.options_for(row)) is None:
                raise Declined(f"{self._label} needs code that has it at version {row.version}.")
            self._options = options
            self._time_for_threads = options.item_timeout if options.threads > 1 else 0.0
            if self._is_draining:
                return
            if row.held and row.holder is None:
                self._hold(None)
            else:
                self._row = lease.take(
                    self._database, row, holder, options, self._lease_ms, suspect=suspect
                )
                self._hold(Lease(self._database, self._row, self._lease_ms))
        except LeaseLost:
            log.warning("%s has passed to another process; this one stops", self._label)
        finally:
            self._connection.close()

    def _hold(self, whole: Lease | None) -> None:
        """With no lease, this process is to join a spread task."""
        try:
            try:
                if whole is None or self._begin(whole):
                    self._oversee()
            except _Fatal:
                if self.progress is not None:
                    self._scheduler.settle()
                if whole is not None and self.progress is not None and not self._is_listed:
                    whole.delete_items()
                raise
            if self.progress is not None:
                self._hand_back(self.progress)
            return
        except _Fatal as fatal:
            memo = str(fatal)
        except sa.exc.DBAPIError as error:
            if is_transient(error):
                raise
            memo = f"The database refused a statement: {describe(error)}"
        log.error("%s failed: %s", self._label, memo)
        if held := whole if self.progress is None else self.progress.lease:
            held.release(TaskStatus.FAILED, memo)

    def _begin(self, whole: Lease) -> bool:
        """Returns whether workers are needed."""
        row, limit = self._row, MAX_CRASHES + self._options.retries
        crashed = _Fatal(f"Its process crashed {row.crashes} times with no progress in between.")
        if row.crashes > limit:
            # Even settling its items crashes. A retry will settle them.
            raise crashed
        self._track(whole)
        self._scheduler.settle()
        if row.crashes == limit:
            raise crashed
        try:
            parse_json(row.params)
        except ValueError as error:
            raise _Fatal(f"Its stored parameters are not JSON ({error}). Submit it anew.") from None
        if self._must_stop() or (row.listed and not self._scheduler.needs_workers()):
            return False
        log.info("%s %s", self._label, "started" if row.attempt == 1 else "resumed")
        return True

    def _track(self, held: Lease | Share) -> TaskProgress:
        try:
            self.progress = progress = TaskProgress(held, self._lock)
        except ValueError as error:
            raise _Fatal(f"Its record of running items is damaged: {error}") from None
        self._is_listed = bool(self._row.listed)
        self._scheduler = ItemScheduler(
            progress, self._options, self._label, self._config.lease, self._lock, self._must_stop
        )
        return progress

    def _must_stop(self) -> bool:
        return self._is_draining or not (self.progress is None or self.progress.lease.is_wanted)

    def _oversee(self) -> None:
        """Keep the lease while the work goes on."""
        work = gevent.spawn(capture, self._join if self.progress is None else self._lead)
        try:
            while not gevent.wait([work], min(TICK_INTERVAL, self._renewal_interval)):
                if progress := self.progress:
                    progress.save(always=monotonic() - progress.saved_at >= self._renewal_interval)
                with self._lock:
                    self._on_tick()
                if monotonic() > self._cut_off_at or (self._must_stop() and not self._is_feeding):
                    return
            unwrap(work.get())
        finally:
            # Never in the middle of a write.
            with self._lock:
                work.kill()

    def _lead(self) -> None:
        progress, scheduler = self.progress, self._scheduler
        assert progress is not None
        while (wait := progress.wait.until - monotonic()) <= LONGEST_IDLE:
            scheduler.needs_new_workers = self._is_feeding = False
            gevent.sleep(max(0.0, wait))
            try:
                with self._launcher.task_workers(self._row, self._options) as self._workers:
                    if self._is_listed or self._list(progress, self._workers):
                        if self._options.spread:
                            progress.share_out(self._new_share())
                        self._feed(self._workers)
            except WorkersFailed as failure:
                self._back_off(progress, failure)
            finally:
                self._workers = None
            if not scheduler.needs_new_workers or scheduler.pause_memo or self._must_stop():
                return
            if isinstance(progress.lease, Share):
                return

    def _join(self) -> None:
        """The workers start first, so that a host that cannot run the task holds none of it."""
        try:
            with self._launcher.task_workers(self._row, self._options) as self._workers:
                with self._lock:
                    (share := self._new_share()).join()
                    self._track(share)
                log.info("%s is joined by this process", self._label)
                self._feed(self._workers)
        except WorkersFailed as failure:
            log.error("%s cannot run here for now: %s", self._label, failure)
            if self.progress is None:
                gevent.sleep(LONGEST_IDLE)

    def _new_share(self) -> Share:
        capacity = self._options.concurrency * self._options.threads
        return Share(self._database, self._row, self._holder, self._lease_ms, capacity)

    def _feed(self, workers: Workers) -> None:
        self._is_feeding = True
        Feeders(self._scheduler, workers, self._options).run()

    def _back_off(self, progress: TaskProgress, failure: WorkersFailed) -> None:
        progress.crashes += 1
        self._scheduler.needs_new_workers = True
        if progress.crashes < MAX_CRASHES + self._options.retries:
            log.error("%s will try again: %s", self._label, failure)
            delay = min(0.25 * 2 ** min(progress.crashes, 20), _LONGEST_BACKOFF)
            progress.hold_back(Wait(monotonic() + delay, "its workers failed to start"))
            return
        memo = f"{progress.crashes} tries made no progress. {failure}"
        if self._options.pause_after is None:
            raise _Fatal(memo)
        self._scheduler.pause_memo = f"It paused itself. Resume it when the cause is fixed. {memo}"

    def _list(self, progress: TaskProgress, workers: Workers) -> bool:
        """Store the items. Returns False if the task must slow down first."""
        whole, total = progress.lease, 0
        assert isinstance(whole, Lease)
        budget = check_timeout(max(self._options.item_timeout, _LONGEST_LISTING))
        with self._lock:
            whole.delete_items()
        try:
            for chunk in workers.call("items", (self._options.max_items,), budget):
                if not isinstance(chunk, ItemError):
                    with self._lock:
                        whole.add_items(total, chunk)
                    total += len(chunk)
                elif chunk.slow_down is None:
                    raise _Fatal(f"items() raised {chunk.error}{chunk.where}")
                else:
                    self._scheduler.slow_down(chunk.slow_down)
                    self._scheduler.needs_new_workers = True
                    return False
        except WorkerLost as error:
            raise WorkersFailed(f"items() was cut off: {error}") from None
        except InvokeTimeout:
            raise _Fatal(f"items() did not finish in {budget:g} s. Raise item_timeout.") from None
        except InvokeError as error:
            raise _Fatal(f"items() raised {error}") from None
        except ConfigError as error:
            raise _Fatal(str(error)) from None
        with self._lock:
            whole.write({"listed": 1, "total": total})
        progress.total, progress.crashes, self._is_listed = total, 0, True
        return True

    def _hand_back(self, progress: TaskProgress) -> None:
        scheduler, held = self._scheduler, progress.lease
        scheduler.settle()
        status, how = TaskStatus.PENDING, "is handed back"
        # A share leaves the finishing to whoever takes the task after the last share has gone.
        is_whole = self._is_listed and isinstance(held, Lease) and held.is_wanted
        if is_whole and scheduler.is_finished():
            if (missing := progress.total - progress.success - progress.fail) != 0:
                raise _Fatal(f"{missing} of its items are missing from the database.")
            assert isinstance(held, Lease)
            held.delete_items()
            status, how = TaskStatus.DONE, "is done"
        elif scheduler.pause_memo is not None:
            status, how = TaskStatus.PAUSED, "has paused itself"
            progress.failed_tries = progress.crashes = 0
            progress.save(always=True)
            log.error("%s: %s", self._label, printable(scheduler.pause_memo[:1000]))
        elif self._is_listed and not self._must_stop() and scheduler.has_nothing_soon():
            # Only this share may have run out of items.
            is_for_all = is_whole or progress.peek() is not None
            held.wait = scheduler.next_start() if is_for_all else held.wait
            how = f"waits, because {held.wait.reason}"
        held.release(status, scheduler.pause_memo if status == TaskStatus.PAUSED else None)
        if isinstance(held, Share) and status == TaskStatus.PENDING:
            log.info("%s is left by this process", self._label)
            return
        log.info(
            "%s %s: %d succeeded and %d failed, of %d",
            self._label,
            how if held.is_wanted else "has stopped, as a user asked",
            *(progress.success, progress.fail, progress.total),
        )
