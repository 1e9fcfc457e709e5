"""A task's items under one lease: which starts next, what follows from each, and saving that."""

import heapq
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

import sqlalchemy as sa

from ..._os.log import log
from .._config import Options
from .._db import items, rows, states
from .._db.items import Outcomes, Stored
from .._db.leases import Lease, Wait
from .._db.schema import write_numbers
from .._endings import Ending, TryError
from .feeder import MOST_BYTES, Item
from .rate import RateLimiter
from .runner import Runner
from .workers import TICK_INTERVAL

T = TypeVar("T")

# An idempotent task commits this often, and so repeats this much work after a crash.
_IDEMPOTENT_SAVE_INTERVAL = 0.1
# A lease takes a range of items that should take this long to run.
_RANGE_TIME = 0.5
_LONGEST_RANGE = 2000
_RETRIES_AT_ONCE = 32
# A task that must wait longer gives up its process. Restarting its workers has a price, so a task
# that has items to go on with waits longer than one that has only retries left.
_LONGEST_WAIT_FOR_RETRY = 5.0
_LONGEST_SLOWDOWN = 30.0


class TaskItems:
    """The feeder's source for a task. It also keeps the lease while no feeder runs."""

    def __init__(
        self,
        runner: Runner,
        lease: Lease,
        task: Any,
        options: Options,
        should_give_way: Callable[[float], bool],
    ) -> None:
        """`should_give_way` gets the seconds for which the task has nothing to do."""
        self._runner = runner
        self._lease = lease
        self._options = options
        self._should_give_way = should_give_way
        self._limiter = (
            RateLimiter(runner.repeat, task.name, options.rate) if options.rate else None
        )
        #: The task's row, as it was when this lease last added its counters to it.
        self.task = task
        self.crashes: int = task.crashes
        self.failed_tries: int = task.failed_tries
        #: Why the task is to pause itself, if it is.
        self.pause_memo: str | None = None
        #: Why this process leaves the task, if it must wait.
        self.wait: Wait | None = None
        self._success = self._fail = self._next = self._end = 0
        self._range: deque[Item] = deque()
        self._range_length = options.concurrency * options.threads
        self._range_taken_at = self._retry_at = self._held_until = 0.0
        self._has_more = True
        # A heap of the items that start before the rest of the range: those given back, and
        # retries that are due.
        self._first: list[tuple[int, Item]] = []
        self._started: dict[int, Item] = {}
        self._bytes_taken = 0
        self._outcomes = Outcomes()
        self._is_unsaved = False
        self._saved_at = self._looked_up_at = monotonic()
        self._note(task)

    @property
    def total(self) -> int:
        return int(self.task.total)

    @property
    def success(self) -> int:
        return int(self.task.success + self._success)

    @property
    def fail(self) -> int:
        return int(self.task.fail + self._fail)

    @property
    def must_stop(self) -> bool:
        is_unwanted = self.task.status != "running" or self.pause_memo is not None
        return is_unwanted or self._runner.is_draining or self.wait is not None

    def take(self, beside: Item | None) -> Item | None:
        if not self._may_start() or (item := self._peek()) is None:
            return None
        # An item that may be what killed a worker runs alone, or others would be blamed again.
        if beside is not None and (item.crashes or beside.crashes):
            return None
        if beside is not None and self._bytes_taken > MOST_BYTES:
            return None
        if self._limiter is not None:
            if self._limiter.delay():
                return None
            self._limiter.use()
        if self._first:
            heapq.heappop(self._first)
        else:
            self._next = self._range.popleft().number + 1
        self._started[item.number] = item
        self._bytes_taken += len(item.message)
        self._is_unsaved = True
        return item

    def commit(self, taken: list[Item]) -> list[Item]:
        runner, age, self._bytes_taken = self._runner, monotonic() - self._saved_at, 0
        may_wait = self._options.idempotent and age < _IDEMPOTENT_SAVE_INTERVAL
        # This is also where a process that was frozen finds that it has lost its lease.
        if (self._is_unsaved and not may_wait) or age >= runner.renewal_interval:
            self._save()
        runner.tick()
        if self._may_start():
            return taken
        for item in taken:
            self.record(item, None)
        return []

    def mark(self, items: list[Item]) -> bool:
        if self._may_start():
            self._save()
        return self._may_start()

    def _save(self) -> None:
        began = monotonic()
        if not self._outcomes and self._lease.renew_alone(self._columns()):
            self._is_unsaved, self._saved_at = False, began
        else:
            self.report(lambda *_: None)

    def record(self, item: Item, ending: Ending | None) -> None:
        del self._started[item.number]
        self._is_unsaved = True
        if isinstance(ending, TryError):
            error, verdict = ending.judge(self._options, item.tries or 0, item.crashes)
            if not verdict.is_failure:
                item.crashes += error.crashed
                heapq.heappush(self._first, (item.number, item))
                return self.slow_down(error)
            self._record_failure(item, error, verdict.delay)
            # Its place and not its value, which may be personal. `tasks show` has that.
            subject = f"{self._runner.label}: item number {item.number + 1} of {self.total}"
            self._runner.log_failure(self.task.name, subject, error, verdict)
        elif ending is None:
            heapq.heappush(self._first, (item.number, item))
            return None
        else:
            self._success, self.failed_tries = self._success + 1, 0
        if item.tries is not None:
            self._outcomes.retried.append(item.number)
        self.crashes = 0
        return None

    def slow_down(self, error: TryError) -> None:
        """If the error is a SlowDown, let no item start meanwhile, here or in any other process."""
        if error.slow_down is None:
            return
        wait = Wait(error.slow_down, "it raised SlowDown")
        if self._held_until <= monotonic():
            log.warning("%s waits for %g s, because %s", self._runner.label, *wait)

        def hold_back(connection: sa.Connection, task: Any) -> None:
            if values := wait.values(task):
                rows.update(connection, task.id, **values)
                states.mark_leases_stale(connection, [task])

        self.report(hold_back)
        if error.is_from_start:
            self.wait = wait

    def delay(self, has_room: bool) -> float:
        longest = min(TICK_INTERVAL, self._runner.renewal_interval)
        return (
            min(self._next_start().seconds, longest) if has_room and not self.must_stop else longest
        )

    def descriptors(self) -> list[int]:
        return []

    def is_over(self, is_idle: bool, has_room: bool) -> bool:
        if is_idle and not self.must_stop and (has_room or self._peek() is None):
            self._leave_if_long(self._next_start())
        return (is_idle and self.must_stop) or self._runner.is_cut_off

    def needs_workers(self) -> bool:
        """It asks nothing of the rate, because a start that is reserved now would be missed."""
        if not self.must_stop and self.task.listed and self._peek() is None:
            self._leave_if_long(self._next_start())
        return not self.must_stop

    def report(self, work: Callable[[sa.Connection, Any], T]) -> T:
        """Save everything, add the counters to the task's, and run `work` with the task's row."""
        began, columns = monotonic(), {**self._columns(), "success": 0, "fail": 0, "is_stale": 0}

        def write(connection: sa.Connection) -> tuple[T, Any]:
            task = rows.fetch(connection, self.task.id, lock=True)
            self._lease.renew(connection, columns)
            if self._success or self._fail:
                counts = {"success": task.success + self._success, "fail": task.fail + self._fail}
                rows.update(connection, task.id, **counts, crashes=0)
            self._outcomes.save(connection, task)
            return work(connection, task), rows.fetch(connection, task.id)

        result, task = self._lease.write(write)
        self._success, self._fail, self._outcomes = 0, 0, Outcomes()
        self._is_unsaved, self._saved_at = False, began
        self._note(task)
        return result

    def forget_unsaved(self) -> None:
        """The database has refused these outcomes, so their items count as cut off."""
        outcomes = self._outcomes
        for number in [each[0] for each in outcomes.failed] + [
            each[0] for each in outcomes.to_retry
        ]:
            self._started[number] = Item(number, self._options)
        retried = [number for number in self._outcomes.retried if number not in self._started]
        self._fail, self._outcomes = 0, Outcomes(retried=retried)

    def _note(self, task: Any) -> None:
        self.task = task
        if task.wait_reason is not None:
            self._held_until = monotonic() + (task.wake_at - task.now) / 1000

    def _columns(self) -> dict[str, Any]:
        started, is_safe = list[int](), self._options.idempotent
        returned = [number for number, item in self._first if item.tries is None]
        for number, item in self._started.items():
            (returned if is_safe or item.is_reserved else started).append(number)
        return {
            "success": self._success,
            "fail": self._fail,
            "crashes": self.crashes,
            "failed_tries": self.failed_tries,
            "next_item": self._next,
            "end_item": self._end,
            "started_items": write_numbers(started),
            "returned_items": write_numbers(returned),
        }

    def _record_failure(self, item: Item, error: TryError, delay: float | None) -> None:
        if delay is None:
            self._fail += 1
            self._outcomes.failed.append((item.number, error))
        else:
            self._outcomes.to_retry.append((item.number, error, (item.tries or 0) + 1, delay))
            self._retry_at = min(self._retry_at, monotonic() + delay)
        self.failed_tries, limit = self.failed_tries + 1, self._options.pause_after
        if limit and self.failed_tries >= limit and self.pause_memo is None:
            self.pause_memo = (
                f"It paused itself after {limit} failed tries in a row. Resume it when the cause "
                f"is fixed. The last error: {error.text}"
            )

    def _may_start(self) -> bool:
        return not self.must_stop and self._held_until <= monotonic()

    def _peek(self) -> Item | None:
        if not self._first:
            if not self._range and self._has_more:
                self._take_range()
            if monotonic() >= self._retry_at:
                self._take_retries()
        if self._first:
            return self._first[0][1]
        return self._range[0] if self._range else None

    def _next_start(self) -> Wait:
        """It is infinite if no item is left."""
        held = Wait(self._held_until - monotonic(), self.task.wait_reason)
        if self._peek() is None:
            retry = Wait(self._retry_at - monotonic(), "its failed items wait for their next try")
            return retry if retry.seconds >= held.seconds else held
        if self._limiter is None or held.seconds > 0:
            return held
        return Wait(self._limiter.delay(), "it keeps to its rate")

    def _leave_if_long(self, wait: Wait) -> None:
        if self._peek() is None:
            # The end of the last lease works out when the task is due.
            longest, reason = _LONGEST_WAIT_FOR_RETRY, Wait(0, wait.reason)
        else:
            longest, reason = _LONGEST_SLOWDOWN, wait
        if wait.seconds > longest:
            self.wait = reason
        elif wait.seconds > 0 and monotonic() - self._looked_up_at > self._runner.renewal_interval:
            self._looked_up_at = monotonic()
            self.wait = reason if self._should_give_way(wait.seconds) else None

    def _take_range(self) -> None:
        options = self._options
        at_once = options.concurrency * options.threads
        took = max(monotonic() - self._range_taken_at, _RANGE_TIME / 8)
        fits = int(self._range_length * _RANGE_TIME / took)
        self._range_length = length = min(max(fits, at_once), _LONGEST_RANGE)

        def take(connection: sa.Connection, task: Any) -> list[Stored]:
            # Towards the end the ranges get shorter, so that the holders finish together.
            share = max(at_once, (task.total - task.next_item) // 8) if options.spread else length
            page = items.read_page(connection, task.id, task.next_item, min(length, share))
            if page:
                rows.update(connection, task.id, next_item=(end := page[-1][0] + 1))
                self._lease.update(connection, next_item=page[0][0], end_item=end)
            return page

        if page := self.report(take):
            self._range.extend(Item(number, options, text) for number, text, _ in page)
            self._next, self._end = page[0][0], page[-1][0] + 1
            self._range_length, self._range_taken_at = len(page), monotonic()
        else:
            # Another lease may have left items behind.
            self._has_more, self._retry_at = False, 0.0

    def _take_retries(self) -> None:
        due, wait = self.report(
            lambda c, task: items.take_retries(c, task.id, self._lease.id, _RETRIES_AT_ONCE)
        )
        for number, text, tries in due:
            heapq.heappush(self._first, (number, Item(number, self._options, text, tries)))
        self._retry_at = monotonic() + wait
