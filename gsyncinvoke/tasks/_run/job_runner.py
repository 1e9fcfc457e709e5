"""The job runner: it keeps one named queue's workers warm, and gives them jobs as they come."""

import contextlib
import math
from collections.abc import Callable
from time import monotonic
from typing import Any

import sqlalchemy as sa

from ..._core.text import printable
from ..._os import native
from ..._os.log import log
from .._config import DEFAULT_QUEUE
from .._db import jobs, statements
from .._db.backlog import Backlog
from .._db.channels import Channel
from .._db.leases import Lease, LeaseLost
from .._db.schema import Stage, write_numbers
from .._endings import CUT_OFF, Ending, TryError, Verdict
from .._store.database import Database
from .._store.wakeup import Listener
from .feeder import Item, goes_in_groups
from .rate import RateLimiter
from .runner import Runner, Stopped
from .workers import Starter

# While jobs keep coming, each query of a scan buys this much time until the next scan.
_TIME_FOR_A_QUERY = 0.002
# A job that was submitted on another host may come with no message.
_OLDEST_SCAN = 0.1
# A ready job whose row was locked is left alone for this long.
_SKIPPED_FOR = 1.0
# Reserve little of a rate ahead: another job may take the free worker first.
_RESERVED_AHEAD = 0.02
# Of parameters, in one transaction. It keeps a group within the size of a call.
_MOST_BYTES = 2**24


def label_of(queue: str) -> str:
    return "The job runner" if queue == DEFAULT_QUEUE else f"The job runner of {queue!r}"


class JobRunner(Runner):
    """The feeder's source for jobs. It has a lease only while it holds some."""

    def __init__(
        self, database: Database, starter: Starter, queue: str, on_tick: Callable[[], None]
    ) -> None:
        super().__init__(database, starter, label_of(queue), on_tick)
        self._queue = queue
        self._backlog = Backlog(self.repeat, self.config, queue)
        self._limiters = {
            name: RateLimiter(self.repeat, name, options.rate, _RESERVED_AHEAD)
            for name, options in self.config.options.items()
            if options.is_job and options.rate
        }
        self._listener: Listener | None = None
        self._parent: list[int] = []
        # The jobs that the lease holds, and of those, the ones whose endings are yet to be saved.
        self._held: dict[int, Item] = {}
        self._ended: dict[int, Ending | None] = {}
        self._verdicts: dict[int, Verdict] = {}
        self._skipped: dict[int, float] = {}
        self._has_news, self._has_looked, self._is_taking = True, False, False
        self._scanned_at = self._scan_after = self._renewed_at = self._steered_at = 0.0
        self._rate_delay = self._give_up_at = math.inf

    def serve(self, holder: str, on_ready: Callable[[], None], parent: int) -> None:
        """Run jobs until told to stop. `on_tick` is called soon if `parent` is readable."""

        def on_session(connection: sa.Connection) -> None:
            statements.allow_preparing(connection)
            listener.listen(connection)

        listener = self._listener = Listener(self.database, Channel.of_queue(self._queue))
        self.database.on_session, self._parent = on_session, [parent]
        with contextlib.closing(listener):
            self._run(holder, self.config.job_workers[self._queue], on_ready)

    def run_one(self, holder: str, job: Any) -> None:
        """Give one job one try, if it is ready."""
        self._backlog.offer_only(job)
        self._run(holder, 1, lambda: None)

    def _run(self, holder: str, count: int, on_ready: Callable[[], None]) -> None:
        def meanwhile() -> None:
            self.tick()
            if self.is_draining and self._workers is None:
                raise Stopped

        self._lease = Lease(self.repeat, holder, self.config.lease)
        try:
            try:
                with self._starter.job_workers(self._queue, count, meanwhile) as self._workers:
                    on_ready()
                    self._workers.feed(self)
            finally:
                self._sum_up_failures()
            # Their workers have gone by now.
            for job in [job for job in self._held.values() if job.number not in self._ended]:
                self.record(job, None if job.options.idempotent else CUT_OFF)
            self.commit([])
            self._close_lease()
        except Stopped:
            pass
        except LeaseLost:
            log.warning("%s has lost its lease, and with it the jobs that it ran", self.label)

    def take(self, beside: Item | None) -> Item | None:
        if not self._has_looked:
            self._look()
        row = self._backlog.peek(self._may_start if self._limiters else None)
        if row is None or self.is_draining:
            return None
        options = self.config.options_of(row.name)
        assert options is not None
        if beside is not None and not (
            goes_in_groups(options) and options.item_timeout == beside.options.item_timeout
        ):
            return None
        self._backlog.pop()
        if options.rate:
            self._limiters[row.name].use()
        return Item(row.id, options)

    def _look(self) -> None:
        """Once in each turn that has a free worker."""
        self._has_looked, self._rate_delay = True, math.inf
        self._backlog.restore()
        if (listener := self._listener) is None or self.is_draining:
            return
        age = (now := monotonic()) - self._scanned_at
        self._has_news |= listener.clear() or age >= min(listener.longest_wait(), _OLDEST_SCAN)
        if not (self._has_news or self._held):
            # A notification stays unread until the next query.
            self._has_news = any(native.wait_readable(fd, 0) for fd in listener.descriptors())
        if self._has_news and now >= self._scan_after:
            self._skipped = {job: at for job, at in self._skipped.items() if at > now}
            queries = self._backlog.scan({*self._skipped})
            self._has_news, self._scanned_at = False, now
            self._scan_after = now + queries * _TIME_FOR_A_QUERY

    def _may_start(self, name: str) -> bool:
        delay = self._limiters[name].delay() if name in self._limiters else 0.0
        self._rate_delay = min(self._rate_delay, delay or math.inf)
        return not delay

    def record(self, item: Item, ending: Ending | None) -> None:
        if isinstance(ending, TryError):
            ending, verdict = ending.judge(item.options, item.tries or 0, item.crashes)
            self._verdicts[item.number] = verdict
            if verdict.is_failure:
                subject = f"Job {printable(item.message[0])} {item.number}"
                self.log_failure(item.message[0], subject, ending, verdict)
        self._ended[item.number] = ending

    def commit(self, taken: list[Item]) -> list[Item]:
        self._has_looked, now = False, monotonic()
        self.tick()
        steers = bool(self._held) and now - self._steered_at >= self.renewal_interval
        if not (taken or self._ended or steers):
            if not self._held and now - self._renewed_at >= self.renewal_interval:
                self._close_lease()
            return []
        self._is_taking = True
        started, saved = self._lease.write(lambda c: self._exchange(c, taken, steers))
        self._is_taking = False
        if steers or not self._held:
            self._steered_at = now
        if started or saved or steers:
            self._renewed_at = now
        for number in saved:
            del self._held[number], self._ended[number]
            self._verdicts.pop(number, None)
        self._held.update((job.number, job) for job in started)
        if len(started) < len(taken):
            # Another host has taken it, and probably more that the last scan found.
            missed = {job.number for job in taken}.difference(job.number for job in started)
            self._skipped.update(dict.fromkeys(missed, now + _SKIPPED_FOR))
            self._has_news, self._scan_after = True, 0.0
        return started

    def _exchange(
        self, connection: sa.Connection, taken: list[Item], steers: bool
    ) -> tuple[list[Item], list[int]]:
        """Returns the jobs that it has marked as started, and those whose endings it has saved.

        A row that somebody has locked is left for a later turn, and holds up no other.
        """
        mine = list(self._held if steers else self._ended)
        found = jobs.lock(connection, [*mine, *(job.number for job in taken)])
        started, room = [], _MOST_BYTES
        for job in taken:
            row = found.get(job.number)
            if row and row.stage == Stage.READY and row.status == "pending" and not row.held:
                if (room := room - len(row.params)) < 0:
                    break
                job.tries, job.crashes = row.failed_tries, row.crashes
                is_last = row.failed_tries >= job.options.retries
                job.message = (
                    row.name,
                    row.params,
                    row.owner,
                    job.tries,
                    is_last,
                    job.options.result,
                )
                started.append(job)
        saved = [number for number in self._ended if number in found]
        if steers and len(saved) < len(self._ended):
            saved += jobs.deleted(connection, [each for each in self._ended if each not in found])
        if not (started or saved or steers):
            return [], []
        gone = set(saved)
        held = [job for job in self._held.values() if job.number not in gone] + started
        unsafe = write_numbers(job.number for job in held if not job.options.idempotent)
        safe = write_numbers(job.number for job in held if job.options.idempotent)
        self._lease.renew(connection, {"started_items": unsafe, "returned_items": safe})
        self._save(connection, [found[each] for each in mine if each in found])
        jobs.take(connection, [job.number for job in started], self._lease.holder)
        return started, saved

    def _save(self, connection: sa.Connection, found: list[Any]) -> None:
        succeeded, failed, unstarted = [], [], []
        for row in found:
            if not row.held or row.holder != self._lease.holder:
                continue
            job = self._held[row.id]
            job.is_cancelled = row.status == "cancelled"
            if job.progress is not None:
                jobs.report(connection, row.id, job.progress)
            if row.id not in self._ended:
                continue
            if (ending := self._ended[row.id]) is None:
                unstarted.append(row)
            elif isinstance(ending, TryError):
                failed.append((row, ending, self._verdicts[row.id]))
            else:
                succeeded.append((row, ending))
        jobs.succeed(connection, succeeded)
        if unstarted:
            jobs.put_back(connection, unstarted)
        jobs.fail(connection, failed)

    def _close_lease(self) -> None:
        if self._lease.is_open and not self._held:
            self._lease.delete_empty()
            self._lease = Lease(self.repeat, self._lease.holder, self.config.lease)

    def delay(self, has_room: bool) -> float:
        now, waits = monotonic(), [self.renewal_interval if self._lease.is_open else math.inf]
        if self._held:
            waits.append(self._steered_at + self.renewal_interval - now)
        if has_room and not self.is_draining:
            waits.append(self._rate_delay)
            if self._listener is not None:
                by_poll = self._scanned_at + self._listener.longest_wait()
                waits.append(max(self._scan_after, 0 if self._has_news else by_poll) - now)
        return min(*waits, 1.0)

    def descriptors(self) -> list[int]:
        if self.is_draining or self._listener is None or self._has_news:
            return []
        return self._parent + self._listener.descriptors()

    def is_over(self, is_idle: bool, has_room: bool) -> bool:
        if self._listener is None and self._rate_delay == math.inf and self._backlog.peek() is None:
            self.is_draining = True
        if self.is_draining and is_idle and self._ended:
            # Somebody has locked a job's row.
            self._give_up_at = min(self._give_up_at, monotonic() + self.config.lease)
            return self.is_cut_off or monotonic() > self._give_up_at
        return self.is_cut_off or (self.is_draining and is_idle)

    def _has_something_to_save(self) -> bool:
        return bool(self._held) or self._is_taking
