"""Task: the user's code for one kind of batch work."""

import contextlib
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from .._core.driver import Worker
from .._core.errors import Error
from .._core.settings import check_seconds


class Task:
    """Subclass it, and register the subclass with a TaskQueue.

    Each worker, or each of its threads, has its own instance.
    The constructor's arguments are for tests.
    """

    #: How many worker processes run its items.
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
        """Any iterable of values that can be stored. All are stored before the first runs."""
        raise NotImplementedError

    def do(self, item: Any) -> object:
        """Work on one item. Returning ``False`` or raising fails the item; the task goes on."""
        raise NotImplementedError


class SlowDown(Error):
    """Raise it to say that the item had no effect, and that the task must wait.

    No item of the task starts for `seconds`. Then the item runs again, and no retry is used up.
    """

    __module__ = "gsyncinvoke.tasks"

    def __init__(self, seconds: float | str | timedelta) -> None:
        number = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        # A Retry-After header is text, and a wait that is computed from a clock may have passed.
        with contextlib.suppress(TypeError, ValueError):
            number = max(float(number), 0.0)
        check_seconds("SlowDown's argument", number, zero=True)
        super().__init__(seconds)
        self.seconds = float(number)


class ItemFailed(Error):
    """Raise it to fail the item with no retry, and with exactly this text."""

    __module__ = "gsyncinvoke.tasks"

    def __init__(self, text: str) -> None:
        super().__init__(text)
