"""Job: a function that can be stored, and run later in a worker."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Job(Generic[P, R]):
    """What ``@tasks.job`` makes of a function. Calling it runs the function here, as before."""

    __name__: str

    def __init__(
        self, function: Callable[P, R], submit: Callable[["Job[P, R]", dict[str, Any]], int]
    ) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._submit = submit
        self._signature = inspect.signature(function)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> int:
        """Store a call with these arguments, and return its id."""
        return self._submit(self, self._to_params(args, kwargs))

    def _to_params(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Arguments are stored by name, so that a later version may reorder them."""
        params: dict[str, Any] = {}
        for name, value in self._signature.bind(*args, **kwargs).arguments.items():
            is_mapping = self._signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            params.update(value if is_mapping else {name: value})
        return params

    def _to_arguments(self, params: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The reverse of `_to_params`."""
        args, kwargs = [], {**params}
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                args.extend(kwargs.pop(name, ()))
            elif parameter.kind > parameter.VAR_POSITIONAL or name not in kwargs:
                break
            else:
                args.append(kwargs.pop(name))
        return args, kwargs

    def __reduce__(self) -> str:
        """As a function does, it travels by name."""
        return self._function.__qualname__

    def __repr__(self) -> str:
        return f"<Job {self.__name__}>"
