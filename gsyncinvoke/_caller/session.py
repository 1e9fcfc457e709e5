"""A session: one worker, held for a block of calls."""

from contextvars import ContextVar
from functools import partial
from time import monotonic

from .._core.errors import ConfigError, Error, InvokeError, InvokeTimeout
from .._core.message import SESSION, Message
from .._protocol import codec
from .._protocol.codec import NOTHING, Payload
from .._protocol.frames import ABORT, CALL, END, FAILURE, NEXT, STREAM, VALUE
from .call import HELD, Call
from .streams import Source
from .transport import Reply, Transport
from .waiters import Steps

# Those that this greenlet, thread or asyncio task has opened. Some may have ended.
_opened: ContextVar[tuple["Session", ...]] = ContextVar("gsyncinvoke_sessions", default=())


def is_in_session(transport: Transport) -> bool:
    return any(session.holds_worker_of(transport) for session in _opened.get())


class Session:
    """To the worker, a session is one long call, whose steps are the calls in the block."""

    def __init__(self, transport: Transport, call: Call, limit: int) -> None:
        self._transport = transport
        self._call = call
        self._limit = limit
        self._is_in_block = False
        self._is_in_step = False

    def holds_worker_of(self, transport: Transport) -> bool:
        return self._transport is transport and self._is_in_block

    def open(self, max_waiting: int | None) -> Steps[Reply]:
        kind, value = yield from self._transport.perform(self._call, max_waiting)
        if self._call.stage is HELD:
            self._is_in_block = True
            _opened.set((*(each for each in _opened.get() if each._is_in_block), self))
        elif kind != FAILURE:
            # on_exception has answered for on_request, but there is no session to answer with.
            return FAILURE, InvokeError("on_request refused the session.", may_have_run=False)
        return kind, value

    def call(self, message: Message) -> Steps[Reply]:
        action = message[0]
        kind, value = yield from self._step(CALL, action, codec.encode_call(message, self._limit))
        if kind == STREAM:
            # The worker closes an unfinished stream when the session ends.
            stream = codec.encode_result(value, self._limit, action)
            value = Source(partial(self._step, NEXT, action, stream), lambda: None)
        return kind, value

    def close(self, error: BaseException | None) -> Steps[Reply]:
        """`error` is what the block was left by."""
        try:
            if error is None:
                return (yield from self._step(END, SESSION, NOTHING))
            # A caller that is being killed or cancelled must not wait.
            if isinstance(error, Exception):
                yield from self._step(ABORT, SESSION, NOTHING)
        except Error as problem:
            if error is None:
                if isinstance(problem, InvokeError):
                    problem.may_have_run = True
                raise
        finally:
            self._is_in_block = False
            if not self._is_in_step:
                self._transport.abandon(self._call)
        return VALUE, None

    def _step(self, kind: int, action: str, payload: Payload) -> Steps[Reply]:
        self._check_usable()
        self._is_in_step = True
        try:
            return (yield from self._transport.resume(self._call, kind, action, payload))
        finally:
            self._is_in_step = False
            if not self._is_in_block:
                self._transport.abandon(self._call)

    def _check_usable(self) -> None:
        call = self._call
        if not self._is_in_block:
            raise ConfigError("This session's block has ended. Use a session only in its `with`.")
        if self._is_in_step:
            raise ConfigError(
                "This session is in the middle of another call. Make its calls one at a time."
            )
        if monotonic() >= call.deadline:
            self._transport.abandon(call)
            raise InvokeTimeout(
                f"The session in pool {call.pool!r} ran past its timeout of {call.budget:g} s, "
                "which covers the whole block.",
                may_have_run=False,
            )
        if call.stage is not HELD:
            raise InvokeError(
                f"The session in pool {call.pool!r} has lost its worker, in {call.action!r}. "
                "Leave the block, and open another session.",
                may_have_run=False,
            )
