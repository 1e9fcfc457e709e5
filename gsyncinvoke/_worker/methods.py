"""Building a driver, and telling which of its names a caller may invoke."""

import inspect
from collections.abc import Callable
from functools import partialmethod, singledispatchmethod
from typing import Any

from .._core.driver import Driver, Worker
from .._core.errors import ConfigError, quote

_HOOKS = frozenset(name for name in vars(Driver) if not name.startswith("_")) | {"request"}


def build_driver(factory: Callable[[], Any], worker: Worker) -> Driver:
    driver = factory()
    if not isinstance(driver, Driver):
        raise ConfigError(
            f"{quote(factory)} returned a {type(driver).__name__}. "
            "Make it return an instance of a subclass of gsyncinvoke.Driver."
        )
    if hasattr(type(driver), "request"):
        raise ConfigError(
            f"{type(driver).__name__}.request would hide the current call, which is "
            "self.request. Give it another name."
        )
    driver.on_worker_start(worker)
    return driver


def public_member(kind: type, action: str) -> object:
    """Looked up without running it, since it may be a property."""
    if action.startswith("_") or action in _HOOKS:
        return None
    # Not a name of the metaclass, such as `mro`.
    is_own = any(action in vars(base) for base in kind.__mro__)
    return inspect.getattr_static(kind, action) if is_own else None


def is_method(member: object) -> bool:
    return (callable(member) and hasattr(type(member), "__get__")) or isinstance(
        member, (classmethod, partialmethod, singledispatchmethod)
    )
