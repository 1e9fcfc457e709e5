"""Helpers for the tests of an application."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, overload

from ._caller.inline import Inline, _no_event_loop
from ._caller.invoker import SyncInvoker, definition_of, redirected
from ._core.driver import Driver
from ._core.errors import ConfigError, quote

if TYPE_CHECKING:
    from .tasks import TaskQueue
    from .tasks._inline import InlineQueue

__all__ = ["inline"]


@overload
def inline(
    invoker: SyncInvoker[Any], *, driver: Driver | None = None
) -> "contextlib._GeneratorContextManager[None]": ...
@overload
def inline(
    invoker: "TaskQueue", *, run: bool = True
) -> "contextlib._GeneratorContextManager[InlineQueue]": ...
@contextlib.contextmanager
def inline(invoker: Any, *, driver: Driver | None = None, run: bool = True) -> Iterator[Any]:
    """Run a pool's calls, or a queue's tasks and jobs, in this process.

    Mocks and breakpoints work. No deadline is enforced, and no delay is waited for.

    For a pool, the instance `driver` serves the calls if it is given. A queue gets a private, empty
    store, and a submit that is due runs before it returns. With ``run=False`` it is only stored,
    until the ``drain()`` of the object that the ``with`` gives.
    """
    tasks = sys.modules.get("gsyncinvoke.tasks")
    if tasks and isinstance(invoker, tasks.TaskQueue) and driver is None and isinstance(run, bool):
        from .tasks._inline import run_inline

        with run_inline(invoker, run, _no_event_loop) as queue:
            yield queue
        return
    if not isinstance(invoker, SyncInvoker) or run is not True:
        raise ConfigError(
            f"inline() got {quote(invoker)}. Pass the SyncInvoker itself, as in inline(sync) or "
            "inline(sync, driver=...), or the TaskQueue: inline(tasks) or inline(tasks, run=False)."
        )
    if not isinstance(driver, (Driver, type(None))):
        raise ConfigError(f"driver is {quote(driver)}. Pass an instance of a subclass of Driver.")
    transport = Inline(definition_of(invoker), driver)
    with contextlib.closing(transport), redirected(invoker, transport):
        yield
