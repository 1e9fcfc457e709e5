"""Finding a Django project's settings, and loading it."""

import importlib
import os
import re
from pathlib import Path

import django
from django.apps import apps
from django.conf import ENVIRONMENT_VARIABLE, settings
from django.core.exceptions import AppRegistryNotReady, ImproperlyConfigured
from django.db import connections

from .._core import context, frameworks
from .._core.errors import ConfigError

_DEFAULT_IN_MANAGE = re.compile(
    rf"""^[^#\n]*{ENVIRONMENT_VARIABLE}["'](?:\s*,|\]\s*=)\s*["']([\w.]+)["']""", re.MULTILINE
)


def set_up() -> None:
    """As the server does, or else as manage.py does."""
    if not apps.ready and context.application is not None:
        frameworks.load_application()
    if apps.ready:
        return
    if not settings.configured and not os.environ.get(ENVIRONMENT_VARIABLE):
        if (module := _read_manage_py()) is None:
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
    if is_required or apps.ready or os.environ.get(ENVIRONMENT_VARIABLE) or _read_manage_py():
        set_up()
        if urls := getattr(settings, "ROOT_URLCONF", None):
            importlib.import_module(urls)
        # Workers may be forked from this process, and must not share what the import has opened.
        connections.close_all()


def _read_manage_py() -> str | None:
    """It is not run: it sets the variable only on its way to a command."""
    try:
        source = Path("manage.py").read_text(errors="replace")
    except OSError:
        return None
    modules = set(_DEFAULT_IN_MANAGE.findall(source))
    # With several, it chooses by some rule of its own.
    return modules.pop() if len(modules) == 1 else None
