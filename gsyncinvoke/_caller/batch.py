"""A batch: waiting calls to one batched method, which travel to a worker as one call."""

import copy
import pickle
from collections.abc import Iterable

from .._core.message import BATCH
from .._protocol.frames import FAILURE
from .call import Call
from .transport import Reply

# What a member adds to the batch's pickle, besides its own.
_MEMBER_OVERHEAD = 16


class Batch:
    """The members that still wait, of which the first reads the reply for all of them.

    Only that reader touches the carrier's connection. Every method needs the queue's mutex.
    """

    def __init__(self, first: Call, waiting: Iterable[Call], now: float) -> None:
        """Gathers `first`, and as many of the calls that wait for its method as fit."""
        assert first.batching is not None
        max_size, room = first.batching.max_size, first.size_limit
        self.members: dict[Call, int] = {}
        for call in waiting:
            if call.action != first.action or call.batching is None:
                continue
            # If the reader's event loop stalls, it must hold up no caller outside that loop.
            if call.waiter.loop is not first.waiter.loop:
                continue
            if call is not first and (call.deadline <= now or call.waiter.is_cancelled()):
                continue
            room -= call.payload[1] + _MEMBER_OVERHEAD
            if self.members and room < 0:
                break
            self.members[call] = len(self.members)
            if len(self.members) == max_size:
                break
        pickles = [b"".join(call.payload[0]) for call in self.members]
        for call, data in zip(self.members, pickles, strict=True):
            # Its caller may now change what the pieces pointed into.
            call.payload = [data], len(data)
        data = pickle.dumps((first.action, BATCH, pickles, {}, ()), 5)
        # The worker runs for as long as any member waits. Each gives up at its own deadline.
        budget = max(call.deadline for call in self.members) - first.arrival
        self.carrier = Call(first.pool, first.action, ([data], len(data)), first.arrival, budget)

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

    def answer(self, kind: int, value: object) -> None:
        """Hand out the carrier's reply."""
        for call, index in self.members.items():
            if kind == FAILURE:
                # Each caller raises an instance of its own.
                call.refused(copy.copy(value))  # type: ignore[arg-type]
            else:
                outcome: Reply = value[index]  # type: ignore[index]
                call.answered_in_batch(outcome)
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
