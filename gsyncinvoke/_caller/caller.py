"""From what a user asks for to the steps of a call, for any transport and any waiter."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from .._core.driver import current_call
from .._core.errors import ConfigError, InvokeError
from .._core.integration import Integration
from .._core.message import SESSION, Invocation
from .._core.settings import Settings
from .._protocol import codec
from .._protocol.frames import FAILURE, NEXT, STREAM, VALUE
from .call import HELD, Call
from .session import Session, is_in_session
from .streams import Source, unwrap, unwrap_async
from .transport import Reply, Transport
from .waiters import Steps, Waiter, make_waiter


class Caller:
    """Makes one pool's calls, streams, sessions and broadcasts."""

    def __init__(
        self, transport: Transport, settings: Settings, integrations: Sequence[Integration] = ()
    ) -> None:
        self.transport = transport
        self._settings = settings
        self._integrations = integrations

    def call(
        self,
        invocation: Invocation,
        timeout: float,
        arrival: float,
        queue_timeout: float | None = None,
        slot: int | None = None,
    ) -> Any:
        """If `queue_timeout` is set, time in the queue does not count against `timeout`.

        If `slot` is set, the call waits for that slot's worker.
        """
        waiter = make_waiter()
        call = self._make_call(invocation, waiter, timeout, arrival, queue_timeout, slot)
        kind, value = waiter.run(self.transport.perform(call, self._settings.max_waiting))
        return value if kind == VALUE else unwrap(kind, self._source(call, kind, value))

    async def call_async(self, invocation: Invocation, timeout: float, arrival: float) -> Any:
        from .async_waiter import AsyncWaiter

        waiter = AsyncWaiter()
        call = self._make_call(invocation, waiter, timeout, arrival)
        kind, value = await waiter.run(self.transport.perform(call, self._settings.max_waiting))
        return unwrap_async(kind, self._source(call, kind, value))

    def broadcast(self, invocation: Invocation, timeout: float, arrival: float) -> list[Any]:
        self._refuse_in_session("A broadcast")
        waiter = make_waiter()
        call = self._make_call(invocation, waiter, timeout, arrival)
        replies = waiter.run(self.transport.perform_everywhere(call))
        for kind, value in replies:
            if kind == STREAM:
                raise ConfigError(
                    f"{call.action!r} is a generator. To broadcast it, return a list."
                )
            if kind == FAILURE:
                if isinstance(value, InvokeError) and any(map(_may_have_run, replies)):
                    BaseException.__setattr__(value, "may_have_run", True)
                raise value
        return [value for _, value in replies]

    def open_session(self, waiter: Waiter, timeout: float, arrival: float) -> Steps[Reply]:
        """The value of the reply is the Session."""
        self._refuse_in_session("A second session")
        call = self._make_call((SESSION, None, (), {}), waiter, timeout, arrival)
        session = Session(self.transport, call, self._settings.max_message_size)
        kind, value = yield from session.open(self._settings.max_waiting)
        return kind, session if kind == VALUE else value

    def _make_call(
        self,
        invocation: Invocation,
        waiter: Waiter,
        timeout: float,
        arrival: float,
        queue_timeout: float | None = None,
        slot: int | None = None,
    ) -> Call:
        carried = (
            tuple([each.capture() for each in self._integrations]) if self._integrations else ()
        )
        if (outer := current_call.get()) is not None:
            timeout = outer.limit(timeout, monotonic() - arrival)
        payload = codec.encode_call((*invocation, carried), self._settings.max_message_size)
        call = Call(
            self._settings.name, invocation[0], payload, arrival, timeout, queue_timeout, slot
        )
        call.waiter = waiter
        if invocation[1] is None and slot is None:
            call.size_limit = self._settings.max_message_size
        return call

    def _source(self, call: Call, kind: int, value: Any) -> Any:
        """In the place of a stream's number, what reads that stream."""
        if kind != STREAM:
            return value
        transport, action = self.transport, call.action
        stream = codec.encode_result(value, self._settings.max_message_size, action)

        def step() -> Steps[Reply]:
            # What on_exception returns is an item too, after which the worker is free.
            if call.stage is not HELD:
                return VALUE, None
            return (yield from transport.resume(call, NEXT, action, stream))

        return Source(step, lambda: transport.abandon(call))

    def _refuse_in_session(self, what: str) -> None:
        if is_in_session(self.transport):
            raise ConfigError(
                f"{what} in pool {self._settings.name!r} could wait for ever for the worker that "
                "the open session holds. Move it out of the session's block."
            )


def _may_have_run(reply: Reply) -> bool:
    return reply[0] != FAILURE or getattr(reply[1], "may_have_run", True)
