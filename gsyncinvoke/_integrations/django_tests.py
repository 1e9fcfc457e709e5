"""Keeping the workers of a Django test run off the real databases."""

import functools
import json
import os
from typing import Any

from django.conf import settings
from django.db import connections
from django.db.utils import ConnectionHandler

from .._core.errors import ConfigError
from .application import DJANGO_TEST_VARIABLE, is_django_testing

_INLINE = "or run the calls in the test's own process with gsyncinvoke.testing.inline(sync)."


def is_test_run() -> bool:
    """In the tests' own process, and in the workers that it starts."""
    return is_django_testing() or DJANGO_TEST_VARIABLE in os.environ


def database_names() -> dict[str, str] | None:
    """By alias, in a test run. The runner has renamed those that it has set up."""
    if not is_test_run():
        return None
    return {alias: str(connections[alias].settings_dict["NAME"]) for alias in connections}


def environment() -> dict[str, str]:
    return {DJANGO_TEST_VARIABLE: json.dumps({"names": database_names(), "debug": settings.DEBUG})}


@functools.cache
def redirect() -> None:
    """In a worker, before any of the user's code: use the databases that the variable names."""
    names = json.loads(os.environ[DJANGO_TEST_VARIABLE])["names"]
    create = ConnectionHandler.create_connection
    refusals: dict[str, str | None] = {}

    def create_connection(handler: Any, alias: str) -> Any:
        if handler is not connections:
            return create(handler, alias)
        if alias not in refusals:
            database = handler.settings[alias]
            name = names.get(alias, str(database["NAME"]))
            refusals[alias] = _find_refusal(alias, database, name)
            database["NAME"] = name
        wrapper = create(handler, alias)
        # Only when it is used, so that a pool which needs no database can still be tested.
        if refusal := refusals[alias]:
            wrapper.get_new_connection = functools.partial(_refuse, refusal)
        return wrapper

    ConnectionHandler.create_connection = create_connection


def prepare_worker() -> None:
    """In a test run, keep mail in memory and set DEBUG, as Django's runner did for the tests."""
    if DJANGO_TEST_VARIABLE in os.environ and not is_django_testing():
        from django.test.utils import setup_test_environment

        setup_test_environment(debug=json.loads(os.environ[DJANGO_TEST_VARIABLE])["debug"])


def check_worker(names: dict[str, str]) -> None:
    """`names` came with a call from a test."""
    if DJANGO_TEST_VARIABLE not in os.environ or names != database_names():
        raise ConfigError(
            "A Django test called workers that do not have its test databases, so the call was "
            "refused. Start the workers in the test, after the databases exist, with "
            f"`with gsyncinvoke.serving(MODULE):`, {_INLINE}"
        )


def _find_refusal(alias: str, database: dict[str, Any], name: str) -> str | None:
    if name == ":memory:" or "mode=memory" in name:
        return (
            f"The test database {alias!r} is in the test's memory, where a worker cannot reach it. "
            f"Set DATABASES[{alias!r}]['TEST'] = {{'NAME': 'test.sqlite3'}}, {_INLINE}"
        )
    is_named_for_tests = name.startswith("test_") or name == str(database["TEST"].get("NAME"))
    if name == str(database["NAME"]) and not is_named_for_tests:
        return (
            f"The tests had not set up the database {alias!r} when serving() began, and a worker "
            "must not use the real one. Call serving() in a TransactionTestCase that has "
            f"{alias!r} in its `databases`, {_INLINE}"
        )
    return None


def _refuse(message: str, *_: object) -> None:
    raise ConfigError(message)
