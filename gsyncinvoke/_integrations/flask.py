"""``"flask"``: the work runs in an application context.

A worker builds an application of its own, so it never sees what a test has passed to the factory.
The checks at the end of this file keep the workers of a test off the real database.
"""

import contextlib
import functools
import gc
import json
import os
import re
import sys
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

from flask import Flask, appcontext_pushed, cli, current_app, has_app_context
from flask.helpers import get_load_dotenv

from .._core import context
from .._core.errors import ConfigError
from .._core.integration import LibraryIntegration
from . import application

# The caller's application: its id, and the checksum of its databases if those must be compared.
Carried = tuple[int, int | None]

_DEEPEST_MIDDLEWARE = 20
# For each application under test: its folder and name, and the checksum of its databases.
_TEST_VARIABLE = "GSYNCINVOKE_FLASK_TESTS"
_DATABASE_KEYS = ("SQLALCHEMY_DATABASE_URI", "DATABASE", "DB_NAME", "DB_HOST")
_DATABASE_URL = re.compile(
    r"(?:sqlite|postgres|mysql|mariadb|mssql|oracle|mongodb)[\w+]*://[^\s'\"]*"
)

_last_tested: list[weakref.ref[Flask]] = []


class FlaskIntegration(LibraryIntegration):
    """Pushes a context of the server's application, or under `inline` of the test's own."""

    def __init__(self) -> None:
        self._is_inline = False
        self._app: Flask | None = None
        # An application cannot be pickled, so under `inline` its id travels.
        self._callers: weakref.WeakValueDictionary[int, Flask] = weakref.WeakValueDictionary()
        if application.has_served:
            _notice_tests()

    def prepare(self, *, inline: bool) -> None:
        self._is_inline = inline
        if inline:
            self._app = _current_app()
            return
        self._app = load_app()
        if self._app is None:
            raise ConfigError(
                "integrations has 'flask', but no Flask application was found. Name it as for "
                "`flask run`: FLASK_APP=\"shop:create_app('prod')\". In a test, pass that to "
                "serving() as env={'FLASK_APP': ...}."
            )
        _check_at_start(self._app)

    def capture(self) -> Carried | None:
        if (app := _callers_app()) is None:
            return None
        if self._is_inline:
            self._callers[id(app)] = app
        is_trusted = application.is_web_worker() and not app.testing
        return id(app), None if is_trusted else _checksum(app)

    def combine(self, values: list[Carried | None]) -> Carried | None:
        return next(filter(None, values), None)

    def around(self, value: Carried | None) -> contextlib.AbstractContextManager[Any]:
        app = self._app
        if self._is_inline:
            app = (value and self._callers.get(value[0])) or app
            app = app or _only_app(testing=True) or _only_app()
        if app is None:
            raise ConfigError(
                "inline() cannot tell which Flask application is the test's. Make the call in a "
                "view, or inside `with app.app_context():`."
            )
        if value is not None and not self._is_inline:
            _check_call(app, value[1])
        return app.app_context()

    @contextlib.contextmanager
    def around_hook(self) -> Iterator[None]:
        # Under `inline`, one without TESTING may be the real one, with the test's still to come.
        app = self._app or _only_app(testing=True)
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
        if _is_test_run():
            application.check_queue_is_for_tests(url)
            if application.runs_unchecked_tasks and context.bindings():
                raise ConfigError(
                    "serving() began before the test's Flask application existed, so tasks might "
                    "run against the real database. Build the application first, or name it: "
                    "serving(\"shop:create_app('test')\")."
                )


create = FlaskIntegration


def _current_app() -> Flask | None:
    proxy: Any = current_app
    return proxy._get_current_object() if has_app_context() else None


def _apps_in_memory() -> list[Flask]:
    # Not isinstance, which would make every proxy look for its object.
    return [each for each in gc.get_objects() if issubclass(type(each), Flask)]


def _only_app(*, testing: bool = False) -> Flask | None:
    def find() -> list[Flask]:
        return [each for each in _apps_in_memory() if each.testing or not testing]

    if len(find()) > 1:
        gc.collect()
    apps = find()
    return apps[0] if len(apps) == 1 else None


@functools.cache
def load_app() -> Flask | None:
    app = _find_app()
    # Workers may be forked from this process, and must not share what the factory has opened.
    if app is not None and (extension := app.extensions.get("sqlalchemy")):
        with app.app_context():
            for engine in getattr(extension, "engines", {}).values():
                # That kind holds an SQLite database in memory.
                if type(engine.pool).__name__ != "StaticPool":
                    engine.dispose()
    return app


def _find_app() -> Flask | None:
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
    if (app := _only_app()) is None:
        raise ConfigError(
            f"integrations has 'flask', but {context.application} is not a Flask application. "
            "Give gunicorn the application itself, and add middleware with "
            "app.wsgi_app = Middleware(app.wsgi_app)."
        )
    return app


def _checksum(app: Flask) -> int | None:
    """Of the settings that name its databases, which hold passwords. None if it has none."""
    values = [str(value) for key in _DATABASE_KEYS if (value := app.config.get(key))]
    # Extensions and applications keep a URL under any name, and some in a dict.
    texts = [str(each) for each in app.config.values() if isinstance(each, str | dict)]
    values += sorted(_DATABASE_URL.findall(" ".join(texts)))
    return zlib.crc32(ascii(values).encode()) if values else None


def _notice_tests() -> None:
    """From now on. Only for a process that has called serving(), so that no server pays for it."""
    _last_tested.clear()
    appcontext_pushed.connect(_on_pushed)


def _on_pushed(app: Flask, **_: object) -> None:
    if app.testing:
        _last_tested[:] = [weakref.ref(app)]


def _callers_app() -> Flask | None:
    """Outside a context, a test still means the application that it last used."""
    return _current_app() or (_last_tested[0]() if _last_tested else None)


def _is_test_run() -> bool:
    app = _callers_app()
    return _TEST_VARIABLE in os.environ or (app is not None and bool(app.testing))


def environment_for_tests() -> dict[str, str]:
    _notice_tests()
    tested = [[_identify(app), _checksum(app)] for app in _apps_in_memory() if app.testing]
    return {_TEST_VARIABLE: json.dumps(tested)} if tested else {}


def _check_at_start(app: Flask) -> None:
    """For tasks and hooks, to which nothing is carried."""
    tested = json.loads(os.environ.get(_TEST_VARIABLE, "[]"))
    theirs = [databases for name, databases in tested if name == _identify(app)]
    if theirs and _checksum(app) not in theirs:
        raise _other_database(app)


def _check_call(app: Flask, databases: int | None) -> None:
    if databases is not None and databases != _checksum(app):
        raise _other_database(app)


def _identify(app: Flask) -> str:
    return os.path.join(app.root_path, app.name)


def _other_database(app: Flask) -> ConfigError:
    return ConfigError(
        f"The workers' Flask application {app.name!r} has another database than the caller's, so "
        "they will not use it. Name an application with the same database in FLASK_APP; in a test, "
        "serving(MODULE, env={'FLASK_APP': \"shop:create_app('test')\"}). Or run the calls in "
        "the test's own process with gsyncinvoke.testing.inline(sync)."
    )
