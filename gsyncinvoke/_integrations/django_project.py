"""Finding a Django project's settings, and loading it."""

import contextlib
import functools
import importlib
import logging
import os
import sysconfig

import django
from django.apps import apps
from django.conf import ENVIRONMENT_VARIABLE, settings
from django.core.exceptions import AppRegistryNotReady, ImproperlyConfigured
from django.db import connections
from django.utils.module_loading import module_has_submodule

from .._core import context
from .._core.errors import ConfigError
from . import application

_INSTALLED = tuple(sysconfig.get_path(each) for each in ("purelib", "platlib"))

#: Whether a queue wants each installed application's `tasks` module.
has_task_modules = False
#: Whether `load` has run. A dispatcher knows the jobs that were registered until then.
is_loaded = False


def set_up() -> None:
    """As the server does, or else as manage.py does."""
    if not apps.ready and context.application is not None:
        application.load()
    if apps.ready:
        return
    if not settings.configured and not os.environ.get(ENVIRONMENT_VARIABLE):
        if (module := application.read_django_settings("manage.py")) is None:
            raise ConfigError(
                f"Django's settings are not known, and no manage.py in {os.getcwd()} names them. "
                f"Set {ENVIRONMENT_VARIABLE}=mysite.settings, or start beside manage.py."
            )
        os.environ[ENVIRONMENT_VARIABLE] = module
    django.setup()


def is_cured_by_set_up(error: Exception) -> bool:
    is_early = isinstance(error, AppRegistryNotReady) or (
        isinstance(error, ImproperlyConfigured) and not settings.configured
    )
    return is_early and not apps.loading


def load(*, is_required: bool) -> None:
    """Import what a first request would: the applications, and the URLconf with its views."""
    global is_loaded
    is_known = apps.ready or os.environ.get(ENVIRONMENT_VARIABLE)
    if is_required or is_known or application.read_django_settings("manage.py"):
        set_up()
        _make_task_backends()
        if urls := getattr(settings, "ROOT_URLCONF", None):
            importlib.import_module(urls)
        import_task_modules()
        is_loaded = True
        # Workers may be forked from this process, and must not share what the import has opened.
        connections.close_all()


def uses_our_task_backend() -> bool:
    """Decided from the settings alone, so that no other project is loaded any further."""
    if settings.configured:
        return bool(_task_backends(settings))
    served = application.file_of(context.application or "")
    module = os.environ.get(ENVIRONMENT_VARIABLE) or application.read_django_settings(served)
    # They may need something that only the application provides.
    with contextlib.suppress(Exception):
        return bool(module and _task_backends(importlib.import_module(module)))
    return False


def _task_backends(source: object) -> list[str]:
    """The aliases that are ours, or may be a subclass of ours. Other backends begin with django."""
    entries = getattr(source, "TASKS", None)
    if django.VERSION < (6,) or not isinstance(entries, dict):
        return []
    return [
        alias
        for alias, entry in entries.items()
        if not entry.get("BACKEND", "django.").startswith(("django.", "django_tasks"))
    ]


def _make_task_backends() -> None:
    for alias in _task_backends(settings):
        importlib.import_module("django.tasks").task_backends[alias]


def import_task_modules() -> None:
    if has_task_modules and apps.ready:
        _import_task_modules()


@functools.cache
def _import_task_modules() -> None:
    for app in apps.get_app_configs():
        if module_has_submodule(app.module, "tasks"):
            try:
                importlib.import_module(f"{app.name}.tasks")
            except ModuleNotFoundError as error:
                # A library may have such a module for those of its users who have Celery.
                if not app.path.startswith(_INSTALLED):
                    raise
                logging.getLogger("gsyncinvoke").warning("Skipped %s.tasks: %s", app.name, error)
