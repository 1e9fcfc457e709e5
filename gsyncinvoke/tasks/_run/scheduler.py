"""Deciding when each of a task's items starts, and what follows from its outcome."""

import math
from collections import Counter
from collections.abc import Callable
from time import monotonic

import gevent
from gevent.event import Event
from gevent.lock import RLock

from ..._os.log import log
from .._config import Options
from .._db.items import Item
from .._db.lease import Wait
from .._db.rows import CUT_OFF
from .item_error import ItemError
from .progress import TaskProgress
from .rate import RateLimiter

# An idempotent task commits this often, and so repeats this much work after a crash.
_IDEMPOTENT_SAVE_INTERVAL = 0.1
_QUICK_ITEM = 0.001
_LONGEST_SLEEP = 0.1
# A task that must wait longer gives up its process. Restarting its workers has a price, so a task
# that has items to go on with waits longer than one that has only retries left.
LONGEST_IDLE = 5.0
_LONGEST_SLOWDOWN = 30.0


class ItemScheduler:
    """Hands marked items to the greenlets that feed the workers, and takes their outcomes."""

    def __init__(
        self,
        progress: TaskProgress,
        options: Options,
        label: str,
        lease: float,
        lock: RLock,
        must_stop: Callable[[], bool],
    ) -> None:
        self._progress = progress
        self._options = options
        self._label = label
        self._lock = lock
        self._must_stop = must_stop
        self._longest_unsaved = _IDEMPOTENT_SAVE_INTERVAL if options.idempotent else lease
        name, database = progress.lease.row.name, progress.lease.database
        self._limiter = RateLimiter(database, name, options.rate) if options.rate else None
        # How often each idempotent item has been in a worker that died.
        self._crashes: Counter[int] = Counter()
        self._calls = 0
        self._last_took = 0.0
        self._all_back = Event()
        self._changed = Event()
        #: Set when the present workers must be given no more items.
        self.needs_new_workers = False
        #: Why the task has paused itself, if it has.
        self.pause_memo: str | None = None

    def settle(self) -> None:
        """Account for the items that were started and never heard of again."""
        progress = self._progress
        for item in list(progress.started.values()):
            if self._options.idempotent:
                progress.give_back(item)
            else:
                self._fail(item, ItemError(CUT_OFF, in_doubt=True))
        progress.save()

    def take(self, count: int, *, is_idle: bool = True) -> list[Item]:
        """Up to `count` items that may start now, on a worker that `is_idle` or has others."""
        progress = self._progress
        taken: list[Item] = []
        may_run = False
        try:
            while len(taken) < count and (taken or self._may_start()) and (item := progress.peek()):
                if (is_suspect := item.number in self._crashes) and (taken or not is_idle):
                    break
                if self._limiter is not None:
                    if self._rate_delay() or progress.peek() is not item:
                        break
                    self._limiter.use()
                progress.start(item)
                taken.append(item)
                if is_suspect:
                    break
            if taken:
                self._save_marks()
                may_run = self._may_start()
        finally:
            if not may_run:
                self.give_back(taken)
        return taken if may_run else []

    def must_run_alone(self, item: Item) -> bool:
        """Whether it may be what killed a worker. The items beside it would be blamed again."""
        return item.number in self._crashes

    def delay(self) -> float:
        """Seconds until `take` may have an item, but no more than a moment."""
        if self._is_stopping():
            return _LONGEST_SLEEP
        return min(max(0.0, self.next_start().until - monotonic()), _LONGEST_SLEEP)

    def sleep(self) -> bool:
        """For a feeder with nothing to do. Returns False if it should end instead."""
        if self._is_stopping() or (not self._progress.started and self.has_nothing_soon()):
            self._wake_feeders()
            return False
        self._changed.wait(self.delay())
        return True

    def next_start(self) -> Wait:
        """When the next item may start, which is never if none is left."""
        progress = self._progress
        if progress.peek() is None:
            retries = Wait(progress.retry_at, "its failed items wait for their next try")
            return retries if retries.until >= progress.wait.until else progress.wait
        if self._limiter is None or progress.wait.until > monotonic():
            return progress.wait
        return Wait(self._rate_delay() + monotonic(), "it keeps to its rate")

    def needs_workers(self) -> bool:
        """It asks nothing of the rate, because a start that is reserved now would be missed."""
        return self._progress.peek() is not None or not self.has_nothing_soon()

    def has_nothing_soon(self) -> bool:
        longest = LONGEST_IDLE if self._progress.peek() is None else _LONGEST_SLOWDOWN
        return self.next_start().until - monotonic() > longest

    def is_finished(self) -> bool:
        progress = self._progress
        return not progress.started and progress.peek() is None and progress.retry_at == math.inf

    def begin_call(self) -> float:
        self._calls += 1
        self._all_back.clear()
        return monotonic()

    def end_call(self, began: float) -> None:
        self._last_took = monotonic() - began
        self._calls -= 1
        if not self._calls:
            self._all_back.set()

    def give_back(self, items: list[Item]) -> None:
        """For items that have certainly not run."""
        for item in items:
            self._progress.give_back(item)
        if items:
            self._wake_feeders()

    def record(self, item: Item, error: ItemError | None) -> None:
        progress, options = self._progress, self._options
        if error is None:
            progress.succeed(item)
        elif error.slow_down is not None:
            progress.give_back(item)
            self.needs_new_workers |= error.is_from_start
            self.slow_down(error.slow_down)
            return
        elif error.is_free_to_repeat(options, self._crashes[item.number] + 1):
            self._crashes[item.number] += 1
            self.give_back([item])
            return
        else:
            self._fail(item, error)
            self._count_failure(error)
        if self._crashes:
            self._crashes.pop(item.number, None)
        progress.crashes = 0

    def slow_down(self, seconds: float) -> None:
        if self._progress.wait.until <= monotonic():
            log.warning("%s waits for %g s, because it raised SlowDown", self._label, seconds)
        self._progress.hold_back(Wait(monotonic() + seconds, "it raised SlowDown"))

    def _is_stopping(self) -> bool:
        return self.needs_new_workers or self.pause_memo is not None or self._must_stop()

    def _may_start(self) -> bool:
        return not self._is_stopping() and self._progress.wait.until <= monotonic()

    def _rate_delay(self) -> float:
        assert self._limiter is not None
        with self._lock:
            return self._limiter.delay()

    def _wake_feeders(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _save_marks(self) -> None:
        progress = self._progress
        if not self._options.idempotent:
            # Items that finish together share one commit, which takes longer than a quick item.
            if self._calls and self._last_took < _QUICK_ITEM:
                self._all_back.wait(_QUICK_ITEM)
            else:
                gevent.sleep(0)
            progress.save()
        # This is also where a process that was frozen finds that it has lost the task.
        if monotonic() - progress.saved_at > self._longest_unsaved:
            progress.save(always=True)

    def _fail(self, item: Item, error: ItemError) -> None:
        progress, options, tries = self._progress, self._options, (item.tries or 0) + 1
        if (delay := error.retry_delay(options, tries)) is None:
            progress.give_up(item, error.error, error.is_in_doubt(options))
        else:
            progress.retry_later(item, tries, delay)
        # Its place and not its value, which may be personal. `tasks show` has that.
        place = f"item number {item.number + 1} of {progress.total}"
        log.warning("%s: %s %s", self._label, place, error.for_log(options, delay))

    def _count_failure(self, error: ItemError) -> None:
        progress, limit = self._progress, self._options.pause_after
        progress.failed_tries += 1
        if limit and progress.failed_tries >= limit and self.pause_memo is None:
            self.pause_memo = (
                f"It paused itself after {limit} failed tries in a row. Resume it when the cause "
                f"is fixed. The last error: {error.error}"
            )
