"""Functions that run in a worker."""

import functools
import inspect
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from .._core import context
from .._core.message import Invocation
from .proxies import AsyncCall

# Set on the wrapper. functools.wraps copies it to any decorator stacked above.
_ORIGINAL = "_gsyncinvoke_original"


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
