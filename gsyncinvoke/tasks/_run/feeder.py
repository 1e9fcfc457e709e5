"""The feeder: it carries a task's items, or a queue's jobs, to the workers that are free.

One loop does all the deciding and all the writing. In each turn it records what has ended, finds
the free workers, deals items out to them, has these marked as started, and only then sends them.
A greenlet for each worker makes the call and waits for the answer.

Quick items travel in groups. Idempotent ones are all marked, and each worker has its own. Any other
group is reserved, and every worker gets a copy. A worker that has finished an item waits until the
loop has marked the group's next one for it. So they are marked in order, one by one.
"""

import contextlib
import math
from collections import deque
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Protocol

import gevent
from gevent.event import Event
from gevent.queue import Queue

from ..._core.errors import InvokeError, InvokeTimeout, PoolBusy, PoolUnavailable
from ..._core.settings import check_timeout
from ..._launcher.private_pool import PrivatePool
from .._config import Options
from .._endings import Ending, TryError
from .._worker.board import Board, await_byte, create_boards
from .._worker.drivers import Report

# A worker starts no further item of a group after this time.
_GROUP_TIME = 0.04
_LARGEST_GROUP = 500
# Of the items or parameters of one turn. It keeps a group within the size of a call.
MOST_BYTES = 2**24
# Items are reserved only while quick ones keep coming: one for so many that have just run.
_RUN_FOR_EACH_RESERVED = 4
_MOST_RESERVED = 100
_LONGEST_GAP = 0.1
# Calls that end together share one commit, which takes longer than a quick item.
_QUICK_CALL = 0.002
# While it marks one quick item after another, the loop attends to nothing else for this long.
_LONGEST_MARKING = 0.005
# An item may hold the GIL for all of its time, and a threaded worker then needs a moment more.
_TIME_TO_ANSWER = 2.0
_LONGEST_THREADED_CALL = 0.1
# A worker that was free a moment ago may have died. Its items are not kept marked for the next.
_LONGEST_WAIT_TO_SEND = 0.1


class WorkersFailed(Exception):
    """The workers did not start, or took no item. New ones may do better."""


def _as_failure(error: Exception) -> Exception:
    if isinstance(error, PoolUnavailable):
        return WorkersFailed("The workers have ended, with their supervisor.")
    if isinstance(error, PoolBusy):
        return WorkersFailed("No worker took an item in time. The log says why.")
    return error


@dataclass(slots=True)
class Item:
    """One item of a task, or one job."""

    number: int
    options: Options
    # What the worker's driver gets.
    message: Any = None
    # Its failed tries. None for a task's item that has no row in `retries`.
    tries: int | None = None
    # How often it has been in a worker that died.
    crashes: int = 0
    progress: tuple[int, int] | None = None
    is_cancelled: bool = False
    # It has been taken, but is not marked as started, and cannot start until it is.
    is_reserved: bool = False


def _able_to_share(groups: "dict[_Slot, list[Item]]", item: Item) -> "list[_Slot]":
    """The slots whose calls could also carry that item, reserved."""

    def suits(options: Options) -> bool:
        is_plain = not (options.idempotent or options.rate or item.options.idempotent)
        return is_plain and options.item_timeout == item.options.item_timeout

    return [slot for slot, group in groups.items() if group and suits(group[0].options)]


class Source(Protocol):
    """Where the items come from, and where their endings go."""

    def record(self, item: Item, ending: Ending | None) -> None:
        """With no ending, the item has certainly not run."""

    def take(self, beside: Item | None) -> Item | None:
        """The next item, if it may start now, and in a worker that has that other one."""

    def commit(self, taken: list[Item]) -> list[Item]:
        """Save the endings, and mark what was taken. Returns the items that are now to start."""

    def mark(self, items: list[Item]) -> bool:
        """Save the endings, and mark these, which were reserved. False if they may not start."""

    def delay(self, has_room: bool) -> float:
        """Seconds until the next turn, if no call ends."""

    def descriptors(self) -> list[int]:
        """If one of these is readable while a worker has room, it is time for a turn."""

    def is_over(self, is_idle: bool, has_room: bool) -> bool: ...


@dataclass(eq=False)
class _Slot:
    """What the feeder knows of one worker."""

    index: int
    board: Board
    running: dict[int, Item] = field(default_factory=dict)
    # The items of the present call that are marked, in their order.
    group: list[Item] = field(default_factory=list)
    is_calling: bool = False
    # What its greenlet is to do next. A new greenlet for each call would cost two system calls.
    inbox: Any = field(default_factory=Queue)
    # When it was last given an item or a mark.
    released_at: float = 0.0
    # When a group's other items are to be taken back from behind a slow one.
    split_at: float = math.inf
    is_stuck: bool = False

    def begin(self, *work: Any) -> None:
        self.is_calling = True
        self.inbox.put(work)


class Feeder:
    """Runs a source's items on a pool's workers."""

    def __init__(self, pool: PrivatePool, size: int, threads: int, start_timeout: float) -> None:
        self._pool = pool
        self._threads = threads
        self._start_timeout = start_timeout
        self._path = f"{pool.directory}/boards"
        self._resources = contextlib.ExitStack()
        boards = self._resources.enter_context(create_boards(self._path, size))
        self._slots = [_Slot(*each) for each in enumerate(boards)]
        self._ended: list[tuple[Item, Ending | None]] = []
        self._failure: Exception | None = None
        self._woken = Event()
        # Whether it was woken for more than a mark.
        self._is_turn_due = False
        self._to_runner = self._slots[0].board.to_runner
        self._group_length = 1
        # The reserved items that are left, each with its place in the calls that carry it, and the
        # slots that have those calls. Nothing stays reserved from one turn to the next.
        self._reserved: deque[tuple[int, Item]] = deque()
        self._sharing: list[_Slot] = []
        # How many quick items have run in a row, and when the last of them ended.
        self._quick_in_a_row, self._quick_at = 0, 0.0

    def run(self, source: Source) -> None:
        """Raises WorkersFailed only when no item is running."""
        greenlets = [gevent.spawn(self._serve, slot) for slot in self._slots]
        watcher = gevent.get_hub().loop.io(self._to_runner, 1)
        try:
            watcher.start(self._on_request)
            while self._turn(source):
                pass
        finally:
            watcher.close()
            gevent.killall(greenlets, block=False)
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        self._resources.close()
        self._slots = []

    def wake(self) -> None:
        self._is_turn_due = True
        self._woken.set()

    def _on_request(self) -> None:
        """A worker waits for a mark."""
        await_byte(self._to_runner, 0)
        self._woken.set()

    def _turn(self, source: Source) -> bool:
        self._is_turn_due = False
        busy = [slot for slot in self._slots if slot.is_calling]
        free = [slot for slot in self._slots if not slot.is_calling and self._is_ready(slot)]
        for slot in busy:
            self._look_at(slot)
        ended, self._ended = self._ended, []
        for item, ending in ended:
            source.record(item, ending)
        groups = self._deal(source, free)
        reserved = self._reserve(source, groups)
        taken = [item for group in (*groups.values(), reserved) for item in group]
        began = monotonic()
        if len(marked := source.commit(taken)) < len(taken):
            numbers = {item.number for item in marked}
            groups = {s: [i for i in group if i.number in numbers] for s, group in groups.items()}
            reserved = [item for item in reserved if item.number in numbers]
        if monotonic() - began > _GROUP_TIME:
            self._quick_in_a_row = 0  # A mark would come too late.
        self._reserved.extend(enumerate(reserved, 1))
        self._sharing = _able_to_share(groups, reserved[0]) if reserved else []
        for slot, group in groups.items():
            if group or slot.running:
                self._send(slot, group, reserved if slot in self._sharing else [], source)
        for slot in busy:
            for item in slot.running.values():
                if item.is_cancelled:
                    slot.board.cancel(item.number)
        is_idle = not (self._ended or reserved or any(slot.running for slot in self._slots))
        has_room = self._failure is None and any(not slot.is_calling for slot in free)
        if source.is_over(is_idle, has_room) or (is_idle and self._failure):
            return False
        delay = _GROUP_TIME * bool(self._sharing) if reserved else source.delay(has_room)
        until = min(monotonic() + delay, *(slot.split_at for slot in self._slots))
        while self._wait(until, source.descriptors() if has_room else []):
            self._mark(source)
        self._close_group()
        return True

    def _is_ready(self, slot: _Slot) -> bool:
        """If its worker is dead or starting, a call that carries no item waits for it."""
        if slot.is_stuck and not slot.running:
            self._pool.retire(slot.index)
            slot.is_stuck = False
        if self._pool.is_free(slot.index):
            return True
        if self._failure is None or slot.running:
            slot.begin(self._await_worker)
        return False

    def _deal(self, source: Source, free: list[_Slot]) -> dict[_Slot, list[Item]]:
        """One item to each in turn, so that no worker idles while another has several."""

        def add_one(slot: _Slot) -> bool:
            group = groups[slot]
            first = group[0] if group else next(iter(slot.running.values()), None)
            room = self._threads - len(slot.running)
            if self._threads == 1 and first and first.options.idempotent and not first.options.rate:
                room = self._group_length
            if len(group) >= room or (item := source.take(first)) is None:
                return False
            item.is_reserved = False
            group.append(item)
            return True

        groups: dict[_Slot, list[Item]] = {slot: [] for slot in free}
        has_room = [slot for slot in free if not (slot.is_stuck or self._failure)]
        while has_room:
            has_room = list(filter(add_one, has_room))
        return groups

    def _reserve(self, source: Source, groups: dict[_Slot, list[Item]]) -> list[Item]:
        """The items that come after those just dealt, if all are quick and each needs a mark."""
        if monotonic() - self._quick_at > _LONGEST_GAP:
            self._quick_in_a_row = 0
        reserved: list[Item] = []
        if self._threads == 1 and groups and all(groups.values()):
            last = [*groups.values()][-1][0]
            fits = (self._group_length - 1) * len(_able_to_share(groups, last))
            most = min(fits, self._quick_in_a_row // _RUN_FOR_EACH_RESERVED - 2, _MOST_RESERVED)
            while len(reserved) < most and (item := source.take(last)) is not None:
                item.is_reserved = True
                reserved.append(item)
        return reserved

    def _send(self, slot: _Slot, group: list[Item], reserved: list[Item], source: Source) -> None:
        slot.running.update((item.number, item) for item in group)
        slot.group, slot.released_at = group, monotonic()
        slot.board.clear(len(group), is_open=bool(reserved))
        if self._threads == 1:
            until = slot.released_at + _GROUP_TIME
            slot.split_at = until if len(group) > 1 else math.inf
        else:
            delay = source.delay(len(slot.running) < self._threads and not slot.is_stuck)
            until = slot.released_at + min(max(delay, _QUICK_CALL), _LONGEST_THREADED_CALL)
        new = [(item.number, item.message) for item in group + reserved]
        slot.begin(self._call, new, slot.released_at, until)

    def _asking(self) -> list[_Slot]:
        return [slot for slot in self._sharing if slot.group and slot.board.awaits_mark()]

    def _wait(self, until: float, descriptors: list[int]) -> bool:
        """Returns False when it is time for a turn, and True if only marks may be due."""
        watchers = [gevent.get_hub().loop.io(fd, 1) for fd in descriptors]
        self._woken.clear()
        try:
            for watcher in watchers:
                watcher.start(self.wake)
            is_due = self._is_turn_due or self._asking()
            # Even for no time, so that the greenlets send and receive.
            self._woken.wait(0 if is_due else max(until - monotonic(), 0))
        finally:
            for watcher in watchers:
                watcher.close()
        while (asking := self._asking()) or self._ended:
            self._woken.clear()
            others = (s.released_at for s in self._slots if s.group and s not in asking)
            left = max(others, default=0.0) + _QUICK_CALL - monotonic()
            if left <= 0 or not self._woken.wait(left):
                break
        return not self._is_turn_due and monotonic() < until

    def _mark(self, source: Source) -> None:
        """Mark the items that workers wait at, and again while all of them soon wait at the next.

        It keeps the hub that long, because a pass through the hub takes longer than such an item.
        """
        slots, give_up = self._asking(), monotonic() + _LONGEST_MARKING
        while slots := slots[: len(self._reserved)]:
            chosen = [self._reserved.popleft() for _ in slots]
            for slot, (_, item) in zip(slots, chosen, strict=True):
                source.record(slot.running.pop(slot.group[-1].number), slot.board.results()[-1])
                slot.group.append(item)
                slot.running[item.number], item.is_reserved = item, False
            is_marked, now = source.mark([item for _, item in chosen]), monotonic()
            for slot, (place, item) in zip(slots, chosen, strict=True):
                if is_marked:
                    slot.board.allow(place)
                    slot.released_at = now
                else:
                    self._end(slot, item.number, None)
            if not (is_marked and self._reserved):
                self._close_group()
                return
            if now > give_up:
                return
            while not all(slot.board.awaits_mark() for slot in slots):
                if not await_byte(self._to_runner, now + _QUICK_CALL - monotonic()):
                    return

    def _close_group(self) -> None:
        """Give back what is still reserved."""
        for slot in self._sharing:
            slot.board.close_group()
        if self._reserved:
            self._ended += [(item, None) for _, item in self._reserved]
            self._reserved.clear()
            self._group_length, self._quick_in_a_row = 1, self._quick_in_a_row // 2
        self._sharing = []

    def _look_at(self, slot: _Slot) -> None:
        if (reported := slot.board.progress()) and reported[0] in slot.running:
            slot.running[reported[0]].progress = reported[1]
        if monotonic() > slot.split_at:
            self._split(slot)

    def _split(self, slot: _Slot) -> None:
        """End all of a group but the item that the worker is at, so that it holds up no other."""
        results, slot.split_at = slot.board.results(), math.inf
        self._group_length = 1
        for position, item in enumerate(slot.group):
            if position != len(results):
                self._end(slot, item.number, results[position] if position < len(results) else None)

    def _end(self, slot: _Slot, number: int, ending: Ending | None) -> None:
        if (item := slot.running.pop(number, None)) is not None:
            self._ended.append((item, ending))

    def _end_all(self, slot: _Slot, error: TryError) -> None:
        """After a call that has given no report."""
        self._look_at(slot)
        if self._threads == 1:
            self._split(slot)
            for item in slot.group[slot.board.started() :]:
                self._end(slot, item.number, None)
        for number in list(slot.running):
            self._end(slot, number, error)

    # The rest runs in a worker's greenlet.

    def _serve(self, slot: _Slot) -> None:
        while True:
            work, *args = slot.inbox.get()
            try:
                work(slot, *args)
            except Exception as error:
                self._failure = self._failure or _as_failure(error)
                if item := next(iter(slot.running.values()), None):
                    self._end_all(slot, TryError.lost("died or was replaced", item.options))
            slot.is_calling, slot.group, slot.split_at = False, [], math.inf
            self.wake()

    def _await_worker(self, slot: _Slot) -> None:
        try:
            self._pool.call("ready", (), self._start_timeout, self._start_timeout, slot.index)
        except InvokeError as error:
            if not error.may_have_run:
                raise

    def _await_end_of_call(self, slot: _Slot) -> None:
        """Neither a lock's next job nor an item's next try may start while the item still runs."""
        # Only now, because a call goes to the next worker if the first dies before it starts.
        worker = self._pool.worker(slot.index)
        while self._pool.may_still_work(worker):
            try:
                self._pool.call("ready", (), _TIME_TO_ANSWER, 0.01, slot.index)
            except PoolUnavailable:
                return  # The workers have died with their supervisor.
            except InvokeError:
                continue

    def _call(self, slot: _Slot, new: list[tuple[int, Any]], sent_at: float, until: float) -> None:
        options = (slot.group or [*slot.running.values()])[0].options
        earlier = slot.running.keys() - {item.number for item in slot.group}
        extra = _TIME_TO_ANSWER if self._threads > 1 else _GROUP_TIME * (len(new) > 1)
        timeout, worker = check_timeout(options.item_timeout + extra), self._pool.worker(slot.index)
        try:
            report: Report = self._pool.call(
                "run",
                (new, until, self._path, slot.index),
                timeout,
                _LONGEST_WAIT_TO_SEND,
                slot.index,
            )
        except (PoolBusy, PoolUnavailable) as error:
            for number, _ in new:
                self._end(slot, number, None)
            # A pool that has lost its supervisor still shows its workers as they last were.
            if isinstance(error, PoolUnavailable):
                raise
            return
        except InvokeError as error:
            if isinstance(error, InvokeTimeout):
                self._await_end_of_call(slot)
            self._end_all(slot, TryError.of_call(error, options, self._pool.last_stack(worker)))
            return
        ended, in_threads, slot.is_stuck = report
        slot.split_at = math.inf
        self._look_at(slot)
        for number, ending in ended:
            self._end(slot, number, ending)
        for number in [each for each in slot.running if each not in in_threads]:
            # A worker that does not know an earlier item has replaced the one that had it.
            lost = TryError.lost("died or was replaced", options) if number in earlier else None
            self._end(slot, number, lost)
        succeeded = sum(isinstance(ending, str) for _, ending in ended)
        self._adapt_groups(len(slot.group), succeeded, monotonic() - sent_at)

    def _adapt_groups(self, sent: int, succeeded: int, seconds: float) -> None:
        fits = int(succeeded * _GROUP_TIME / 2 / seconds)
        longest = succeeded if succeeded < sent else max(self._group_length, 2 * sent)
        self._group_length = max(1, min(fits, longest, _LARGEST_GROUP))
        if fits > 1 and succeeded == sent:
            self._quick_in_a_row = min(self._quick_in_a_row + sent, 2 * _LARGEST_GROUP)
        else:
            self._quick_in_a_row //= 2
        self._quick_at = monotonic()
