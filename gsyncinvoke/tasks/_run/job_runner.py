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
from .._config import DEFAULT_QUEUE, Options
from .._db import jobs, statements, sweep
from .._db.backlog import Backlog
from .._db.channels import WakeupChannel
from .._db.leases import Lease, LeaseLost
from .._endings import CUT_OFF, NULL, Ending, TryError, Verdict
from .._store.database import Database
from .._store.wakeup import Listener
from .feeder import MOST_BYTES, Item
from .rate import RateLimiter
from .runner import Runner, Stopped
from .workers import Starter

# While jobs keep coming, each query of a scan buys this much time until the next scan.
_TIME_FOR_A_QUERY = 0.002
# So does each job that was taken, if none is known to wait. Then a flood shares its commits.
_TIME_FOR_A_JOB, _LONGEST_GATHERING = 0.002, 0.02
# A job that was submitted on another host may come with no message.
_OLDEST_SCAN = 0.1
# A ready job whose row was locked is left alone for this long.
_SKIPPED_FOR = 1.0
# The sweep locks rows only for a moment, so jobs keep their order and wait for it, within a limit.
_AFTER_THE_SWEEP, _LONGEST_WAIT_FOR_SWEEP = 0.005, 0.5
# A result of up to this length is saved in the lease with the next mark, and in its row later.
_LONGEST_RESULT_IN_LEASE = 200
# Reserve little of a rate ahead: another job may take the free worker first.
_RESERVED_AHEAD = 0.02


def label_of(queue: str) -> str:
    return "The job runner" if queue == DEFAULT_QUEUE else f"The job runner of {queue!r}"


def _travel_together(one: Options, other: Options) -> bool:
    alike = one.idempotent == other.idempotent and one.item_timeout == other.item_timeout
    return alike and one.rate is None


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
        # The held jobs as the lease is to show them, and whether that leaves out an ending.
        self._record, self._needs_exchange = jobs.Record({}, {}, set()), False
        # The names whose last result was too long for the lease. They gain nothing in a group.
        self._with_long_results: set[str] = set()
        self._skipped: dict[int, float] = {}
        self._has_news, self._has_looked, self._is_taking = True, False, False
        self._scanned_at = self._scan_after = self._renewed_at = self._steered_at = 0.0
        # How many jobs it has taken since the last scan.
        self._taken, self._gather_until = 0, 0.0
        self._rate_delay = self._give_up_at = self._met_sweep_at = math.inf

    def serve(self, holder: str, on_ready: Callable[[], None], parent: int) -> None:
        """Run jobs until told to stop. `on_tick` is called soon if `parent` is readable."""

        def on_session(connection: sa.Connection) -> None:
            statements.allow_preparing(connection)
            listener.listen(connection)

        listener = self._listener = Listener(self.database, WakeupChannel.of_queue(self._queue))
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
                self.record(job, None if job.options.idempotent or job.is_reserved else CUT_OFF)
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
            _travel_together(options, beside.options) and row.name not in self._with_long_results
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
        if self._has_news and now >= self._next_scan():
            self._skipped = {job: at for job, at in self._skipped.items() if at > now}
            queries = self._backlog.scan({*self._skipped})
            self._has_news, self._scanned_at = False, now
            self._scan_after = now + queries * _TIME_FOR_A_QUERY
            self._gather_until = now + min(self._taken * _TIME_FOR_A_JOB, _LONGEST_GATHERING)
            self._taken = 0

    def _next_scan(self) -> float:
        return max(self._scan_after, 0.0 if self._backlog.peek() else self._gather_until)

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
        if ending is None:
            # It keeps its place, so no other is taken until it is back in the backlog.
            self._scan_next_turn()
            self._has_looked = True
        if not item.options.idempotent:
            self._note_in_record(item, ending)

    def _note_in_record(self, job: Item, ending: Ending | None) -> None:
        if ending is None:
            self._record.letters[job.number] = jobs.UNSTARTED
        elif not isinstance(ending, str):
            self._needs_exchange = True
        elif len(ending) > _LONGEST_RESULT_IN_LEASE:
            self._needs_exchange = True
            self._with_long_results.add(job.message[0])
        else:
            self._with_long_results.discard(job.message[0])
            self._record.letters[job.number] = jobs.SUCCEEDED
            if ending != NULL:
                self._record.results[job.number] = ending

    def commit(self, taken: list[Item]) -> list[Item]:
        self._has_looked, now = False, monotonic()
        self.tick()
        steers = bool(self._held) and now - self._steered_at >= self.renewal_interval
        if not (taken or self._ended or steers):
            if not self._held and now - self._renewed_at >= self.renewal_interval:
                self._close_lease()
            return []
        self._is_taking = True
        started, saved, self._record = self._lease.write(lambda c: self._exchange(c, taken, steers))
        self._is_taking = self._needs_exchange = False
        if steers or not self._held:
            self._steered_at = now
        if started or saved or steers:
            self._renewed_at = now
        for number in saved:
            del self._held[number], self._ended[number]
            self._verdicts.pop(number, None)
        self._held.update((job.number, job) for job in started)
        self._taken += len(started)
        if len(started) < len(taken):
            self._look_again([job.number for job in taken if job.number not in self._held])
        elif taken:
            self._met_sweep_at = math.inf
        return started

    def mark(self, items: list[Item]) -> bool:
        if self.is_draining or self._needs_exchange:
            return False
        for job in items:
            self._record.letters[job.number] = jobs.STARTED
        return self._lease.renew_alone(self._record.marks())

    def _scan_next_turn(self) -> None:
        self._backlog.forget()
        self._has_news, self._scan_after, self._gather_until = True, 0.0, 0.0

    def _look_again(self, missed: list[int]) -> None:
        """These are locked, or another host has taken them, and probably more of the last scan."""
        self._scan_next_turn()
        now = monotonic()
        if not self.repeat(sweep.is_under_way):
            self._met_sweep_at = math.inf
        elif now - (met_at := min(self._met_sweep_at, now)) < _LONGEST_WAIT_FOR_SWEEP:
            self._met_sweep_at, self._scan_after = met_at, now + _AFTER_THE_SWEEP
            return
        found = self.repeat(lambda connection: jobs.lock(connection, missed))
        # No scan finds one that is held, and its holder may soon give it back.
        fine = {row.id for row in found.values() if row.held or jobs.is_ready(row)}
        self._skipped.update(dict.fromkeys(set(missed) - fine, now + _SKIPPED_FOR))

    def _exchange(
        self, connection: sa.Connection, taken: list[Item], steers: bool
    ) -> tuple[list[Item], list[int], jobs.Record]:
        """Returns the jobs that it has taken, those whose endings it has saved, and the new record.

        A row that somebody has locked is left for a later turn, and holds up no other.
        """
        mine = list(self._held if steers else self._ended)
        found = jobs.lock(connection, [*mine, *(job.number for job in taken)])
        started, room = [], MOST_BYTES
        # No job is reserved past a locked row, whose turn may come first.
        has_gap = any(job.number not in found for job in taken)
        for job in taken:
            row = found.get(job.number)
            if row and jobs.is_ready(row) and not (has_gap and job.is_reserved):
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
            return [], [], self._record
        old, gone = self._record, set(saved)
        letters = {job: letter for job, letter in old.letters.items() if job not in gone}
        results = {job: result for job, result in old.results.items() if job not in gone}
        idempotent = old.idempotent - gone
        for job in started:
            if job.options.idempotent:
                idempotent.add(job.number)
            else:
                letters[job.number] = jobs.UNSTARTED if job.is_reserved else jobs.STARTED
        record = jobs.Record(letters, results, idempotent)
        self._lease.renew(connection, {**record.columns(), "is_stale": 0})
        self._save(connection, [found[each] for each in mine if each in found])
        jobs.take(connection, [job.number for job in started], self._lease.holder)
        return started, saved, record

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
                waits.append(max(self._next_scan(), 0 if self._has_news else by_poll) - now)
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
