"""Streams and sessions: calls that keep their worker for several steps."""

import gc
import os
import sys
import weakref
from collections.abc import Callable, Generator
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import Any, Generic, TypeVar, cast

from .._core.errors import ConfigError, Error, InvokeError, InvokeTimeout
from .._os import native
from .._protocol import codec
from .._protocol.codec import NOTHING, SESSION, Payload
from .._protocol.frames import ABORT, CALL, END, FAILURE, ITEM, NEXT, STREAM, VALUE, Reply
from .call import HELD, Call, Transport
from .proxies import AsyncCall, Invocation, Proxy
from .waiters import AsyncWaiter, Steps, Waiter, make_waiter

T = TypeVar("T")

# A stream that nobody has read for this long may be garbage.
_UNREAD = 0.5
# Collecting it takes at most this share of the time.
_COLLECTING_SHARE = 0.05


# Streams


class RemoteStream:
    """A generator in a worker. `step` answers ITEM, or else ends the stream."""

    def __init__(self, step: Callable[[], Steps[Reply]], close: Callable[[], None]) -> None:
        self._step = step
        self._close = close
        # None while an item is on its way, and once the stream is closed.
        self.unread_since: float | None = monotonic()

    def step(self) -> Steps[Reply]:
        self.unread_since = None
        reply = yield from self._step()
        self.unread_since = monotonic()
        return reply

    def close(self) -> None:
        self.unread_since = None
        self._close()


def stream_of(transport: Transport, call: Call, number: int) -> RemoteStream:
    """For a call outside a session that has been answered with STREAM."""
    action, payload = call.action, codec.encode(number, codec.INLINE_LIMIT, call.action)

    def step() -> Steps[Reply]:
        # What on_exception returns is an item too, after which the worker is free.
        if call.stage is not HELD:
            return VALUE, None
        return (yield from transport.resume(call, NEXT, action, payload))

    stream = RemoteStream(step, lambda: transport.abandon(call))
    # Only asyncio servers need this. A WSGI server closes every response.
    if "asyncio" in sys.modules and native.current_hub() is None:
        _collector.watch(stream)
    return stream


class _StreamCollector:
    """Runs the garbage collector while a stream lies unread, since it may have been dropped.

    When a client leaves, Starlette drops the response's iterator inside a reference cycle. An idle
    server collects no garbage, so the worker would stay pinned for the stream's whole budget.
    """

    def __init__(self) -> None:
        self._streams: list[weakref.ref[RemoteStream]] = []
        self._lock = native.RLock()

    def watch(self, stream: RemoteStream) -> None:
        with self._lock:
            self._streams.append(weakref.ref(stream))
            if len(self._streams) == 1:
                native.start_new_thread(self._run, ())

    def _run(self) -> None:
        pause = _UNREAD
        while True:
            native.sleep(pause)
            with self._lock:
                self._streams = [each for each in self._streams if each() is not None]
                if not self._streams:
                    return
            pause, began = _UNREAD, monotonic()
            if self._has_unread_since(began - _UNREAD):
                gc.collect()
                pause = max(_UNREAD, (monotonic() - began) / _COLLECTING_SHARE)

    def _has_unread_since(self, moment: float) -> bool:
        times = [getattr(each(), "unread_since", None) for each in self._streams]
        return any(since is not None and since <= moment for since in times)


_collector = _StreamCollector()
os.register_at_fork(after_in_child=_collector.__init__)  # type: ignore[misc]


def unwrap(kind: int, value: Any) -> Any:
    """What a reply gives a blocking caller. That of STREAM has a RemoteStream for its value."""
    if kind == STREAM:
        stream = _pull(value)
        # Enter the `try`, so that closing it before the first item also frees the worker.
        next(stream)
        return stream
    if kind != FAILURE:
        return value
    try:
        raise value
    finally:
        # The traceback holds this frame, which must not hold the exception.
        del value


def unwrap_async(kind: int, value: Any) -> Any:
    return AsyncStream(value) if kind == STREAM else unwrap(kind, value)


def _pull(remote: RemoteStream) -> Generator[Any, None, Any]:
    try:
        yield None
        while True:
            kind, value = make_waiter().run(remote.step())
            if kind != ITEM:
                return unwrap(kind, value)
            yield value
    finally:
        remote.close()


class AsyncStream:
    """Not an async generator, which would keep its worker until the event loop finalized it."""

    def __init__(self, remote: RemoteStream) -> None:
        self._remote: RemoteStream | None = remote
        self._is_running = False

    def __aiter__(self) -> "AsyncStream":
        return self

    async def __anext__(self) -> Any:
        if self._is_running:
            raise RuntimeError("Another task is reading this stream. Read it from one at a time.")
        if self._remote is not None:
            kind, self._is_running = FAILURE, True
            try:
                kind, value = await AsyncWaiter().run(self._remote.step())
            finally:
                self._is_running = False
                if kind != ITEM:
                    self._close()
            if kind == ITEM:
                return value
            unwrap(kind, value)
        raise StopAsyncIteration

    async def aclose(self) -> None:
        if self._is_running:
            raise RuntimeError("Another task is reading this stream. Cancel that task instead.")
        self._close()

    def _close(self) -> None:
        remote, self._remote = self._remote, None
        if remote is not None:
            remote.close()

    __del__ = _close


# Sessions

# The sessions that this greenlet, thread or asyncio task has opened. Some may have ended.
_opened: ContextVar[tuple["Session", ...]] = ContextVar("gsyncinvoke_sessions", default=())


def is_in_session(transport: Transport) -> bool:
    return any(session.holds_worker_of(transport) for session in _opened.get())


class Session:
    """To the worker, a session is one long call, whose steps are the calls in the block."""

    def __init__(self, transport: Transport, call: Call) -> None:
        self._transport = transport
        self._call = call
        self._limit = call.settings.max_message_size
        self._is_in_block = False
        self._is_in_step = False

    def holds_worker_of(self, transport: Transport) -> bool:
        return self._transport is transport and self._is_in_block

    def open(self) -> Steps[Reply]:
        """The value of the reply is this session."""
        kind, value = yield from self._transport.perform(self._call)
        if self._call.stage is HELD:
            self._is_in_block = True
            _opened.set((*(each for each in _opened.get() if each._is_in_block), self))
            return VALUE, self
        if kind != FAILURE:
            # on_exception has answered for on_request, but there is no session to answer with.
            return FAILURE, InvokeError("on_request refused the session.", may_have_run=False)
        return kind, value

    def call(self, invocation: Invocation) -> Steps[Reply]:
        action, _, args, kwargs = invocation
        kind, value = yield from self._step(
            CALL, action, codec.encode((*invocation, ()), self._limit, action, [*args, kwargs])
        )
        if kind == STREAM:
            # The worker closes an unfinished stream when the session ends.
            stream = codec.encode(value, self._limit, action)
            value = RemoteStream(partial(self._step, NEXT, action, stream), lambda: None)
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
            steps = self._transport.resume(self._call, kind, action, payload)
            # An error's traceback may hold this frame, which must not keep the files open.
            del payload
            return (yield from steps)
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


class SessionBlock(Generic[T]):
    """The context manager of a session, for `with` or for `async with`."""

    def __init__(self, open_session: Callable[[Waiter], Steps[Reply]]) -> None:
        self._open_session = open_session
        self._session: Session | None = None

    def __enter__(self) -> T:
        waiter = make_waiter()
        session = self._session = unwrap(*waiter.run(self._open(waiter)))
        return cast(T, Proxy((_call_in_session, session)))

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        unwrap(*make_waiter().run(self._close(error)))

    async def __aenter__(self) -> Any:
        waiter = AsyncWaiter()
        session = self._session = unwrap(*await waiter.run(self._open(waiter)))
        return Proxy((lambda *call: AsyncCall(_call_in_async_session(*call)), session))

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        unwrap(*await AsyncWaiter().run(self._close(error)))

    def _open(self, waiter: Waiter) -> Steps[Reply]:
        if self._session is not None:
            raise ConfigError("This session has been entered already. Call session() again.")
        return self._open_session(waiter)

    def _close(self, error: BaseException | None) -> Steps[Reply]:
        assert self._session is not None
        return self._session.close(error)


def _call_in_session(invocation: Invocation, session: Session) -> Any:
    return unwrap(*make_waiter().run(session.call(invocation)))


async def _call_in_async_session(invocation: Invocation, session: Session) -> Any:
    return unwrap_async(*await AsyncWaiter().run(session.call(invocation)))
