"""Importing the user's code, with a framework's help where it needs that.

An application that has pools after a plain import, and uses neither "flask" nor "django", is not
loaded any further.
"""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from itertools import pairwise

from .._core import context, discovery
from .._core.discovery import Definition, PoolDefinition
from .._core.errors import ConfigError
from . import application, in_use


def discover(
    modules: Iterable[str],
    on_found: Callable[[Definition], None] = lambda _: None,
    *,
    is_wanted: Callable[[Definition], bool] = lambda _: False,
) -> list[Definition]:
    """The pools and queues that importing `modules`, and if need be the application, makes.

    A worker needs only one of them, which `is_wanted` recognises.
    """
    application.named_modules[:] = modules
    if application.DJANGO_TEST_VARIABLE in os.environ:
        from . import django_tests

        django_tests.redirect()
    # Each with the name of the module that made it.
    found: list[tuple[Definition, str | None]] = []

    def note(definition: Definition) -> None:
        found.append((definition, _importing_module()))
        on_found(definition)

    with discovery.listening(note):
        for module in application.named_modules:
            if not _import_unless_django_is_needed(module):
                from . import django_project

                # A module that failed will run again, and make its pools again.
                found[:] = [each for each in found if each[1] in sys.modules]
                django_project.set_up()
                _import(module)
        wanted = next((each for each, _ in found if is_wanted(each)), None)
        _import_rest(wanted, has_found=bool(found))
    return [definition for definition, _ in found]


def _importing_module() -> str | None:
    frame = sys._getframe()
    # Django's task backend makes its queue once, whichever import was the first to need it.
    while frame.f_code.co_name != "<module>" and frame.f_back is not None:
        if frame.f_globals.get("__name__") == "gsyncinvoke.django":
            break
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


def _import_unless_django_is_needed(module: str) -> bool:
    try:
        _import(module)
    except Exception as error:
        if type(error).__module__ != "django.core.exceptions":
            raise
        from . import django_project

        if not django_project.is_cured_by_set_up(error):
            raise
        return False
    return True


def _import_rest(wanted: Definition | None, *, has_found: bool) -> None:
    """Pools may be made in modules that only a factory or a URLconf imports."""

    def needs_flask() -> bool:
        if wanted is None:
            return "flask" in in_use
        # Now, and not at the driver's start, so that a preloaded pool's workers share it.
        own = wanted.integrations if isinstance(wanted, PoolDefinition) else ()
        return any(getattr(each, "library", "") == "flask" for each in own)

    def needs_django() -> bool:
        return "django" in in_use or (has_found and wanted is None and _uses_our_task_backend())

    if has_found and not (needs_flask() or needs_django()):
        return
    served = context.application and context.application.partition(":")[0].strip()
    # Whoever names other modules, and no framework, has said where the pools are.
    if served and (has_found or served in application.named_modules):
        application.load()
    if needs_flask() or (not has_found and not served and "flask" in sys.modules):
        from . import flask

        flask.load_app()
    may_be_django = "django" in sys.modules or (os.path.isfile("manage.py") and find_spec("django"))
    if needs_django() or (not has_found and may_be_django):
        from . import django_project

        django_project.load(is_required="django" in in_use)


def _uses_our_task_backend() -> bool:
    served = application.file_of(context.application or "")
    if "django.conf" not in sys.modules and not application.read_django_settings(served):
        return False
    from . import django_project

    return django_project.uses_our_task_backend()


def default_modules() -> tuple[str, ...]:
    """For a command that names none. A Django project says where its pools and queues are."""
    if find_spec("django") is None:
        return ()
    variable = os.environ.get(application.DJANGO_SETTINGS_VARIABLE)
    # `discover` loads the project when importing this has made nothing.
    return ("django",) if variable or application.read_django_settings("manage.py") else ()


def find_factory(modules: Iterable[str]) -> str | None:
    """Among what serving() or -A got, a call such as "shop:create_app('test')"."""
    return next((each.strip() for each in modules if "(" in each.partition(":")[2]), None)


def environment_for_tests(*, names_application: bool, run_tasks: bool) -> dict[str, str]:
    """What tells the workers of serving() that this process is running tests."""
    variables: dict[str, str] = {}
    if "flask" in sys.modules:
        from . import flask

        variables |= flask.environment_for_tests()
    application.has_served = True
    application.runs_unchecked_tasks = run_tasks and not (variables or names_application)
    if application.is_django_testing():
        from . import django_tests

        variables |= django_tests.environment()
    return variables


def environment_of_command(command: Sequence[str]) -> dict[str, str]:
    """What gives the workers of `run` the application that its command names."""
    words = [word for each in command for word in _split_option(each)]
    programs = {os.path.basename(word) for word in words}
    options, variables = {}, {}
    if "flask" in programs:
        options = {"--app": "FLASK_APP", "-A": "FLASK_APP"}
    elif programs & {"manage.py", "django-admin", "django"}:
        options = {"--settings": application.DJANGO_SETTINGS_VARIABLE}
    if not os.environ.get(application.DJANGO_SETTINGS_VARIABLE):
        # manage.py and asgi.py often choose different settings, and only one of them will run.
        for word in words:
            if settings := application.read_django_settings(application.file_of(word)):
                variables[application.DJANGO_SETTINGS_VARIABLE] = settings
                break
    return variables | {options[name]: value for name, value in pairwise(words) if name in options}


def _split_option(word: str) -> list[str]:
    if word.startswith("-A") and word != "-A":
        return ["-A", word[2:]]
    return word.split("=", 1) if word.startswith("--") else [word]
