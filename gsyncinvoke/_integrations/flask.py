"""``"flask"``: the work runs in an application context."""

import contextlib
import weakref
from typing import Any

from flask import Flask

from .._core import context, frameworks
from .._core.errors import ConfigError
from .._core.integration import LibraryIntegration
from . import flask_app, flask_tests, queues

# The caller's application: its id, whether it is testing, and the checksum of its databases.
Carried = tuple[int, bool, int | None]


class FlaskIntegration(LibraryIntegration):
    """Pushes a context of the server's application, or under `inline` of the test's own."""

    def __init__(self) -> None:
        self._is_inline = False
        self._app: Flask | None = None
        # An application cannot be pickled, so under `inline` its id travels.
        self._callers: weakref.WeakValueDictionary[int, Flask] = weakref.WeakValueDictionary()

    def prepare(self, *, inline: bool) -> None:
        self._is_inline = inline
        if inline:
            self._app = flask_app.current()
            return
        self._app = flask_app.load()
        if self._app is None:
            raise ConfigError(
                "integrations has 'flask', but no Flask application was found. Name it as for "
                "`flask run`: FLASK_APP=\"shop:create_app('prod')\". In a test, pass that to "
                "serving() as env={'FLASK_APP': ...}."
            )
        flask_tests.check_at_start(self._app)

    def capture(self) -> Carried | None:
        if (app := flask_app.current()) is None:
            return None
        if self._is_inline:
            self._callers[id(app)] = app
        return id(app), bool(app.testing), flask_tests.checksum(app)

    def combine(self, values: list[Carried | None]) -> Carried | None:
        return next(filter(None, values), None)

    def around(self, value: Carried | None) -> contextlib.AbstractContextManager[Any]:
        app = self._app
        if self._is_inline:
            app = (value and self._callers.get(value[0])) or app or flask_app.only_one()
        if app is None:
            raise ConfigError(
                "inline() cannot tell which Flask application is the test's. Make the call in a "
                "view, or inside `with app.app_context():`."
            )
        if value is not None and not self._is_inline:
            _, is_testing, databases = value
            # gunicorn gave its web workers and its pools one application.
            if is_testing or context.application is None:
                flask_tests.check_call(app, is_testing, databases)
        return app.app_context()

    def around_hook(self) -> contextlib.AbstractContextManager[Any]:
        app = self._app or flask_app.only_one()
        return contextlib.nullcontext() if app is None else app.app_context()

    def check_queue(self, url: str) -> None:
        if flask_tests.is_test_run():
            queues.check_is_for_tests(url)
            if frameworks.runs_unchecked_tasks and context.bindings():
                raise ConfigError(
                    "serving() began before the test's Flask application existed, so tasks might "
                    "run against the real database. Build the application first, or name it: "
                    "serving(\"shop:create_app('test')\")."
                )


create = FlaskIntegration
