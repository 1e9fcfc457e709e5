"""Claiming a slot and sending a call to it, in one step that never yields."""

from time import monotonic

from .._protocol import frames, slots
from .._protocol.codec import NOTHING
from .._protocol.frames import CALL, INLINE_LIMIT
from .._protocol.table import Table
from .call import Call
from .caller_entry import CallerEntry
from .connections import Connection, Connections, unreachable
from .slot_picker import SlotPicker

# How slowly, in bytes a second, a large call may be copied before its claim counts as stalled.
_SLOWEST_COPY = 20e6


class Sender:
    """Sends one process's calls to one pool. Threads must take turns at it."""

    def __init__(
        self, table: Table, entry: CallerEntry, connections: Connections, directory: str
    ) -> None:
        self._table = table
        self._entry = entry
        self._connections = connections
        self._directory = directory
        self._picker = SlotPicker()

    def send(self, call: Call) -> bool:
        """False if no slot is free. Otherwise the call has been sent or refused."""
        table = self._table
        start = self._picker.pick(table.size[0])
        if (ticket := slots.claim(table, start)) and self.send_claimed(call, start, ticket):
            return True
        while claim := slots.claim_any(table, start):
            if self.send_claimed(call, *claim):
                return True
        return False

    def send_claimed(
        self, call: Call, slot: int, ticket: int, connection: Connection | None = None
    ) -> bool:
        """False if the call is certain never to start there."""
        table, connections, now = self._table, self._connections, monotonic()
        deadline, size = call.deadline_if_sent(now), call.payload[1]
        # Before the send: the call may end its worker at once, and the slot then names another.
        pid = table.pid[slot]
        if size > INLINE_LIMIT:
            slots.extend_claim(table, slot, now + size / _SLOWEST_COPY)
        action = frames.action_name(call.action)
        header = frames.request_header(
            CALL, self._entry.index, ticket, deadline, call.arrival, size, action
        )
        try:
            try:
                connection = connection or connections.take(slot, now)
                connection.send(header + connection.stage(call.payload))
            except (ConnectionError, BlockingIOError):
                if connection is None:
                    raise
                # The worker may only have dropped that connection, or be releasing its buffer.
                connections.drop(connection)
                connection = connections.connect(slot)
                connection.send(header + connection.stage(call.payload))
        except BaseException as error:
            if connection is not None:
                connections.drop(connection)
            if not isinstance(error, OSError):
                raise
            if size > INLINE_LIMIT:
                slots.extend_claim(table, slot, now)
            # If the worker has gone, the claim stays, and keeps others off its slot.
            self._entry.wake_worker(slot)
            if isinstance(error, (ConnectionError, BlockingIOError)):
                return False
            call.refused(unreachable(call.pool, self._directory, error))
            return True
        if slots.is_passed_over(table, slot, ticket) and not connection.has_data():
            # This process was frozen after its claim, and the worker may now be in another call.
            connections.drop(connection)
            return False
        if size > INLINE_LIMIT:
            # The caller may now change what the pieces point into. The shared buffer has the call.
            call.payload = NOTHING[0], size
        call.connection = connection
        call.sent(ticket, pid, deadline)
        return True
