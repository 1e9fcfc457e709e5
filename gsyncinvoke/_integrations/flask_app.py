"""Finding the Flask application."""

import functools
import gc
import os
import sys
from typing import Any

from flask import Flask, cli, current_app, has_app_context
from flask.helpers import get_load_dotenv

from .._core import context
from .._core.errors import ConfigError
from . import application

_DEEPEST_MIDDLEWARE = 20


def current() -> Flask | None:
    proxy: Any = current_app
    return proxy._get_current_object() if has_app_context() else None


def in_memory() -> list[Flask]:
    # Not isinstance, which would make every proxy look for its object.
    return [each for each in gc.get_objects() if issubclass(type(each), Flask)]


def only_one(*, testing: bool = False) -> Flask | None:
    def find() -> list[Flask]:
        return [each for each in in_memory() if each.testing or not testing]

    if len(find()) > 1:
        gc.collect()
    apps = find()
    return apps[0] if len(apps) == 1 else None


@functools.cache
def load() -> Flask | None:
    app = _find()
    # Workers may be forked from this process, and must not share what the factory has opened.
    if app is not None and (extension := app.extensions.get("sqlalchemy")):
        with app.app_context():
            for engine in getattr(extension, "engines", {}).values():
                # That kind holds an SQLite database in memory.
                if type(engine.pool).__name__ != "StaticPool":
                    engine.dispose()
    return app


def _find() -> Flask | None:
    """gunicorn's, or the one that `flask run` would find, or one in the modules that are served."""
    if context.application is not None:
        return _unwrap(application.load())
    if get_load_dotenv():
        cli.load_dotenv()
    path = os.environ.get("FLASK_APP")
    if path or any(map(os.path.isfile, ("wsgi.py", "app.py", "app/__init__.py"))):
        try:
            return cli.ScriptInfo(path, set_debug_flag=False).load_app()
        except cli.NoAppException as error:
            raise ConfigError(f"Cannot load the Flask application: {error.message}") from None
    for module in application.named_modules:
        try:
            return cli.find_best_app(sys.modules[module])
        except cli.NoAppException:
            continue
    return None


def _unwrap(served: Any) -> Flask:
    """Middleware usually keeps what it wraps as `app`."""
    for _ in range(_DEEPEST_MIDDLEWARE):
        if isinstance(served, Flask):
            return served
        served = getattr(served, "app", None) or getattr(served, "__self__", None)
    if (app := only_one()) is None:
        raise ConfigError(
            f"integrations has 'flask', but {context.application} is not a Flask application. "
            "Give gunicorn the application itself, and add middleware with "
            "app.wsgi_app = Middleware(app.wsgi_app)."
        )
    return app
