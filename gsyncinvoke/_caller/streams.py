"""The iterators that a caller gets from a generator method or function."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from .._protocol.frames import FAILURE, ITEM, STREAM
from .transport import Reply
from .waiters import Steps, make_waiter


class Source(NamedTuple):
    """A stream in a worker. `step` answers ITEM, or else ends the stream."""

    step: Callable[[], Steps[Reply]]
    close: Callable[[], None]


def unwrap(kind: int, value: Any) -> Any:
    """What a reply gives a blocking caller. That of STREAM has a Source for its value."""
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


def _pull(source: Source) -> Generator[Any, None, Any]:
    try:
        yield None
        while True:
            kind, value = make_waiter().run(source.step())
            if kind != ITEM:
                return unwrap(kind, value)
            yield value
    finally:
        source.close()


class AsyncStream:
    """Not an async generator, which would keep its worker until the event loop finalized it."""

    def __init__(self, source: Source) -> None:
        self._source: Source | None = source
        self._is_running = False

    def __aiter__(self) -> "AsyncStream":
        return self

    async def __anext__(self) -> Any:
        from .async_waiter import AsyncWaiter

        if self._is_running:
            raise RuntimeError("Another task is reading this stream. Read it from one at a time.")
        if self._source is not None:
            kind, self._is_running = FAILURE, True
            try:
                kind, value = await AsyncWaiter().run(self._source.step())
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
        source, self._source = self._source, None
        if source is not None:
            source.close()

    __del__ = _close
