"""The greenlets that carry items to a task's workers, one for each worker."""

import contextlib
from collections.abc import Callable
from time import monotonic
from typing import Any

import gevent

from ..._core.errors import InvokeError
from ..._core.settings import check_timeout
from .._config import Options
from .._db.items import Item
from .._outcome import capture
from .driver import map_positions
from .item_error import ItemError
from .scheduler import ItemScheduler
from .threads import Report
from .workers import Workers, WorkersFailed

# Quick idempotent items travel in groups. A worker starts none of a group's after this time.
_GROUP_TIME = 0.02
_LARGEST_GROUP = 512
# An item may hold the GIL for all of its time, and the exchange then needs a moment more.
_EXCHANGE_TIME = 2.0
_LONGEST_EXCHANGE_WAIT = 0.1
_LOST = ItemError("WorkerLost: its worker died or was replaced", in_doubt=True, crashed=True)


class Feeders:
    """Runs a task's items on its workers."""

    def __init__(self, scheduler: ItemScheduler, workers: Workers, options: Options) -> None:
        self._scheduler = scheduler
        self._workers = workers
        self._options = options
        self._timeout = check_timeout(options.item_timeout)
        self._positions_path = f"{workers.pool.directory}/positions"

    def run(self) -> None:
        """Returns when no item is running, and none will start soon on these workers."""
        options = self._options
        feed: Callable[[int], None] = self._feed_singly
        if options.threads > 1:
            feed = self._feed_threads
        elif options.idempotent and options.rate is None:
            feed = self._feed_groups
            with open(self._positions_path, "wb") as file:
                file.write(bytes(4 * options.concurrency))

        def feed_or_stop_all(index: int) -> None:
            try:
                feed(index)
            except Exception:
                self._scheduler.needs_new_workers = True
                raise

        feeders = [gevent.spawn(capture, feed_or_stop_all, n) for n in range(options.concurrency)]
        try:
            gevent.wait(feeders)
        finally:
            gevent.killall(feeders)
        errors = [error for each in feeders if isinstance(error := each.get(), Exception)]
        # The runner answers WorkersFailed with another try, so any other error comes first.
        for error in sorted(errors, key=lambda error: isinstance(error, WorkersFailed)):
            raise error

    def _feed_singly(self, _: int) -> None:
        scheduler = self._scheduler
        while (taken := scheduler.take(1)) or scheduler.sleep():
            for item in taken:
                scheduler.record(item, self._run_one(item))

    def _run_one(self, item: Item) -> Any:
        began = self._scheduler.begin_call()
        try:
            return self._workers.call("do", (item.text,), self._timeout)
        except WorkersFailed:
            self._scheduler.give_back([item])
            raise
        except InvokeError as error:
            return ItemError.of_call(error, self._timeout)
        finally:
            self._scheduler.end_call(began)

    def _feed_groups(self, cell: int) -> None:
        scheduler, length = self._scheduler, 1
        while (taken := scheduler.take(length)) or scheduler.sleep():
            if taken:
                began = monotonic()
                succeeded = self._run_group(taken, cell)
                fits = int(succeeded * _GROUP_TIME / 4 / (monotonic() - began))
                length = max(1, min(fits, 2 * length, _LARGEST_GROUP))

    def _run_group(self, group: list[Item], cell: int) -> int:
        """Returns how many succeeded."""
        scheduler, positions = self._scheduler, map_positions(self._positions_path)
        positions[cell], until = 0, monotonic() + _GROUP_TIME
        # The items of the group that are still unaccounted for are those from `low` to `high`.
        low, high = 0, len(group)

        def narrow(position: int, end: int) -> None:
            nonlocal low, high
            for item in group[low:position]:
                scheduler.record(item, None)
            scheduler.give_back(group[end:high])
            low, high = position, min(end, high)

        def free_the_rest() -> None:
            """So that one slow item holds up no other."""
            if monotonic() <= until:
                timer.start(free_the_rest, update=True)
            else:
                position = positions[cell]
                narrow(position, position + 1)

        arguments = [item.text for item in group], until, self._positions_path, cell
        with contextlib.closing(gevent.get_hub().loop.timer(_GROUP_TIME)) as timer:
            timer.start(free_the_rest, update=True)
            try:
                position, error = self._workers.call(
                    "do_several", arguments, self._timeout + _GROUP_TIME
                )
            except WorkersFailed:
                narrow(low, low)
                raise
            except InvokeError as failure:
                position, error = positions[cell], ItemError.of_call(failure, self._timeout)
        # A worker that died after its last item may show one that has been given back.
        is_blamed = error is not None and position < high
        narrow(position, position + is_blamed)
        if is_blamed:
            scheduler.record(group[position], error)
        return int(position)

    def _feed_threads(self, slot: int) -> None:
        scheduler, threads = self._scheduler, self._options.threads
        running: dict[int, Item] = {}
        is_stuck = False
        while True:
            is_closed = is_stuck or any(map(scheduler.must_run_alone, running.values()))
            new = [] if is_closed else scheduler.take(threads - len(running), is_idle=not running)
            if running or new:
                has_room = not is_closed and len(running) + len(new) < threads
                running.update((item.number, item) for item in new)
                wait = max(scheduler.delay(), 0.002) if has_room else _LONGEST_EXCHANGE_WAIT
                is_stuck = self._exchange(slot, running, new, wait)
            elif not scheduler.sleep():
                return
            if is_stuck and not running:
                self._workers.pool.retire(slot)
                is_stuck = False

    def _exchange(self, slot: int, running: dict[int, Item], new: list[Item], wait: float) -> bool:
        """Returns whether the worker must be replaced."""
        scheduler, lost = self._scheduler, _LOST
        arguments = [(item.number, item.text) for item in new], self._timeout, wait
        try:
            report = self._workers.call("exchange", arguments, self._timeout + _EXCHANGE_TIME, slot)
        except WorkersFailed:
            scheduler.give_back([running.pop(item.number) for item in new])
            for item in running.values():
                scheduler.record(item, lost)
            raise
        except InvokeError as error:
            report, lost = Report([], [], False), ItemError.of_call(error, self._timeout)
        for number, outcome in report.ended:
            scheduler.record(running.pop(number), outcome)
        # A worker that does not know an item has replaced the one that had it.
        for number in sorted(running.keys() - report.running):
            scheduler.record(running.pop(number), lost)
        return bool(report.is_stuck)
