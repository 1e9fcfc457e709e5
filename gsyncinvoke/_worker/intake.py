"""An idle worker: freeing its slot, waking the caller whose turn it is, and taking one call."""

from collections import deque
from time import monotonic

from .._protocol import frames, slots
from .._protocol.channel import Channel
from .._protocol.frames import ASK, GRANT, STALE, Frame
from .._protocol.table import Table
from .listener import Listener, Received

# How long a free slot is kept for the process that is first in line. It may be busy or frozen.
_TURN_TIMEOUT = 0.01


class Intake:
    """Decides which call a worker takes next.

    Most callers claim any free slot. One that needs this very worker sends ASK and waits. When it
    has waited longer than anyone else, the worker claims the slot for it and answers GRANT.
    """

    def __init__(
        self, table: Table, slot: int, cells: slots.WorkerSlot, listener: Listener
    ) -> None:
        self._table = table
        self._slot = slot
        self._cells = cells
        self._listener = listener
        self._asks: deque[Received] = deque()
        self._granted: Channel | None = None

    def free(self, reply: tuple[Channel, bytes] | None = None, entry: int = -1) -> None:
        """Free the slot, and only then send the last call's `reply` to the process at `entry`.

        In that order, the caller's next call finds this slot at once.
        """
        is_reserved = bool(self._asks) and self._is_turn_of_ask()
        self._granted = None
        ticket = self._cells.free(reserved=is_reserved)
        has_replied = reply is not None and self._listener.send(*reply)
        while is_reserved:
            if self._grant(ticket):
                return
            ticket = self._cells.free(reserved=(is_reserved := self._is_turn_of_ask()))
        # A process that gets a reply looks for a free slot without being woken.
        if (first := self._table.first_waiting()) >= 0 and not (has_replied and first == entry):
            self._listener.wake_caller(first)

    def take(self, seconds: float) -> Received | None:
        """The call that bears the slot's ticket, if it arrives within that time."""
        table, slot, listener = self._table, self._slot, self._listener
        if self._asks and table.claimed[slot] != table.ticket[slot] and self._is_turn_of_ask():
            self.free()
        first = table.first_waiting()
        if first >= 0 and table.claimed[slot] != table.ticket[slot]:
            oldest = table.oldest[first]
            if (received := listener.wait(_TURN_TIMEOUT)) is None:
                self._pass_over(first, oldest)
        else:
            received = listener.wait(seconds)
        call = None
        for each in received or ():
            if each[1].kind == ASK:
                self._asks.append(each)
            elif call is None and self._cells.is_current(each[1].ticket):
                call = each
            else:
                self.turn_away(*each, STALE)
        was_woken, listener.was_woken = listener.was_woken, False
        if call is None and self._is_claim_lost(was_woken):
            self.free()
        return call

    def turn_away(self, channel: Channel, frame: Frame, kind: int) -> None:
        """A large call stays in the shared buffer, from which its caller takes it back."""
        self._listener.send(channel, frames.reply_header(kind, 0, frame.ticket, 0, 0))

    def _is_claim_lost(self, was_woken: bool) -> bool:
        if self._granted is not None and self._granted.is_closed:
            return True
        # Even with no claim: a caller may be frozen inside this ticket's lock.
        return was_woken and slots.is_idle_and_due(self._table, self._slot, monotonic())

    def _is_turn_of_ask(self) -> bool:
        asks, table = self._asks, self._table
        while asks and asks[0][0].is_closed:
            asks.popleft()
        first = table.first_waiting()
        return bool(asks) and (first < 0 or asks[0][1].arrival <= table.oldest[first])

    def _grant(self, ticket: int) -> bool:
        """False if the first that has asked has gone since."""
        channel = self._asks.popleft()[0]
        if self._listener.send(channel, frames.reply_header(GRANT, 0, ticket, 0, 0)):
            self._granted = channel
        return self._granted is channel

    def _pass_over(self, entry: int, oldest: float) -> None:
        """Let the next process have the slot. This one is back in line when it wakes."""
        table, slot = self._table, self._slot
        if table.oldest[entry] == oldest and table.claimed[slot] != table.ticket[slot]:
            slots.pass_over(table, entry)
            self._listener.wake_caller(entry)
        if (first := table.first_waiting()) >= 0:
            self._listener.wake_caller(first)
