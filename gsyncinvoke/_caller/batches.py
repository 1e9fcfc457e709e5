"""Batches: waiting calls to one batched method, which travel to a worker as one call."""

import copy
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, Protocol

from .._core.batching import Batching
from .._core.errors import Error
from .._protocol import codec, remote_errors
from .._protocol.codec import BATCH, Packed
from .._protocol.files import MAX_FILES
from .._protocol.frames import FAILURE, Reply
from .call import ANSWERED, DISCONNECTED, SENT, UNSENT, Call
from .waiters import Steps

# What a member adds to the batch's pickle, besides its own.
_MEMBER_OVERHEAD = 16


class Batch:
    """The members that still wait, of which the first reads the reply for all of them.

    Only that reader touches the carrier's connection. Every method needs the queue's mutex.
    """

    def __init__(self, first: Call, waiting: Iterable[Call], now: float) -> None:
        """Gathers `first`, and as many of the calls that wait for its method as fit."""
        assert first.batching is not None
        room, files = first.settings.max_message_size, 0
        self.members: dict[Call, int] = {}
        packed: list[Packed] = []
        for call in waiting:
            if call.action != first.action or call.batching is None:
                continue
            # If the reader's event loop stalls, it must hold up no caller outside that loop.
            if call.waiter.loop is not first.waiter.loop:
                continue
            if call is not first and (call.deadline <= now or call.waiter.is_cancelled()):
                continue
            member = codec.pack(call.payload)
            room -= len(member[0]) + _MEMBER_OVERHEAD
            files += len(member[1])
            if packed and (room < 0 or files > MAX_FILES):
                break
            self.members[call] = len(packed)
            packed.append(member)
            if len(packed) == first.batching.max_size:
                break
        payload = codec.encode_batch((first.action, BATCH, packed, {}, ()), has_files=files > 0)
        # The worker runs for as long as any member waits. Each gives up at its own deadline.
        budget = max(call.deadline for call in self.members) - first.arrival
        self.carrier = Call(
            first.settings, first.action, False, payload, first.waiter, first.arrival, budget
        )

    @property
    def reader(self) -> Call | None:
        return next(iter(self.members), None)

    def sent(self) -> None:
        """The carrier has been sent or refused."""
        for call in self.members:
            call.batch = self
            call.sent(self.carrier.ticket, self.carrier.pid, call.deadline)
        self._wake_reader()

    def leave(self, call: Call) -> None:
        was_reader = call is self.reader
        if self.members.pop(call, None) is not None and was_reader:
            self._wake_reader()

    def answer(self, kind: int, value: Any) -> None:
        """Hand out the carrier's reply."""
        for call, index in self.members.items():
            if kind == FAILURE:
                # Each caller raises an instance of its own.
                call.refused(copy.copy(value))
            else:
                call.answered_in_batch(value[index])
        self._dissolve()

    def turn_back(self) -> None:
        """The carrier has not started, so each member queues again."""
        for call in self.members:
            call.reopen()
        self._dissolve()

    def _dissolve(self) -> None:
        members, self.members = self.members, {}
        for call in members:
            call.waiter.wake(None)

    def _wake_reader(self) -> None:
        if (reader := self.reader) is not None:
            reader.waiter.wake(None)


class _Queue(Protocol):
    """What a member needs of the CallQueue, which itself needs Batch."""

    mutex: Any

    def enter(self, call: Call) -> None: ...
    def enter_together(self, calls: list[Call]) -> None: ...
    def leave(self, call: Call) -> None: ...


class BatchedCalls:
    """Takes one process's calls to batched methods through the queue, which forms the batches."""

    def __init__(
        self,
        queue: _Queue,
        update: Callable[[Call], bool],
        conclude: Callable[[Call], Reply],
        abandon: Callable[[Call], None],
    ) -> None:
        """The three functions are the client's, and serve a batch's carrier as any other call."""
        self._queue = queue
        self._update = update
        self._conclude = conclude
        self._abandon = abandon
        # By action and event loop: calls that are not yet in the queue, and so hold nobody up.
        self._filling: dict[tuple[str, object], dict[Call, None]] = {}

    def perform(self, call: Call, batching: Batching) -> Steps[Reply]:
        queue, call.batching = self._queue, batching
        try:
            yield from self._fill(call, batching)
            while (stage := call.stage) is UNSENT or stage is SENT:
                if stage is SENT:
                    yield from self._await_batch(call)
                elif call.batch is not None:
                    with queue.mutex:
                        # Another thread may just be sending it.
                        if call.stage is UNSENT:
                            call.batch = None
                            queue.enter(call)
                else:
                    yield call.wake_at, ()
                    if call.batch is None:
                        self._update(call)
            return (
                read_answer(call.action, *call.answer)
                if stage is ANSWERED
                else self._conclude(call)
            )
        finally:
            self._leave(call)

    def _fill(self, call: Call, batching: Batching) -> Steps[None]:
        """With no max_wait, gather only those that call in this turn of the event loop."""
        queue, key = self._queue, (call.action, call.waiter.loop)
        if type(call.payload) is not bytes:
            call.payload = codec.snapshot(call.payload)
        with queue.mutex:
            filling = self._filling.setdefault(key, {})
            filling[call] = None
            if len(filling) >= batching.max_size:
                return self._flush(call)
            if len(filling) > 1 and not batching.max_wait:
                return
        # At least half of the budget is left for the run.
        until = call.arrival + min(batching.max_wait, call.budget / 2)
        yield until, ()
        while call in filling and monotonic() < until:
            yield until, ()
        with queue.mutex:
            if call in filling:
                self._flush(call)

    def _flush(self, call: Call) -> None:
        calls = list(filling := self._filling.pop((call.action, call.waiter.loop)))
        filling.clear()
        if calls:
            self._queue.enter_together(calls)

    def _await_batch(self, call: Call) -> Steps[None]:
        batch: Batch = call.batch
        mutex = self._queue.mutex
        carrier = batch.carrier
        with mutex:
            is_reader = batch.reader is call
        if not is_reader:
            yield call.wake_at, ()
        elif carrier.stage is SENT or carrier.stage is DISCONNECTED:
            watched = (carrier.connection,) if carrier.stage is SENT else ()
            yield min(call.wake_at, carrier.wake_at), watched  # type: ignore[misc]
        now = monotonic()
        with mutex:
            if is_reader:
                self._read(batch)
            if call.stage is SENT:
                call.time_passed(now)

    def _read(self, batch: Batch) -> None:
        carrier = batch.carrier
        try:
            if self._update(carrier):
                batch.turn_back()
            elif carrier.stage is not SENT and carrier.stage is not DISCONNECTED:
                batch.answer(*self._conclude(carrier))
        except Error as error:
            batch.answer(FAILURE, error)

    def _leave(self, call: Call) -> None:
        with self._queue.mutex:
            if call in (filling := self._filling.get((call.action, call.waiter.loop), {})):
                del filling[call]
                # The others may have left it to this call to queue them.
                self._flush(call)
            self._queue.leave(call)
            batch, call.batch = call.batch, None
            call.close()
            if batch is not None:
                batch.leave(call)
                if not batch.members:
                    self._abandon(batch.carrier)


def read_answer(action: str, kind: int, packed: Packed) -> Reply:
    try:
        value = codec.unpack(*packed)
    except codec.PICKLE_ERRORS as error:
        return FAILURE, codec.unreadable(action, error, is_result=True)
    return kind, remote_errors.decode(value) if kind == FAILURE else value
