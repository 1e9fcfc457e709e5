"""What `invoke` and `ainvoke` return."""

from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from typing import Any

from .._core.errors import ConfigError
from .._core.message import Invocation


class Proxy:
    """Stands in for the driver. It has no names of its own, so none can hide the driver's."""

    __slots__ = ("__target",)

    def __init__(self, target: tuple[Callable[[Invocation, Any], Any], Any]) -> None:
        """The function that makes a call, and its second argument."""
        self.__target = target

    def __getattribute__(self, action: str) -> Any:
        if action[:2] == "__" == action[-2:]:
            return object.__getattribute__(self, action)
        call, argument = object.__getattribute__(self, "_Proxy__target")
        return lambda *args, **kwargs: call((action, None, args, kwargs), argument)


class AsyncCall(Coroutine[Any, Any, Any]):
    """A coroutine that `async for` also accepts, since only the worker knows a generator."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine
        self._stream: Any = None

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        if self._stream is None:
            stream = await self._coroutine
            if not hasattr(stream, "__anext__"):
                raise ConfigError(
                    f"The method has run, and returned a {type(stream).__name__}. It is not a "
                    "generator, so use `await` in place of `async for`."
                )
            self._stream = stream
        return await self._stream.__anext__()

    async def aclose(self) -> None:
        self._coroutine.close()
        if self._stream is not None:
            await self._stream.aclose()
