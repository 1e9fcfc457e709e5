"""The I/O of a call: it tells the state machine what has happened, and never sleeps itself."""

from time import monotonic

from .._core import context
from .._core.errors import InvokeError
from .._core.worker_info import WorkerInfo
from .._protocol import codec, remote_errors, slots
from .._protocol.codec import INLINE_LIMIT, Parcel, Payload
from .._protocol.frames import FAILURE, LEAVING, Reply, request_header
from .._protocol.report import read_workers
from .._protocol.runtime import Runtime
from .._protocol.table import Table
from .batches import BatchedCalls
from .call import ANSWERED, DISCONNECTED, FAILED, SENT, TOO_LATE, UNSENT, Call
from .call_queue import CallQueue
from .slot_request import SlotRequest, perform_together
from .waiters import Steps


class Client:
    """One process's transport to one running pool."""

    def __init__(
        self, binding: context.Binding, name: str, number: int, driver: str | None
    ) -> None:
        self.name = name
        self.driver = driver
        self.is_closed = False
        self.runtime = Runtime(binding.directory)
        self.table = Table(self.runtime.table(number))
        self._batching = self.runtime.read_batching(number)
        self._queue = CallQueue(binding, name, number, self.table)
        self._batched = BatchedCalls(self._queue, self._update, self._conclude, self.abandon)

    def perform(self, call: Call, start_timeout: float | None = None) -> Steps[Reply]:
        """`start_timeout` is for a call to one slot: see `SlotRequest`."""
        queue, needs_worker = self._queue, call.stage is UNSENT
        if call.action in self._batching and needs_worker and call.is_method and call.slot is None:
            return (yield from self._batched.perform(call, self._batching[call.action]))
        try:
            while True:
                if needs_worker and not queue.send_at_once(call):
                    if call.slot is None:
                        queue.enter(call)
                    else:
                        yield from SlotRequest(call, call.slot, queue).send(start_timeout)
                # Read once: another thread may send the call at any moment.
                if (stage := call.stage) is SENT:
                    yield call.wake_at, (call.connection,)  # type: ignore[misc]
                elif stage is UNSENT or stage is DISCONNECTED:
                    yield call.wake_at, ()
                else:
                    return self._conclude(call)
                needs_worker = self._update(call)
        except BaseException:
            queue.leave(call)
            self.abandon(call)
            raise

    def perform_everywhere(self, call: Call) -> Steps[list[Reply]]:
        return perform_together(call, self.table.current_size(), self.perform, self._queue)

    def resume(self, call: Call, kind: int, action: str, payload: Payload) -> Steps[Reply]:
        connection = call.connection
        assert connection is not None
        try:
            body, size = connection.prepare(payload)
            name = action.encode("utf-8", "replace")
            connection.send(request_header(size, kind, call.ticket, 0, 0, 0, name) + body)
        except ConnectionError:
            pass  # The worker has gone, and reading finds out how.
        except BaseException as error:
            self.abandon(call)
            if not isinstance(error, OSError):
                raise
            raise InvokeError(f"{action!r} cannot be sent: {error}.", may_have_run=False) from error
        call.resumed(action)
        return self.perform(call)

    def abandon(self, call: Call) -> None:
        """Close the connection of an unfinished call, so that its reply reaches nobody."""
        connection, call.connection = call.connection, None
        call.close()
        if connection is not None:
            self._queue.connections.drop(connection)

    def worker_info(self) -> list[WorkerInfo]:
        return read_workers(self.table)

    def retire(self, slot: int) -> None:
        """Have that slot's worker run its stop hook and be replaced, after its call."""
        slots.ask_to_retire(self.table, slot)
        self._queue.sender.wake_worker(slot)

    def close(self) -> None:
        self.is_closed = True
        self._queue.close()

    def disown(self) -> None:
        self.is_closed = True
        self._queue.disown()

    def _update(self, call: Call) -> bool:
        """Tell the call what has happened. Returns whether it has come back unstarted."""
        # Read before the socket, so that a reply that came in time is never missed.
        now = monotonic()
        if call.stage is UNSENT:
            if now < call.wake_at:
                return False
            self._queue.leave(call)
            if call.stage is UNSENT:
                call.time_passed(now)
                return False
        if (connection := call.connection) is None:
            return False
        if call.stage is SENT:
            try:
                header = connection.receive()
            except ConnectionResetError:
                call.disconnected(now, self.table.started[connection.slot])
            except OSError as error:
                raise InvokeError(
                    f"The reply to {call.action!r} cannot be read: {error}. "
                    "It may have had its effect."
                ) from error
            else:
                call.time_passed(now) if header is None else call.received(header)
        if call.stage is DISCONNECTED:
            record = slots.find_exit(self.table, connection.incarnation)
            call.time_passed(now) if record is None else call.exit_recorded(record)
        if call.stage is not UNSENT:
            return False
        sent = call.payload
        if isinstance(sent, Parcel) and sent.size > INLINE_LIMIT and connection.buffer is not None:
            call.payload = codec.as_payload(connection.buffer.take_back(sent.size), sent.files)
        call.connection = None
        self._queue.connections.drop(connection)
        return True

    def _conclude(self, call: Call) -> Reply:
        queue, connection, stage = self._queue, call.connection, call.stage
        if stage is TOO_LATE:
            raise queue.no_worker(call)
        if stage is FAILED:
            raise call.error
        assert connection is not None
        _, _, kind, _, flags, ran = call.reply
        if queue.calls:
            queue.advance()
        try:
            value = connection.load()
        except codec.PICKLE_ERRORS as error:
            kind, value = FAILURE, codec.unreadable(call.action, error, is_result=True)
            if connection.buffer is not None:
                connection.buffer.unmap()
        else:
            if kind == FAILURE:
                value = remote_errors.decode(value)
        if stage is ANSWERED:
            if not call.was_held:
                queue.run_times[call.action].append(ran)
            call.connection = None
            if flags & LEAVING:
                queue.connections.drop(connection)
            else:
                queue.connections.keep(connection)
        return kind, value
