"""Keeping the workers of a Flask test off the real database.

A worker builds an application of its own, so it never sees what a test has passed to the factory.
"""

import json
import os
import re
import weakref
import zlib

from flask import Flask, appcontext_pushed

from .._core.errors import ConfigError
from . import flask_app

# For each application under test: its folder and name, and the checksum of its databases.
_VARIABLE = "GSYNCINVOKE_FLASK_TESTS"
_KEYS = ("SQLALCHEMY_DATABASE_URI", "DATABASE", "DB_NAME", "DB_HOST")
_URL = re.compile(r"(?:sqlite|postgres|mysql|mariadb|mssql|oracle|mongodb)[\w+]*://[^\s'\"]*")

_last_tested: list[weakref.ref[Flask]] = []


def checksum(app: Flask) -> int | None:
    """Of the settings that name its databases, which hold passwords. None if it has none."""
    values = [str(value) for key in _KEYS if (value := app.config.get(key))]
    # Extensions and applications keep a URL under any name, and some in a dict.
    texts = [str(each) for each in app.config.values() if isinstance(each, str | dict)]
    values += sorted(_URL.findall(" ".join(texts)))
    return zlib.crc32(ascii(values).encode()) if values else None


def notice_tests() -> None:
    """From now on. Only for a process that has called serving(), so that no server pays for it."""
    _last_tested.clear()
    appcontext_pushed.connect(_on_pushed)


def _on_pushed(app: Flask, **_: object) -> None:
    if app.testing:
        _last_tested[:] = [weakref.ref(app)]


def callers_app() -> Flask | None:
    """Outside a context, a test still means the application that it last used."""
    return flask_app.current() or (_last_tested[0]() if _last_tested else None)


def is_test_run() -> bool:
    app = callers_app()
    return _VARIABLE in os.environ or (app is not None and bool(app.testing))


def environment() -> dict[str, str]:
    notice_tests()
    tested = [[_identify(app), checksum(app)] for app in flask_app.in_memory() if app.testing]
    return {_VARIABLE: json.dumps(tested)} if tested else {}


def check_at_start(app: Flask) -> None:
    """For tasks and hooks, to which nothing is carried."""
    tested = json.loads(os.environ.get(_VARIABLE, "[]"))
    theirs = [databases for name, databases in tested if name == _identify(app)]
    if theirs and checksum(app) not in theirs:
        raise _other_database(app)


def check_call(app: Flask, databases: int | None) -> None:
    if databases is not None and databases != checksum(app):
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
