"""The exchange with a worker: send, wait, and turn what comes back into a value or an error."""

import contextlib
import weakref
from time import monotonic
from typing import Any

from .._core import context
from .._core.errors import InvokeError, InvokeTimeout, WorkerLost
from .._core.settings import Settings
from .._core.text import describe_exit
from .._protocol import codec, frames, remote_errors
from .._protocol.report import WorkerInfo, read_workers
from .._protocol.runtime import Runtime
from .._protocol.table import Table
from .call import Call
from .call_queue import CallQueue
from .connections import Connection
from .invoker import Message, SyncInvoker
from .sleeping import make_sleeper
from .stream import open_stream

# How long past the deadline a worker's own answer, such as on_exception's value, is awaited.
MARGIN = 0.07
# How long the supervisor may take to record how a worker died.
_OBITUARY_WAIT = 1.0

_NOT_STARTED = (frames.STALE, frames.EXPIRED)


class Client:
    def __init__(
        self, binding: context.Binding, name: str, number: int, driver: str | None
    ) -> None:
        self.name = name
        self.driver = driver
        self.table = Table(Runtime(binding.directory).table(number))
        self.invokers: weakref.WeakSet[SyncInvoker[Any]] = weakref.WeakSet()
        self._line = CallQueue(binding, name, number, self.table)

    def call(
        self,
        settings: Settings,
        message: Message,
        timeout: float,
        arrival: float,
        patience: float | None = None,
    ) -> Any:
        payload = codec.encode_call(message, settings.max_message_size)
        call = Call(message[0], payload, arrival, timeout, patience)
        line = self._line
        try:
            line.enter(call, settings.max_waiting)
            while True:
                queued = call.connection is None
                connection = self._wait_in_line(call) if queued else call.connection
                assert connection is not None
                kind, ran, body = self._receive(call, connection, queued)
                if kind not in _NOT_STARTED:
                    break
                self._release(call)
                if kind == frames.EXPIRED:
                    raise line.no_worker(call)
                line.enter(call, None, again=True)
            if kind == frames.STREAM:
                call.payload = frames.NOTHING
                return open_stream(_Items(self, call))
            line.run_times.record(call.action, ran)
            return self._outcome(call, connection, kind, body)
        except BaseException:
            line.leave(call)
            self.abandon(call)
            raise

    def worker_info(self) -> list[WorkerInfo]:
        return read_workers(self.table)

    def renew_workers(self) -> None:
        """Have each worker run its stop hook and be replaced, after its call."""
        for worker in self.worker_info():
            self.table.retire[worker.index] = 1
            # An idle worker looks at its row when somebody connects.
            with contextlib.suppress(OSError):
                self._line.connections.connect(worker.index, worker.pid).close()

    def next_item(self, call: Call) -> tuple[bool, Any]:
        """Whether the stream goes on, and its item or its final value."""
        connection = call.connection
        assert connection is not None
        call.sleeper = make_sleeper()
        # If the worker has gone, reading finds out how.
        with contextlib.suppress(ConnectionError):
            connection.send(connection.pack(frames.NEXT, 0, call.ticket, 0, 0, frames.NOTHING))
        kind, _, body = self._receive(call, connection, False)
        if kind == frames.ITEM:
            return True, self._load(call, connection, body)
        return False, self._outcome(call, connection, kind, body)

    def abandon(self, call: Call) -> None:
        """Close the connection of an unfinished exchange, so that its reply reaches nobody."""
        connection, call.connection = call.connection, None
        call.refusal = None
        if connection is not None:
            self._line.connections.drop(connection)

    def _wait_in_line(self, call: Call) -> Connection:
        while call.connection is None:
            if call.refusal is not None:
                raise call.refusal
            left = call.deadline - monotonic()
            if left > 0:
                call.sleeper.sleep(left)
            else:
                self._line.leave(call)
                if call.connection is None and call.refusal is None:
                    raise self._line.no_worker(call)
        return call.connection

    def _receive(
        self, call: Call, connection: Connection, look_first: bool
    ) -> tuple[int, float, bytes | None]:
        give_up, late = call.deadline + MARGIN, False
        frame = self._look(call, connection) if look_first else None
        while frame is None:
            if late:
                raise self._timed_out(call)
            call.sleeper.sleep(give_up - monotonic(), connection)
            # Read before the last look, so that a reply that came in time is never missed.
            late = monotonic() >= give_up
            frame = self._look(call, connection)
        kind, seat, ticket, ran, _, body = frame
        connection.is_spent = seat == frames.LAST
        if ticket != call.ticket:
            raise WorkerLost(
                f"Worker {connection.pid} of pool {self.name!r} answered another call.",
                pid=connection.pid,
            )
        return kind, ran, body

    def _look(self, call: Call, connection: Connection) -> frames.Frame | None:
        """Apart from the sleep, where any exception at all may be thrown into a greenlet."""
        try:
            return connection.receive()
        except ConnectionResetError:
            pass
        except OSError as error:
            raise InvokeError(
                f"The reply to {call.action!r} cannot be read: {error}. It may have had its effect."
            ) from error
        self.abandon(call)
        self._raise_if_started(call, connection)
        return frames.STALE, 0, call.ticket, 0.0, 0.0, None

    def _raise_if_started(self, call: Call, connection: Connection) -> None:
        """The connection has ended. Return only on proof that the call never began."""
        table, pid = self.table, connection.pid
        if table.started[connection.row] < call.ticket:
            return
        if monotonic() >= call.deadline:
            raise self._timed_out(call) from None
        give_up = min(call.deadline, monotonic() + _OBITUARY_WAIT)
        while (obituary := table.obituary(pid)) is None and monotonic() < give_up:
            call.sleeper.sleep(0.002)
        if obituary is not None and obituary.last_started < call.ticket:
            return
        code = None if obituary is None else obituary.exit_code
        raise WorkerLost(
            f"Worker {pid} of pool {self.name!r} {describe_exit(code)} in {call.action!r}, which "
            "may have had its effect. The server's error log has more.",
            pid=pid,
            exit_code=code,
        ) from None

    def _timed_out(self, call: Call) -> InvokeTimeout:
        return InvokeTimeout(
            f"{call.action!r} in pool {self.name!r} did not answer within {call.budget:g} s. "
            "It may have had its effect, or may yet."
        )

    def _outcome(self, call: Call, connection: Connection, kind: int, body: bytes | None) -> Any:
        if self._line.calls:
            self._line.advance()
        value = self._load(call, connection, body)
        self._release(call)
        if kind == frames.FAILURE:
            raise remote_errors.unpack(value)
        return value

    def _load(self, call: Call, connection: Connection, body: bytes | None) -> Any:
        try:
            return connection.load(body)
        except Exception as error:
            raise codec.unreadable(f"The result of {call.action!r}", error) from error

    def _release(self, call: Call) -> None:
        connection, call.connection = call.connection, None
        if connection is not None:
            self._line.connections.keep(connection)

    def close(self) -> None:
        self._detach()
        self._line.close()

    def disown(self) -> None:
        self._detach()
        self._line.disown()

    def _detach(self) -> None:
        for invoker in self.invokers:
            if invoker._transport is self:
                invoker._transport = None


class _Items:
    def __init__(self, client: Client, call: Call) -> None:
        self._client = client
        self._call = call

    def step(self) -> tuple[bool, Any]:
        return self._client.next_item(self._call)

    def close(self) -> None:
        self._client.abandon(self._call)
