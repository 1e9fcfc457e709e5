"""Finding a Django project's settings, and loading it."""

import importlib
import os

import django
from django.apps import apps
from django.conf import ENVIRONMENT_VARIABLE, settings
from django.core.exceptions import AppRegistryNotReady, ImproperlyConfigured
from django.db import connections

from .._core import context
from .._core.errors import ConfigError
from . import application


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
    is_known = apps.ready or os.environ.get(ENVIRONMENT_VARIABLE)
    if is_required or is_known or application.read_django_settings("manage.py"):
        set_up()
        if urls := getattr(settings, "ROOT_URLCONF", None):
            importlib.import_module(urls)
        # Workers may be forked from this process, and must not share what the import has opened.
        connections.close_all()
