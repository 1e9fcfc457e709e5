"""The code for each library that ``integrations=[...]`` can name. It is imported on demand."""

import importlib
import re
from collections.abc import Iterable
from contextvars import ContextVar
from importlib.util import find_spec
from typing import NamedTuple

from .._core.errors import ConfigError, quote
from .._core.integration import CarriedVariable, Entry, Integration, LibraryIntegration


class _Library(NamedTuple):
    module: str
    package: str
    oldest: str


# Each has a module of that name here. `make matrix` runs the tests with these oldest versions.
_LIBRARIES = {
    "flask": _Library("flask", "Flask", "2.2"),
    "django": _Library("django", "Django", "4.2"),
    "sqlalchemy": _Library("sqlalchemy", "SQLAlchemy", "1.4.24"),
    "opentelemetry": _Library("opentelemetry.trace", "opentelemetry-api", "1.12"),
    "sentry": _Library("sentry_sdk", "sentry-sdk", "2.12"),
    "structlog": _Library("structlog", "structlog", "21.2"),
}

#: The libraries that some pool or queue of this process names.
in_use: set[str] = set()


def load_integrations(entries: Iterable[Entry]) -> tuple[Integration, ...]:
    """Check what a user passed as ``integrations=``."""
    unique: list[Entry] = []
    for entry in adding(entries):
        if (entry := entry.strip().lower() if isinstance(entry, str) else entry) not in unique:
            unique.append(entry)
    return tuple(map(_load, unique))


def adding(entries: Iterable[Entry], *names: str) -> list[Entry]:
    if isinstance(entries, (str, set, frozenset)) or not isinstance(entries, Iterable):
        raise ConfigError(f"integrations is {quote(entries)}. Pass a list, such as ['flask'].")
    return [*entries, *names]


def _load(entry: object) -> Integration:
    if isinstance(entry, Integration):
        return entry
    if isinstance(entry, ContextVar):
        return CarriedVariable(entry)
    if not isinstance(entry, str) or entry not in _LIBRARIES:
        raise ConfigError(
            f"integrations has {quote(entry)}. Pass a ContextVar, an instance of a subclass of "
            f"gsyncinvoke.Integration, or one of {', '.join(map(repr, _LIBRARIES))}."
        )
    if entry not in in_use:
        _check_installed(entry)
    created: LibraryIntegration = importlib.import_module(f".{entry}", __name__).create()
    created.library = entry
    in_use.add(entry)
    return created


def _check_installed(name: str) -> None:
    from importlib import metadata

    module, package, oldest = _LIBRARIES[name]
    if not (find_spec(module.partition(".")[0]) and find_spec(module)):
        raise ConfigError(
            f"integrations has {name!r}, which is not installed. Run: pip install {package}"
        )
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        return  # A copy in the application's own tree has no version to check.
    if _numbers(version) < _numbers(oldest):
        raise ConfigError(
            f"integrations has {name!r}, which needs {package} {oldest} or later, and this is "
            f"{package} {version}. Run: pip install '{package}>={oldest}'"
        )


def _numbers(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", version)]
