"""Finding the pools and task queues that importing the user's modules makes."""

import importlib
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from . import frameworks
from .errors import ConfigError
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


def discover(
    modules: Iterable[str], on_found: Callable[[Definition], None] = lambda _: None
) -> list[Definition]:
    """Import `modules`, and the rest of the application if `frameworks` finds that it must."""
    # Each with the name of the module that made it.
    found: list[tuple[Definition, str | None]] = []
    _listeners.extend((lambda each: found.append((each, _importing_module())), on_found))
    try:
        frameworks.before_import(modules := list(modules))
        for module in modules:
            try:
                _import(module)
                continue
            except Exception as error:
                if not frameworks.needs_django(error):
                    raise
            # A module that failed will run again, and make its pools again.
            found[:] = [each for each in found if each[1] in sys.modules]
            frameworks.set_up_django()
            _import(module)
        frameworks.import_rest(has_found=bool(found))
    finally:
        del _listeners[-2:]
    return [definition for definition, _ in found]


def _importing_module() -> str | None:
    frame = sys._getframe()
    while frame.f_code.co_name != "<module>" and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_globals.get("__name__")


def _import(module: str) -> None:
    try:
        __import__(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(
            f"There is no module {module!r} in {os.getcwd()} or on Python's path. Name it as for "
            "import, without '.py', and start in the directory that holds it."
        ) from None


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
                f"{module!r} is not the name of a module. Give it as for import, in a string: "
                "'drivers' or 'myapp.drivers'."
            )
        names.append(name)
    return names
