"""Integration: what travels with each call, and what surrounds it in the worker."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import FrozenInstanceError
from typing import Any

# A carried variable is known to every process by its pool's name and its place in the list.
_places: dict[ContextVar[Any], tuple[str, int]] = {}
_variables: dict[tuple[str, int], ContextVar[Any]] = {}


class Integration:
    """Subclass it, and put an instance in ``integrations=[...]``."""

    def capture(self) -> Any:
        """Runs in the caller. What it returns is pickled, and passed to `around`."""

    def around(self, value: Any) -> contextlib.AbstractContextManager[Any]:
        """Runs in the worker, and surrounds the call and its hooks. In a task or a batch, `value`
        is None.

        The context manager sees the call's exception, but cannot suppress it.
        """
        return contextlib.nullcontext()


class LibraryIntegration(Integration):
    """An integration of ours, which ``integrations=[...]`` names by its library."""

    library: str

    def prepare(self, *, inline: bool) -> None:
        """Runs where the calls will run, before each driver or task is built."""

    def combine(self, values: list[Any]) -> Any:
        """The value for `around` in a batch, from what its callers have captured."""

    def around_hook(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds the building of a driver or task with its start hook, and its stop hook."""
        return contextlib.nullcontext()

    def check_queue(self, url: str) -> None:
        """Raises ConfigError if this is a test run, and the queue at `url` may be the real one."""


class CarriedVariable(Integration):
    """Carries one ContextVar."""

    def __init__(self, variable: ContextVar[Any]) -> None:
        self.variable = variable

    def capture(self) -> tuple[Any] | None:
        # `get` without an argument would give the variable's default, and not say it is unset.
        value = self.variable.get(self)
        return None if value is self else (value,)

    def around(self, value: tuple[Any] | None) -> contextlib.AbstractContextManager[Any]:
        # Each call has a context of its own, so there is nothing to undo.
        if value is not None:
            self.variable.set(value[0])
        return contextlib.nullcontext()


Entry = str | ContextVar[Any] | Integration


def prepare(integrations: Sequence[Integration], *, inline: bool = False) -> None:
    for each in integrations:
        if isinstance(each, LibraryIntegration):
            each.prepare(inline=inline)


@contextlib.contextmanager
def around_hooks(integrations: Sequence[Integration]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in integrations:
            if isinstance(each, LibraryIntegration):
                stack.enter_context(each.around_hook())
        yield


def check_queue(integrations: Sequence[Integration], url: str) -> None:
    for each in integrations:
        if isinstance(each, LibraryIntegration):
            each.check_queue(url)


def combine(integrations: Sequence[Integration], carried: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """A batch has many callers, so it carries the context of none of them."""
    return tuple(
        each.combine([values[at] for values in carried if len(values) == len(integrations)])
        if isinstance(each, LibraryIntegration)
        else None
        for at, each in enumerate(integrations)
    )


def register_variables(pool: str, integrations: Sequence[Integration]) -> None:
    for index, each in enumerate(integrations):
        if isinstance(each, CarriedVariable):
            _places[each.variable] = pool, index
            _variables[pool, index] = each.variable


def reduce_variable(variable: ContextVar[Any]) -> tuple[Any, ...]:
    """A function that is sent by value takes along the globals that it reads."""
    if variable not in _places:
        raise TypeError(f"the ContextVar {variable.name!r} is in no pool's integrations")
    return _carried_variable, _places[variable]


def _carried_variable(pool: str, index: int) -> ContextVar[Any]:
    return _variables[pool, index]


def carried_variables(integrations: Sequence[Integration]) -> set[ContextVar[Any]]:
    return {each.variable for each in integrations if isinstance(each, CarriedVariable)}


class Surroundings:
    """The integrations' context managers for one piece of work, entered in the order given."""

    def __init__(self, integrations: Sequence[Integration], values: Sequence[Any] = ()) -> None:
        """With no `values`, each integration gets None."""
        self._pending: Iterator[tuple[Integration, Any]] = zip(
            integrations, values or [None] * len(integrations), strict=True
        )
        self._entered: list[contextlib.AbstractContextManager[Any]] = []

    def __enter__(self) -> None:
        try:
            for integration, value in self._pending:
                manager = integration.around(value)
                manager.__enter__()
                self._entered.append(manager)
        except BaseException as error:
            self.leave(error)
            raise

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.leave(error)

    def leave(self, error: BaseException | None) -> None:
        """Unlike ExitStack, this lets no manager suppress `error`."""
        while self._entered:
            try:
                self._entered.pop().__exit__(
                    None if error is None else type(error),
                    error,
                    None if error is None else error.__traceback__,
                )
            except BaseException as raised:
                # contextlib sets an attribute of the error, which a frozen dataclass refuses.
                is_frozen = isinstance(raised, FrozenInstanceError) and raised.__context__ is error
                if error is None or not is_frozen:
                    self.leave(raised)
                    raise
