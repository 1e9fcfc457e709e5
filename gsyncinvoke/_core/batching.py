"""`batched`: a method that serves several callers in one run."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from .errors import ConfigError, quote
from .settings import check_count, check_seconds
from .text import type_name

D = TypeVar("D")
T = TypeVar("T")
R = TypeVar("R")

# Set on the method. functools.wraps copies it to any decorator stacked above.
_MARK = "_gsyncinvoke_batching"


class Batching(NamedTuple):
    """The arguments of `batched`."""

    max_size: int
    max_wait: float


class Inputs(list[Any]):
    """The argument of a batched method when it runs for a whole batch."""


class Results(list[Any]):
    """What a batched method has returned for a whole batch: one result for each input."""


def batched(
    max_size: int, max_wait: float = 0.0
) -> Callable[[Callable[[D, list[T]], Iterable[R | Exception]]], Callable[[D, T], R]]:
    """Let one run of a driver's method serve up to `max_size` callers that wait for it.

    The method takes a list of inputs, and returns one result for each. An exception instance among
    the results is raised to its caller alone. Each caller passes one input and gets one result.
    A call is delayed for up to `max_wait` seconds to fill a batch.
    """
    if callable(max_size):
        raise ConfigError("batched needs a size. Write @gsyncinvoke.batched(max_size=16).")
    check_count("max_size", max_size, 1)
    check_seconds("max_wait", max_wait, zero=True)

    def decorate(method: Callable[..., Any]) -> Any:
        _check_method(method)

        @functools.wraps(method)
        def run(self: Any, *args: Any, **kwargs: Any) -> Any:
            value = only_input(method.__name__, args, kwargs)
            inputs = value if type(value) is Inputs else [value]
            results = _check_results(method.__name__, method(self, list(inputs)), len(inputs))
            if type(value) is Inputs:
                return results
            if isinstance(results[0], Exception):
                raise results[0]
            return results[0]

        setattr(run, _MARK, (run, Batching(max_size, max_wait)))
        return run

    return decorate


def batched_methods(kind: type) -> dict[str, Batching]:
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    found = {}
    for name, member in members.items():
        if inspect.isfunction(member) and _MARK in vars(member):
            wrapper, found[name] = vars(member)[_MARK]
            if wrapper is not member:
                # That decorator would see every caller's input and result as those of one call.
                raise ConfigError(
                    f"{kind.__name__}.{name} has a decorator above @batched. Put @batched first."
                )
    return found


def only_input(action: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if len(args) + len(kwargs) != 1:
        raise TypeError(
            f"{action!r} is batched, so a call passes exactly one input, not "
            f"{len(args) + len(kwargs)}. Put several values in a tuple or a dict."
        )
    return args[0] if args else next(iter(kwargs.values()))


def _check_method(method: Any) -> None:
    lazy = (inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    try:
        if inspect.isfunction(method) and not any(check(method) for check in lazy):
            inspect.signature(method).bind("self", "inputs")
            return
    except TypeError:
        pass
    raise ConfigError(
        f"{quote(getattr(method, '__name__', method))} cannot be batched. Write it as a plain "
        "method that takes one list: def embed(self, texts)."
    )


def _check_results(action: str, returned: Any, count: int) -> Results:
    # An array has a row for each input. Text, dicts and data frames only look as if they had.
    is_iterable = isinstance(returned, Iterable) and not hasattr(returned, "columns")
    if is_iterable and not isinstance(returned, (str, bytes, Mapping, Set)):
        # An iterator may never end.
        if len(results := Results(islice(returned, count + 1))) == count:
            return results
        what = f"{len(results)} results" if len(results) < count else "too many results"
    else:
        what = f"a {type_name(type(returned))}"
    raise ConfigError(
        f"{action!r} returned {what} for {count} inputs. Return a list with one result for each."
    )
