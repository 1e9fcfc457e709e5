"""Calls that need one particular worker, and broadcasts, which need each of them."""

import math
from collections.abc import Callable, Sequence
from time import monotonic

from .._core.errors import Error
from .._protocol import codec
from .._protocol.frames import ASK, FAILURE, GRANT, Reply, request_header
from .._protocol.table import State, Table
from .call import UNSENT, Call
from .call_queue import CallQueue
from .connections import Connection, unreachable
from .waiters import Steps

# How often to try a slot whose worker is not listening.
_CONNECT_INTERVAL = 0.02
# How long a broadcast waits for a worker that begins to start later, before it leaves that one out.
_START_TIMEOUT = 1.0


class _NoWorker(Exception):
    """The slot has no started worker."""


class SlotRequest:
    """Gets a slot that is not free for one call, by asking its worker."""

    def __init__(self, call: Call, slot: int, queue: CallQueue) -> None:
        self._call = call
        self._slot = slot
        self._queue = queue
        self._table: Table = queue.table

    def send(self, start_timeout: float | None) -> Steps[None]:
        """Leaves the call sent, refused or too late.

        Raises _NoWorker if the slot has no started worker for `start_timeout` seconds.
        """
        call, queue, skip_at = self._call, self._queue, math.inf
        first_worker = self._table.incarnation[self._slot]
        call.payload = codec.snapshot(call.payload)
        while call.stage is UNSENT:
            if queue.is_closed:
                call.refused(queue.stopped())
            elif (connection := self._ask()) is not None:
                skip_at = math.inf
                yield from self._await_grant(connection)
            elif (outage := queue.find_outage()) is not None:
                call.refused(outage)
            elif call.stage is UNSENT:
                if start_timeout is not None and self._has_gone(first_worker):
                    skip_at = min(skip_at, monotonic() + start_timeout)
                    if monotonic() >= skip_at or self._slot >= self._table.current_size():
                        raise _NoWorker
                yield min(call.wake_at, monotonic() + _CONNECT_INTERVAL), ()
            if call.stage is UNSENT:
                call.time_passed(monotonic())

    def _has_gone(self, incarnation: int) -> bool:
        """A worker that is still starting has not gone. It may hold old data, so it is awaited."""
        table, slot = self._table, self._slot
        return table.incarnation[slot] != incarnation or table.state[slot] == State.EMPTY

    def _ask(self) -> Connection | None:
        call, queue, connection = self._call, self._queue, None
        try:
            connection = queue.connections.connect(self._slot)
            connection.send(request_header(0, ASK, 0, 0, 0, call.arrival, b""))
            return connection
        except (ConnectionError, BlockingIOError, FileNotFoundError):
            pass
        except OSError as error:
            call.refused(unreachable(call.pool, queue.directory, error))
        if connection is not None:
            queue.connections.drop(connection)
        return None

    def _await_grant(self, connection: Connection) -> Steps[None]:
        call, queue, header = self._call, self._queue, None
        try:
            while header is None and monotonic() < call.wake_at:
                yield call.wake_at, (connection,)
                try:
                    header = connection.receive()
                except OSError:
                    return
            if header is None or call.waiter.is_cancelled():
                return
            _, _, kind, ticket, _, _ = header
            if kind == GRANT:
                # It was connected before the claim, so its incarnation may be an older one.
                connection.incarnation = self._table.incarnation[self._slot]
                with queue.mutex:
                    queue.sender.send_claimed(call, self._slot, ticket, connection)
        finally:
            if call.connection is not connection:
                queue.connections.drop(connection)


def perform_together(
    call: Call,
    size: int,
    perform: Callable[[Call, float], Steps[Reply]],
    queue: CallQueue,
) -> Steps[list[Reply]]:
    """Run a copy of `call` in each slot at once, and return the replies in the slots' order."""
    call.payload = codec.snapshot(call.payload)
    start_timeout = min(_START_TIMEOUT, call.budget / 2)
    copies = [call.copy_for(slot) for slot in range(size)]
    running = {slot: perform(copy, start_timeout) for slot, copy in enumerate(copies)}
    replies: dict[int, Reply] = {}
    try:
        while True:
            until, connections = math.inf, list[Connection]()
            for slot, steps in list(running.items()):
                try:
                    wait: tuple[float, Sequence[Connection]] = next(steps)
                except StopIteration as end:
                    replies[slot] = end.value
                except _NoWorker:
                    pass
                except Error as error:
                    replies[slot] = FAILURE, error
                else:
                    until = min(until, wait[0])
                    connections += wait[1]
                    continue
                del running[slot]
            if not running:
                break
            yield until, connections
    finally:
        for steps in running.values():
            steps.close()
        for copy in copies:
            copy.payload = b""
            # A generator method keeps its worker, and nobody will read its stream.
            if copy.connection is not None:
                queue.connections.drop(copy.connection)
    if not replies:
        raise queue.busy("it has no started worker")
    return [reply for _, reply in sorted(replies.items())]
