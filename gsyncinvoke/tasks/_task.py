"""Task: the user's code for one kind of batch work."""

import inspect
from collections.abc import Iterable
from typing import Any

from .._core.driver import Worker
from .._core.errors import ConfigError
from .._core.settings import MAX_WORKERS, check_count, check_seconds
from ._model import Options


class Task:
    """Subclass it, and register the subclass with a TaskQueue.

    Each of the task's workers has its own instance. The constructor's arguments are for tests.
    """

    #: How many items run at once, each in a worker process.
    concurrency: int = 1
    #: Seconds for one item.
    item_timeout: float = 60.0
    #: Whether an item that a crash leaves in doubt is run again.
    idempotent: bool = False

    id: int
    params: Any
    owner: str | None

    def __init__(self, params: Any = None, *, owner: str | None = None, id: int = 0) -> None:
        # In a worker they are set already.
        given = {"id": id, "params": {} if params is None else params, "owner": owner}
        for name, value in given.items():
            vars(self).setdefault(name, value)

    def on_worker_start(self, worker: Worker) -> None:
        """Open connections here."""

    def on_worker_stop(self) -> None:
        """Close connections here."""

    def items(self) -> Iterable[Any]:
        """Any iterable of JSON values. All are stored before the first runs."""
        raise NotImplementedError

    def do(self, item: Any) -> object:
        """Work on one item. Returning ``False`` or raising fails the item; the task goes on."""
        raise NotImplementedError


def options_of(kind: type[Task]) -> Options:
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise ConfigError(f"{kind!r} is not a task. Subclass gsyncinvoke.tasks.Task.")
    name = kind.__name__
    if kind.items is Task.items or kind.do is Task.do:
        raise ConfigError(f"{name} is incomplete. Define both items(self) and do(self, item).")
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(check(kind.do) for check in lazy):
        raise ConfigError(f"{name}.do would never run. Write it with no `async` and no `yield`.")
    check_count(f"{name}.concurrency", kind.concurrency, 1, MAX_WORKERS)
    check_seconds(f"{name}.item_timeout", kind.item_timeout)
    if not isinstance(kind.idempotent, bool):
        raise ConfigError(f"{name}.idempotent is {kind.idempotent!r}. Set it to True or False.")
    return Options(kind.concurrency, kind.item_timeout, kind.idempotent)
