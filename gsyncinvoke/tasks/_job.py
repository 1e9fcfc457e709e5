"""Job: a function that can be stored, and run later in a worker.

Its arguments are stored as a dict by name, so that a later version may reorder them. Where names
would not give the same call again, they are stored as they were passed: ``[args, kwargs]``.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
Arguments = tuple[list[Any], dict[str, Any]]

_ANY_CALL = inspect.signature(lambda *args, **kwargs: None)


class _Submitter(Generic[P]):
    """A job with options for its next submits."""

    def __init__(self, job: "Job[P, Any]", options: dict[str, Any]) -> None:
        self._job, self._options = job, options

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> int:
        """Store a call with these arguments, and return its id."""
        return self._job._submit(self._job, self._job._to_params(args, kwargs), **self._options)


class Job(Generic[P, R]):
    """What ``@tasks.job`` makes of a function. Calling it runs the function here, as before."""

    __name__: str
    __qualname__: str

    def __init__(
        self,
        function: Callable[P, R],
        name: str,
        submit: Callable[..., int],
        check_queue: Callable[[str], None],
    ) -> None:
        functools.update_wrapper(self, function)
        self._function, self._name = function, name
        self._submit, self._check_queue = submit, check_queue
        # The names come from the innermost function, but a decorator may supply or take arguments.
        self._signature = self._takes = inspect.signature(function)
        self._is_wrapped = hasattr(function, "__wrapped__")
        if self._is_wrapped:
            try:
                self._takes = inspect.signature(function, follow_wrapped=False)
            except ValueError:
                self._takes = _ANY_CALL
        self._names_suffice = not self._is_wrapped and all(
            each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
            for each in self._signature.parameters.values()
        )
        # For the commonest call, which `bind` would make a good deal slower.
        given = self._signature.parameters
        is_plain = all(each.kind is each.POSITIONAL_OR_KEYWORD for each in given.values())
        self._positions = list(given) if is_plain and self._names_suffice else []

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> int:
        """Store a call with these arguments, and return its id."""
        return self._submit(self, self._to_params(args, kwargs))

    def using(
        self,
        *,
        owner: str | None = None,
        key: str | None = None,
        run_at: datetime | timedelta | None = None,
        priority: int = 0,
        connection: object = None,
        lock: str | None = None,
        queue: str | None = None,
    ) -> _Submitter[P]:
        """An object whose ``submit`` has these options of `TaskQueue.submit`, or another queue."""
        labels = {"owner": owner, "key": key, "lock": lock, "queue": queue}
        options = {"run_at": run_at, "priority": priority, "connection": connection}
        if queue is not None:
            self._check_queue(queue)
        return _Submitter(self, labels | options)

    def _to_params(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises TypeError if the function does not take these arguments."""
        if len(args) == len(self._positions) > 0 and not kwargs:
            return dict(zip(self._positions, args, strict=True))
        bound = self._takes.bind(*args, **kwargs).arguments
        if self._names_suffice:
            return bound
        # Beside a decorator that supplies arguments, a position does not tell its name.
        bind = self._signature.bind if args else self._signature.bind_partial
        with contextlib.suppress(TypeError):
            params: dict[str, Any] = {}
            for name, value in bind(*args, **kwargs).arguments.items():
                is_mapping = self._signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
                params.update(value if is_mapping else {name: value})
            again = self._to_arguments(params)
            if self._takes.bind(*again[0], **again[1]).arguments == bound:
                return params
        return [args, kwargs]

    def _to_arguments(self, params: Any) -> Arguments:
        """The reverse of `_to_params`. Raises TypeError for what cannot be arguments."""
        match params:
            case [list() | tuple() as given, dict() as named]:
                return list(given), named
        args, kwargs = [], {**params}
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                args.extend(kwargs.pop(name, ()))
            elif parameter.kind > parameter.VAR_POSITIONAL or name not in kwargs:
                break
            else:
                args.append(kwargs.pop(name))
        return args, kwargs

    def _check_params(self, params: Any) -> None:
        """For parameters that did not come from `_to_params`. Raises TypeError."""
        args, kwargs = self._to_arguments(params)
        self._takes.bind(*args, **kwargs)
        for name, parameter in self._signature.parameters.items():
            is_spread = parameter.kind is parameter.VAR_POSITIONAL and name not in kwargs
            if is_spread and isinstance(params, dict) and isinstance(params.get(name), (str, dict)):
                raise TypeError(f"{name} must be a list")

    def __reduce__(self) -> str:
        """As a function does, it travels by name."""
        return self._function.__qualname__

    def __repr__(self) -> str:
        return f"<Job {self._name}>"
