"""What the Flask and Django integrations both need: this process's application, and its tests."""

import functools
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from .._core import context
from .._core.errors import ConfigError

DJANGO_SETTINGS_VARIABLE = "DJANGO_SETTINGS_MODULE"
# In the workers of a Django test run: its databases' names and its DEBUG, as JSON.
DJANGO_TEST_VARIABLE = "GSYNCINVOKE_DJANGO_TESTS"
_SETS_DJANGO_SETTINGS = re.compile(
    rf"""^[^#\n]*{DJANGO_SETTINGS_VARIABLE}["'](?:\s*,|\]\s*=)\s*["']([\w.]+)["']""", re.MULTILINE
)

# The modules that attach(), serving() or -A named.
named_modules: list[str] = []
# Whether this process has called serving().
has_served = False
# The last serving() runs tasks in whatever Flask application its workers have found.
runs_unchecked_tasks = False


@functools.cache
def load() -> Any:
    """As a web worker does. A factory runs once in each process."""
    from gunicorn.errors import AppImportError
    from gunicorn.util import import_app

    try:
        return import_app(context.application)
    except AppImportError as error:
        raise ConfigError(f"Cannot load {context.application}: {error}") from None


def file_of(word: str) -> str:
    """Where "mysite.asgi:application" or "manage.py" would be, from the working directory."""
    return word if word.endswith(".py") else f"{word.partition(':')[0].replace('.', os.sep)}.py"


def read_django_settings(script: str) -> str | None:
    """The settings that a file such as manage.py chooses. It is read, because it cannot be run."""
    try:
        source = Path(script).read_text(errors="replace")
    except OSError:
        return None
    modules = set(_SETS_DJANGO_SETTINGS.findall(source))
    # With several, it chooses by some rule of its own.
    return modules.pop() if len(modules) == 1 else None


def is_web_worker() -> bool:
    """If so, gunicorn has given it and the pools one application, and nothing need be compared."""
    return "gunicorn.arbiter" in sys.modules


def is_under_run() -> bool:
    """Whether this is the command of `gsyncinvoke run`, or a process that it has started."""
    return bool(os.environ.get(context.RUNTIME_VARIABLE)) and not context.supervised


def is_django_testing() -> bool:
    """Django's runner and pytest-django both leave this mark.

    Not mail.outbox, which a site that uses the locmem backend has too.
    """
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def check_queue_is_for_tests(url: str) -> None:
    """A task that a test stored in the real queue would later run against the real data, and the
    test's dispatcher would run real tasks against the test's data."""
    # That URL follows Django to its test database, which no other dispatcher serves.
    if url.startswith("django:"):
        return
    if is_under_run():
        raise ConfigError(
            "Under `gsyncinvoke run`, a test's tasks would run against the real database. Run "
            "the tests without it, and start the workers with `with gsyncinvoke.serving(MODULE):`."
        )
    _check_database_name(url)


@functools.cache
def _check_database_name(url: str) -> None:
    from sqlalchemy import make_url

    parsed = make_url(url)
    name = parsed.database or ""
    if parsed.get_backend_name() == "sqlite":
        path = Path(name).resolve()
        if any(path.is_relative_to(Path(top).resolve()) for top in (tempfile.gettempdir(), "/tmp")):
            return
    if not re.search("(?<![a-z])test", os.path.basename(name), re.IGNORECASE):
        raise ConfigError(
            f"A test used the TaskQueue in {name!r}, which may be the real one. For tests, give "
            "the queue a temporary file, or a database with 'test' in its name. If the test needs "
            "no tasks, pass run_tasks=False to serving()."
        )
