"""Functions that run in a worker."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._core import context

if TYPE_CHECKING:
    from .invoker import SyncInvoker

# Set on the wrapper. functools.wraps copies it to any decorator stacked above.
_ORIGINAL = "_gsyncinvoke_original"


def make_offloaded(
    invoker: "SyncInvoker[Any]", fn: Callable[..., Any], timeout: float
) -> Callable[..., Any]:
    action = getattr(fn, "__qualname__", type(fn).__qualname__)

    @functools.wraps(fn)
    def offloaded(*args: Any, **kwargs: Any) -> Any:
        return _call(invoker, action, fn, args, kwargs, timeout)

    setattr(offloaded, _ORIGINAL, fn)
    return offloaded


def _call(
    invoker: "SyncInvoker[Any]",
    action: str,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    timeout: float,
) -> Any:
    if context.worker_of is not None:
        return fn(*args, **kwargs)
    # A decorated function has lost its name to its wrapper, so cloudpickle would send it by value,
    # with a fresh copy of its module's globals each time. Send the name instead.
    module = getattr(fn, "__module__", None)
    found: Any = sys.modules.get(module) if module and module != "__main__" else None
    for name in action.split("."):
        found = getattr(found, name, None)
    target = f"{module}:{action}.{_ORIGINAL}" if getattr(found, _ORIGINAL, None) is fn else fn
    return invoker._call((action, target, args, kwargs), timeout)
