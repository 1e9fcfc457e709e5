"""When a framework must help to load the user's code, and what a launcher passes on for that.

An application that has pools after a plain import, and names neither "flask" nor "django", is not
loaded any further. The frameworks' own parts are in `_integrations`, and are imported on demand.
"""

import functools
import importlib
import os
import sys
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

from . import context
from .errors import ConfigError

# In the workers of a Django test run: the names of its databases, as JSON.
DJANGO_TEST_VARIABLE = "GSYNCINVOKE_DJANGO_TESTS"

# The modules that attach(), serving() or -A named.
named_modules: list[str] = []
# Whether this process has called serving().
has_served = False
# The last serving() runs tasks in whatever Flask application its workers have found.
runs_unchecked_tasks = False


def before_import(modules: list[str]) -> None:
    named_modules[:] = modules
    if DJANGO_TEST_VARIABLE in os.environ:
        _part("django_tests").redirect()


def needs_django(error: Exception) -> bool:
    """Whether an import failed only because Django was not set up."""
    is_djangos = type(error).__module__ == "django.core.exceptions"
    return is_djangos and bool(_part("django_project").is_cured_by_set_up(error))


def set_up_django() -> None:
    _part("django_project").set_up()


def import_rest(*, has_found: bool) -> None:
    """Pools may be made in modules that only a factory or a URLconf imports."""
    if has_found and not (_is_named("flask") or _is_named("django")):
        return
    # Whoever names other modules, and no framework, has said where the pools are.
    if context.application and (has_found or _module_of(context.application) in named_modules):
        load_application()
    if _is_named("flask") or (not has_found and not context.application and "flask" in sys.modules):
        _part("flask_app").load()
    may_be_django = "django" in sys.modules or (os.path.isfile("manage.py") and find_spec("django"))
    if _is_named("django") or (not has_found and may_be_django):
        _part("django_project").load(is_required=_is_named("django"))


@functools.cache
def load_application() -> Any:
    """As a web worker does. A factory runs once in each process."""
    from gunicorn.errors import AppImportError
    from gunicorn.util import import_app

    try:
        return import_app(context.application)
    except AppImportError as error:
        raise ConfigError(f"Cannot load {context.application}: {error}") from None


def find_factory(modules: Iterable[str]) -> str | None:
    """Among what serving() or -A got, a call such as "shop:create_app('test')"."""
    return next((each.strip() for each in modules if "(" in each.partition(":")[2]), None)


def is_web_worker() -> bool:
    """If so, gunicorn has given it and the pools one application, and nothing need be compared."""
    return "gunicorn.arbiter" in sys.modules


def is_django_testing() -> bool:
    """Django's runner and pytest-django both leave this mark.

    Not mail.outbox, which a site that uses the locmem backend has too.
    """
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def environment_for_tests(*, names_application: bool, run_tasks: bool) -> dict[str, str]:
    """What tells the workers of serving() that this process is running tests."""
    global has_served, runs_unchecked_tasks
    flask: dict[str, str] = _part("flask_tests").environment() if "flask" in sys.modules else {}
    has_served = True
    runs_unchecked_tasks = run_tasks and not (flask or names_application)
    return flask | (_part("django_tests").environment() if is_django_testing() else {})


def environment_of_command(command: Sequence[str]) -> dict[str, str]:
    """What gives the workers of `run` the application that its command names."""
    words = [word for each in command for word in _split_option(each)]
    programs = {os.path.basename(word) for word in words}
    variables = {}
    if "flask" in programs:
        variables = {"--app": "FLASK_APP", "-A": "FLASK_APP"}
    elif programs & {"manage.py", "django-admin", "django"}:
        variables = {"--settings": "DJANGO_SETTINGS_MODULE"}
    return {variables[option]: value for option, value in pairwise(words) if option in variables}


def _split_option(word: str) -> list[str]:
    if word.startswith("-A") and word != "-A":
        return ["-A", word[2:]]
    return word.split("=", 1) if word.startswith("--") else [word]


def _module_of(application: str) -> str:
    return application.partition(":")[0].strip()


def _is_named(integration: str) -> bool:
    """Whether some pool or queue has it in its integrations, which is what imports this module."""
    return f"gsyncinvoke._integrations.{integration}" in sys.modules


def _part(name: str) -> Any:
    return importlib.import_module(f"gsyncinvoke._integrations.{name}")
