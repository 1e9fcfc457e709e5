"""Running a task's items, `concurrency` at a time."""

from collections import Counter
from collections.abc import Callable
from time import monotonic

import gevent
from gevent.event import Event

from ..._core.errors import InvokeError, InvokeTimeout, PoolBusy, PoolUnavailable, WorkerLost
from ..._core.settings import check_timeout
from ..._core.text import describe_exit, printable
from ..._os.log import log
from .._model import Options
from .._outcome import capture, unwrap
from .driver import ItemError
from .progress import TaskProgress
from .workers import TaskWorkers, WorkersFailed

# An idempotent task commits this often, and so repeats this much after a crash.
_IDEMPOTENT_SAVE_INTERVAL = 0.1
# How often an idempotent item may kill its worker.
_MAX_RUNS = 3
_QUICK_ITEM = 0.001


class ItemScheduler:
    def __init__(
        self,
        progress: TaskProgress,
        label: str,
        idempotent: bool,
        lease: float,
        must_stop: Callable[[], bool],
    ) -> None:
        self._progress = progress
        self._label = label
        self._idempotent = idempotent
        self._longest_unsaved = _IDEMPOTENT_SAVE_INTERVAL if idempotent else lease
        self._must_stop = must_stop
        self._runs: Counter[int] = Counter()
        self._calls = 0
        self._all_back = Event()
        self._last_took = 0.0
        self.are_running = False

    def settle(self) -> None:
        """Account for the items that were started and never heard of again."""
        for number in list(self._progress.started):
            if self._idempotent:
                self._progress.give_back(number)
            else:
                self._fail(number, "The task's process stopped while it ran.", in_doubt=True)
        self._progress.save()

    def run(self, workers: TaskWorkers, options: Options) -> bool:
        """Returns whether every item has its outcome."""
        budget = check_timeout(options.item_timeout)
        feeders = [
            gevent.spawn(capture, self._feed, workers, budget) for _ in range(options.concurrency)
        ]
        self.are_running = True
        try:
            gevent.wait(feeders)
        finally:
            gevent.killall(feeders)
        try:
            for feeder in feeders:
                unwrap(feeder.get())
        except Exception:
            self.are_running = False
            raise
        if (left := self._progress.take()) is not None:
            self._progress.give_back(left[0])
        return left is None

    def _feed(self, workers: TaskWorkers, budget: float) -> None:
        progress = self._progress
        while not self._must_stop() and (taken := progress.take()) is not None:
            number, item = taken
            may_run = False
            try:
                self._save_mark()
                may_run = not self._must_stop()
            finally:
                if not may_run:
                    progress.give_back(number)
            if may_run:
                self._do(workers, number, item, budget)

    def _save_mark(self) -> None:
        progress = self._progress
        if not self._idempotent:
            # Items that finish together share one commit, which takes longer than a quick item.
            if self._calls and self._last_took < _QUICK_ITEM:
                self._all_back.wait(_QUICK_ITEM)
            else:
                gevent.sleep(0)
            progress.save()
        # This is also where a process that was frozen finds that it has lost the task.
        if monotonic() - progress.saved_at > self._longest_unsaved:
            progress.save(always=True)

    def _do(self, workers: TaskWorkers, number: int, item: str, budget: float) -> None:
        progress, in_doubt = self._progress, not self._idempotent
        try:
            item_error = self._call(workers, item, budget)
        except (PoolBusy, PoolUnavailable):
            progress.give_back(number)
            raise WorkersFailed("No worker took an item in time. The log says why.") from None
        except WorkerLost as lost:
            self._runs[number] += 1
            if self._idempotent and self._runs[number] < _MAX_RUNS:
                progress.give_back(number)
                return
            del self._runs[number]
            self._fail(number, f"WorkerLost: its worker {describe_exit(lost.exit_code)}", in_doubt)
        except InvokeTimeout:
            self._fail(number, f"InvokeTimeout: it ran past item_timeout ({budget:g} s)", in_doubt)
        except InvokeError as error:
            self._fail(number, str(error))
        else:
            if item_error is None:
                progress.record(number, None)
            else:
                self._fail(
                    number, item_error.error, in_doubt and item_error.in_doubt, item_error.where
                )
        progress.crashes = 0

    def _call(self, workers: TaskWorkers, item: str, budget: float) -> ItemError | None:
        began = monotonic()
        self._calls += 1
        self._all_back.clear()
        try:
            return workers.call("do", (item,), budget)  # type: ignore[no-any-return]
        finally:
            self._last_took = monotonic() - began
            self._calls -= 1
            if not (self._calls or self._idempotent):
                self._all_back.set()

    def _fail(self, number: int, error: str, in_doubt: bool = False, where: str = "") -> None:
        self._progress.record(number, error, in_doubt=in_doubt)
        how = "is in doubt" if in_doubt else "failed"
        # Its place and not its value, which may be personal. `tasks show` has that.
        place = f"item number {number + 1} of {self._progress.total}"
        log.warning("%s: %s %s: %s", self._label, place, how, printable(error[:500] + where))
