"""Helpers for the tests of an application."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ._caller.inline import Inline
from ._caller.invoker import SyncInvoker, definition_of, redirected
from ._core.driver import Driver
from ._core.errors import ConfigError

__all__ = ["inline"]


@contextlib.contextmanager
def inline(invoker: SyncInvoker[Any], *, driver: Driver | None = None) -> Iterator[None]:
    """Run the pool's calls in this process, through the same hooks and the same pickling.

    Mocks and breakpoints work. No deadline is enforced. With `driver`, that instance serves the
    calls.
    """
    if not isinstance(invoker, SyncInvoker):
        raise ConfigError(f"inline() got {invoker!r}. Pass the SyncInvoker itself: inline(sync).")
    if not isinstance(driver, (Driver, type(None))):
        raise ConfigError(f"driver is {driver!r}. Pass an instance of a subclass of Driver.")
    transport = Inline(definition_of(invoker), driver)
    with contextlib.closing(transport), redirected(invoker, transport):
        yield
