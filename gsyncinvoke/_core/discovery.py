"""The definitions of pools and services, which are announced as the user's modules make them."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .errors import ConfigError, quote
from .integration import Integration
from .settings import Settings


@dataclass(frozen=True)
class PoolDefinition:
    """A pool's settings, and those of its arguments that are the user's own objects."""

    settings: Settings
    factory: Callable[[], Any]
    integrations: tuple[Integration, ...] = ()
    reset_on: tuple[type[BaseException], ...] = ()


@dataclass(frozen=True)
class ServiceDefinition:
    """A process for the supervisor to keep running, which imports no user code."""

    name: str
    identity: str  # unique within a server
    entry: str  # "module:function", whose first argument is the result of `configure`
    configure: Callable[[], dict[str, Any]]
    source: object


Definition = PoolDefinition | ServiceDefinition

_listeners: list[Callable[[Definition], None]] = []


def announce(definition: Definition) -> None:
    for listener in _listeners:
        listener(definition)


@contextlib.contextmanager
def listening(listener: Callable[[Definition], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def resolve(entry: str) -> Any:
    """The object that "module:qualified.name" names."""
    module, _, path = entry.partition(":")
    found: Any = importlib.import_module(module)
    for name in path.split("."):
        found = getattr(found, name)
    return found


def check_modules(modules: tuple[object, ...]) -> list[str]:
    names = []
    for module in modules:
        if module == "__main__":
            raise ConfigError(
                "Workers cannot import '__main__'. Name the script as a module, such as 'app' "
                "for app.py, and keep its start-up under `if __name__ == '__main__':`."
            )
        # As gunicorn has it, "app:app" is the module app.
        name = module.partition(":")[0].strip() if isinstance(module, str) else ""
        if not name or "/" in name or name.startswith("."):
            raise ConfigError(
                f"{quote(module)} is not the name of a module. Give it as for import, in a string: "
                "'drivers' or 'myapp.drivers'."
            )
        names.append(name)
    return names
