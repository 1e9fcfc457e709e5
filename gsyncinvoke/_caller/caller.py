"""From what a user asks for to the steps of a call, for any transport and any waiter."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from .._core.driver import current_call
from .._core.errors import ConfigError, InvokeError
from .._core.integration import Integration
from .._core.settings import Settings
from .._protocol import codec
from .._protocol.codec import SESSION
from .._protocol.frames import FAILURE, STREAM, VALUE, Reply
from .call import Call, Transport
from .proxies import Invocation
from .sessions import Session, is_in_session, stream_of, unwrap, unwrap_async
from .waiters import AsyncWaiter, Steps, Waiter, make_waiter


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
        try:
            kind, value = waiter.run(self.transport.perform(call))
        finally:
            # An error's traceback may hold the call, which must not keep its files open.
            call.payload = b""
        if kind == VALUE:
            return value
        return unwrap(kind, stream_of(self.transport, call, value) if kind == STREAM else value)

    async def call_async(self, invocation: Invocation, timeout: float, arrival: float) -> Any:
        call = self._make_call(invocation, waiter := AsyncWaiter(), timeout, arrival)
        try:
            kind, value = await waiter.run(self.transport.perform(call))
        finally:
            call.payload = b""
        if kind == STREAM:
            value = stream_of(self.transport, call, value)
        return unwrap_async(kind, value)

    def broadcast(self, invocation: Invocation, timeout: float, arrival: float) -> list[Any]:
        self._refuse_in_session("A broadcast")
        call = self._make_call(invocation, waiter := make_waiter(), timeout, arrival)
        try:
            replies = waiter.run(self.transport.perform_everywhere(call))
        finally:
            call.payload = b""
        for kind, value in replies:
            if kind == STREAM:
                raise ConfigError(
                    f"{call.action!r} is a generator. To broadcast it, return a list."
                )
            if kind == FAILURE:
                if isinstance(value, InvokeError) and any(map(_may_have_run, replies)):
                    BaseException.__setattr__(value, "may_have_run", True)
                # The traceback holds this frame, which must not keep the others' files open.
                replies.clear()
                raise value
        return [value for _, value in replies]

    def open_session(self, waiter: Waiter, timeout: float, arrival: float) -> Steps[Reply]:
        """The value of the reply is the Session."""
        self._refuse_in_session("A second session")
        call = self._make_call((SESSION, None, (), {}), waiter, timeout, arrival)
        return Session(self.transport, call).open()

    def _make_call(
        self,
        invocation: Invocation,
        waiter: Waiter,
        timeout: float,
        arrival: float,
        queue_timeout: float | None = None,
        slot: int | None = None,
    ) -> Call:
        action, target, args, kwargs = invocation
        settings, values = self._settings, [*args]
        carried: tuple[Any, ...] = ()
        if self._integrations:
            carried = tuple([each.capture() for each in self._integrations])
        if kwargs or carried or target is not None:
            values += target, kwargs, carried
        if (outer := current_call.get()) is not None:
            timeout = outer.limit(timeout, monotonic() - arrival)
        message = action, target, args, kwargs, carried
        payload = codec.encode(message, settings.max_message_size, action, values)
        return Call(
            settings, action, target is None, payload, waiter, arrival, timeout, queue_timeout, slot
        )

    def _refuse_in_session(self, what: str) -> None:
        if is_in_session(self.transport):
            raise ConfigError(
                f"{what} in pool {self._settings.name!r} could wait for ever for the worker that "
                "the open session holds. Move it out of the session's block."
            )


def _may_have_run(reply: Reply) -> bool:
    return reply[0] != FAILURE or getattr(reply[1], "may_have_run", True)
