"""Claiming a slot and sending a call to it, in one step that never yields."""

import _socket
import contextlib
import os
from collections.abc import Iterator
from fcntl import LOCK_EX, LOCK_NB, lockf
from itertools import chain, count
from time import monotonic

from .._core.errors import PoolUnavailable
from .._os import native
from .._protocol import slots
from .._protocol.codec import INLINE_LIMIT, Parcel
from .._protocol.frames import CALL, request_header
from .._protocol.runtime import Runtime, unix_socket, wake
from .._protocol.table import ENTRIES, Table
from .call import Call
from .connections import Connection, Connections, unreachable

# How slowly, in bytes a second, a large call may be copied before its claim counts as stalled.
_SLOWEST_COPY = 20e6

# A worker that has slept through a few calls is slower to answer, because its memory has left the
# processor's caches. So a run of this many calls tries one slot first.
_RUN = 16


def pick_slots(table: Table) -> Iterator[list[int]]:
    """Runs of the slots that calls try first. They spread one process's calls over the pool."""
    for turn in count(os.getpid()):
        yield [turn % (table.size[0] or 1)] * _RUN


class CallSender:
    """Sends one process's calls to one pool. Only one thread may use it at a time.

    It has that process's entry in the table, under a lock that the kernel gives up when the
    process dies, and the socket by which others wake the process.
    """

    def __init__(self, runtime: Runtime, number: int, table: Table) -> None:
        self._runtime = runtime
        self._number = number
        self._table = table
        self._first_choices = chain.from_iterable(pick_slots(table))
        self.connections = Connections(runtime, number, table)
        # A file apart from the table: closing any descriptor of a file drops its locks.
        self._entries = os.open(runtime.entries(number), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            self.entry = self._lock_entry()
            address = runtime.caller_wakeup(number, self.entry)
            self.wakeup_socket = unix_socket(_socket.SOCK_DGRAM, address)
        except BaseException:
            native.close(self._entries)
            raise
        slots.take_entry(table, self.entry, os.getpid())

    def send(self, call: Call, slot: int | None) -> bool:
        """False if no slot is free. Otherwise the call has been sent or refused.

        `slot` is tried first. Another is tried only if the call may go to any.
        """
        if slot is None:
            # The default is for a generator that an interrupt has ended.
            slot = next(self._first_choices, 0)
        if (ticket := slots.claim(self._table, slot)) and self.send_claimed(call, slot, ticket):
            return True
        while call.slot is None and (claim := slots.claim_any(self._table, slot)):
            if self.send_claimed(call, *claim):
                return True
        return False

    def send_claimed(
        self, call: Call, slot: int, ticket: int, connection: Connection | None = None
    ) -> bool:
        """False if the call is certain never to start there."""
        table, now, payload = self._table, monotonic(), call.payload
        deadline = call.deadline if call.queue_timeout is None else now + call.budget
        # Before the send: the call may end its worker at once, and the slot then names another.
        pid = table.pid[slot]
        if (size := len(payload)) > INLINE_LIMIT:
            slots.extend_claim(table, slot, now + size / _SLOWEST_COPY)
        name = call.action.encode("utf-8", "replace")
        header = request_header(size, CALL, ticket, self.entry, deadline, call.arrival, name)
        try:
            try:
                connection = connection or self.connections.take(slot, now)
                body = payload if type(payload) is bytes else connection.prepare(payload)[0]
                connection.send(header + body)
            except (ConnectionError, BlockingIOError):
                if connection is None:
                    raise
                # The worker may only have dropped that connection, or be releasing its buffer.
                self.connections.drop(connection)
                connection = self.connections.connect(slot)
                connection.send(header + connection.prepare(payload)[0])
        except BaseException as error:
            if connection is not None:
                self.connections.drop(connection)
            if not isinstance(error, OSError):
                raise
            if size > INLINE_LIMIT:
                slots.extend_claim(table, slot, now)
            # If the worker has gone, the claim stays, and keeps others off its slot.
            self.wake_worker(slot)
            if isinstance(error, (ConnectionError, BlockingIOError)):
                return False
            call.refused(unreachable(call.pool, self._runtime.path, error))
            return True
        if slots.is_passed_over(table, slot, ticket) and not connection.has_data():
            # This process was frozen after its claim, and the worker may now be in another call.
            self.connections.drop(connection)
            return False
        if size > INLINE_LIMIT:
            # The pieces point into the caller's arguments. A resend uses the shared buffer's copy.
            call.payload = Parcel([], size, payload.files)  # type: ignore[union-attr]
        call.connection = connection
        call.sent(ticket, pid, deadline)
        return True

    def wake_caller(self, entry: int) -> None:
        wake(self.wakeup_socket, self._runtime.caller_wakeup(self._number, entry))

    def wake_worker(self, slot: int) -> None:
        wake(self.wakeup_socket, self._runtime.worker_wakeup(self._number, slot))

    def release_entry(self) -> None:
        """Do this before taking another entry: closing the file drops all our locks on it."""
        if self._entries >= 0:
            native.close(self._entries)
            self._entries = -1

    def close(self) -> None:
        self.wakeup_socket.close()
        self.release_entry()

    def _lock_entry(self) -> int:
        for entry in range(ENTRIES):
            with contextlib.suppress(BlockingIOError, PermissionError):
                lockf(self._entries, LOCK_EX | LOCK_NB, 1, entry)
                return entry
        raise PoolUnavailable(f"{ENTRIES} processes call this pool already. Run fewer web workers.")
