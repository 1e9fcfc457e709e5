"""What a caller calls: the stand-in for a driver, and the wrapper of an offloaded function."""

import functools
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from typing import Any

from .._core import context
from .._core.errors import ConfigError

# A message (see `codec`) before its integrations have run.
Invocation = tuple[str, Any, tuple[Any, ...], dict[str, Any]]

_REMEMBERED_ACTIONS = 256
_LONGEST_REMEMBERED = 256
# Set on the wrapper. functools.wraps copies it to any decorator stacked above.
_ORIGINAL = "_gsyncinvoke_original"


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

        if len(vars(self)) < _REMEMBERED_ACTIONS and len(action) < _LONGEST_REMEMBERED:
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


def make_offloaded(
    call: Callable[[Invocation, float], Any], fn: Callable[..., Any], timeout: float
) -> Callable[..., Any]:
    def offloaded(*args: Any, **kwargs: Any) -> Any:
        return _call(call, fn, args, kwargs, timeout)

    return _wrap(offloaded, fn)


def make_async_offloaded(
    call: Callable[[Invocation, float], Coroutine[Any, Any, Any]],
    fn: Callable[..., Any],
    timeout: float,
) -> Callable[..., Any]:
    # A real coroutine function, which is what frameworks look for.
    async def offloaded(*args: Any, **kwargs: Any) -> Any:
        result = _call(call, fn, args, kwargs, timeout)
        return result if _is_in_worker() else await result

    def offloaded_generator(*args: Any, **kwargs: Any) -> AsyncCall:
        return AsyncCall(offloaded(*args, **kwargs))

    return _wrap(offloaded_generator if inspect.isgeneratorfunction(fn) else offloaded, fn)


def _wrap(wrapper: Callable[..., Any], fn: Callable[..., Any]) -> Callable[..., Any]:
    setattr(functools.update_wrapper(wrapper, fn), _ORIGINAL, fn)
    return wrapper


def _is_in_worker() -> bool:
    return context.worker_of is not None


def _call(
    call: Callable[[Invocation, float], Any],
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    timeout: float,
) -> Any:
    if _is_in_worker():
        return fn(*args, **kwargs)
    action = getattr(fn, "__qualname__", type(fn).__qualname__)
    # A decorated function has lost its name to its wrapper, so cloudpickle would send it by value,
    # with a fresh copy of its module's globals each time. Send the name instead.
    module = getattr(fn, "__module__", None)
    found: Any = sys.modules.get(module) if module and module != "__main__" else None
    for name in action.split("."):
        found = getattr(found, name, None)
    target = f"{module}:{action}.{_ORIGINAL}" if getattr(found, _ORIGINAL, None) is fn else fn
    return call((action, target, args, kwargs), timeout)
