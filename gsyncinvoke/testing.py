"""Helpers for the tests of an application."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ._caller.invoker import SyncInvoker
from ._core.errors import ConfigError
from ._inline import Inline

__all__ = ["inline"]


@contextlib.contextmanager
def inline(invoker: SyncInvoker[Any]) -> Iterator[None]:
    """Run the pool's calls in this process, through the same hooks and the same pickling.

    Mocks and breakpoints work. No deadline is enforced.
    """
    if not isinstance(invoker, SyncInvoker):
        raise ConfigError(f"inline() got {invoker!r}. Pass the SyncInvoker itself: inline(sync).")
    transport = Inline(invoker._definition)
    outer = invoker._transport if isinstance(invoker._transport, Inline) else None
    invoker._transport = transport
    try:
        yield
    finally:
        invoker._transport = outer
        transport.close()
