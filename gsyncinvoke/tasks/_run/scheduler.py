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
_GROUP = 0.1
# How often an idempotent item may kill its worker.
_MAX_RUNS = 3
_QUICK = 0.001


class ItemScheduler:
    def __init__(
        self,
        books: TaskProgress,
        label: str,
        idempotent: bool,
        lease: float,
        must_stop: Callable[[], bool],
    ) -> None:
        self._books = books
        self._label = label
        self._idempotent = idempotent
        self._longest_unsaved = _GROUP if idempotent else lease
        self._must_stop = must_stop
        self._runs: Counter[int] = Counter()
        self._calls = 0
        self._all_back = Event()
        self._last_took = 0.0
        self.are_running = False

    def settle(self) -> None:
        """Account for the items that were started and never heard of again."""
        for number in list(self._books.started):
            if self._idempotent:
                self._books.give_back(number)
            else:
                self._fail(number, "The task's process stopped while it ran.", in_doubt=True)
        self._books.save()

    def run(self, crew: TaskWorkers, options: Options) -> bool:
        """Returns whether every item has its outcome."""
        budget = check_timeout(options.item_timeout)
        lanes = [
            gevent.spawn(capture, self._lane, crew, budget) for _ in range(options.concurrency)
        ]
        self.are_running = True
        try:
            gevent.wait(lanes)
        finally:
            gevent.killall(lanes)
        try:
            for lane in lanes:
                unwrap(lane.get())
        except Exception:
            self.are_running = False
            raise
        if (left := self._books.take()) is not None:
            self._books.give_back(left[0])
        return left is None

    def _lane(self, crew: TaskWorkers, budget: float) -> None:
        books = self._books
        while not self._must_stop() and (taken := books.take()) is not None:
            number, item = taken
            may_run = False
            try:
                self._save_mark()
                may_run = not self._must_stop()
            finally:
                if not may_run:
                    books.give_back(number)
            if may_run:
                self._do(crew, number, item, budget)

    def _save_mark(self) -> None:
        books = self._books
        if not self._idempotent:
            # Items that finish together share one commit, which takes longer than a quick item.
            if self._calls and self._last_took < _QUICK:
                self._all_back.wait(_QUICK)
            else:
                gevent.sleep(0)
            books.save()
        # This is also where a process that was frozen finds that it has lost the task.
        if monotonic() - books.saved_at > self._longest_unsaved:
            books.save(always=True)

    def _do(self, crew: TaskWorkers, number: int, item: str, budget: float) -> None:
        books, in_doubt = self._books, not self._idempotent
        try:
            complaint = self._call(crew, item, budget)
        except (PoolBusy, PoolUnavailable):
            books.give_back(number)
            raise WorkersFailed("No worker took an item in time. The log says why.") from None
        except WorkerLost as lost:
            self._runs[number] += 1
            if self._idempotent and self._runs[number] < _MAX_RUNS:
                books.give_back(number)
                return
            del self._runs[number]
            self._fail(number, f"WorkerLost: its worker {describe_exit(lost.exit_code)}", in_doubt)
        except InvokeTimeout:
            self._fail(number, f"InvokeTimeout: it ran past item_timeout ({budget:g} s)", in_doubt)
        except InvokeError as error:
            self._fail(number, str(error))
        else:
            if complaint is None:
                books.record(number, None)
            else:
                self._fail(
                    number, complaint.error, in_doubt and complaint.in_doubt, complaint.where
                )
        books.crashes = 0

    def _call(self, crew: TaskWorkers, item: str, budget: float) -> ItemError | None:
        began = monotonic()
        self._calls += 1
        self._all_back.clear()
        try:
            return crew.call("do", (item,), budget)  # type: ignore[no-any-return]
        finally:
            self._last_took = monotonic() - began
            self._calls -= 1
            if not (self._calls or self._idempotent):
                self._all_back.set()

    def _fail(self, number: int, error: str, in_doubt: bool = False, where: str = "") -> None:
        self._books.record(number, error, in_doubt=in_doubt)
        how = "is in doubt" if in_doubt else "failed"
        # Its place and not its value, which may be personal. `tasks show` has that.
        place = f"item number {number + 1} of {self._books.total}"
        log.warning("%s: %s %s: %s", self._label, place, how, printable(error[:500] + where))
