"""``"flask"``: the work runs in an application context."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from flask import Flask

from .._core import context
from .._core.errors import ConfigError
from .._core.integration import LibraryIntegration
from . import application, flask_app, flask_tests

# The caller's application: its id, and the checksum of its databases if those must be compared.
Carried = tuple[int, int | None]


class FlaskIntegration(LibraryIntegration):
    """Pushes a context of the server's application, or under `inline` of the test's own."""

    def __init__(self) -> None:
        self._is_inline = False
        self._app: Flask | None = None
        # An application cannot be pickled, so under `inline` its id travels.
        self._callers: weakref.WeakValueDictionary[int, Flask] = weakref.WeakValueDictionary()
        if application.has_served:
            flask_tests.notice_tests()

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
        if (app := flask_tests.callers_app()) is None:
            return None
        if self._is_inline:
            self._callers[id(app)] = app
        is_trusted = application.is_web_worker() and not app.testing
        return id(app), None if is_trusted else flask_tests.checksum(app)

    def combine(self, values: list[Carried | None]) -> Carried | None:
        return next(filter(None, values), None)

    def around(self, value: Carried | None) -> contextlib.AbstractContextManager[Any]:
        app = self._app
        if self._is_inline:
            app = (value and self._callers.get(value[0])) or app
            app = app or flask_app.only_one(testing=True) or flask_app.only_one()
        if app is None:
            raise ConfigError(
                "inline() cannot tell which Flask application is the test's. Make the call in a "
                "view, or inside `with app.app_context():`."
            )
        if value is not None and not self._is_inline:
            flask_tests.check_call(app, value[1])
        return app.app_context()

    @contextlib.contextmanager
    def around_hook(self) -> Iterator[None]:
        # Under `inline`, one without TESTING may be the real one, with the test's still to come.
        app = self._app or flask_app.only_one(testing=True)
        try:
            with contextlib.nullcontext() if app is None else app.app_context():
                yield
        except RuntimeError as error:
            if app is None and "application context" in str(error):
                raise ConfigError(
                    "The driver's hook needs a Flask application, and inline() cannot tell which "
                    "is the test's. Enter inline() inside `with app.app_context():`."
                ) from error
            raise

    def check_queue(self, url: str) -> None:
        if flask_tests.is_test_run():
            application.check_queue_is_for_tests(url)
            if application.runs_unchecked_tasks and context.bindings():
                raise ConfigError(
                    "serving() began before the test's Flask application existed, so tasks might "
                    "run against the real database. Build the application first, or name it: "
                    "serving(\"shop:create_app('test')\")."
                )


create = FlaskIntegration
