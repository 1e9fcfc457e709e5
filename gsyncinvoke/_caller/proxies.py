"""What `invoke` and `ainvoke` return."""

from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from typing import Any

from .._core.errors import ConfigError
from .._core.message import Invocation

_REMEMBERED_ACTIONS = 256


class Proxy:
    """Stands in for the driver. It has no names of its own, so none can hide the driver's."""

    def __init__(self, target: tuple[Callable[[Invocation, Any], Any], Any]) -> None:
        """The function that makes a call, and its second argument."""
        self.__target__ = target

    def __getattr__(self, action: str) -> Any:
        if action[:2] == "__" == action[-2:]:
            raise AttributeError(action)
        call, argument = self.__target__

        def method(*args: Any, **kwargs: Any) -> Any:
            return call((action, None, args, kwargs), argument)

        if len(vars(self)) < _REMEMBERED_ACTIONS:
            vars(self)[action] = method
        return method

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "__target__":
            raise AttributeError(f"{name!r} cannot be set from here. Call a method that sets it.")
        vars(self)[name] = value

    def __dir__(self) -> list[str]:
        return []

    def __reduce__(self) -> tuple[Any, ...]:
        return Proxy, (self.__target__,)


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
