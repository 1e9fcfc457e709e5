"""``"django"``: a call is to Django what a request is."""

import contextlib
from collections.abc import Iterator
from datetime import tzinfo
from typing import Any, NamedTuple

from django import db
from django.conf import ENVIRONMENT_VARIABLE, settings
from django.core.cache import caches
from django.db.backends.signals import connection_created
from django.utils import timezone, translation

from .._core.errors import ConfigError
from .._core.integration import LibraryIntegration
from . import application, django_project, django_tests
from .cancelling import Watcher, is_past_deadline


class _CallerSettings(NamedTuple):
    """What workers compare with their own, for a caller that gunicorn has not set up."""

    settings_module: str | None  # only under `gsyncinvoke run`
    database: list[str] | None
    test_databases: dict[str, str] | None


# The language and the time zone.
Carried = tuple[str | None, tzinfo, _CallerSettings | None]

_watcher = Watcher()


class DjangoIntegration(LibraryIntegration):
    """Sets Django up, carries the language and time zone, and looks after the connections."""

    _is_inline = False

    def prepare(self, *, inline: bool) -> None:
        self._is_inline = inline
        django_project.set_up()
        if not inline:
            django_tests.prepare_worker()
            connection_created.connect(_on_connected)
            # They live in the context. Made here, they last from call to call.
            caches.all()

    def capture(self) -> Carried | None:
        if not settings.configured:
            return None
        return translation.get_language(), timezone.get_current_timezone(), _describe_caller()

    def combine(self, values: list[Carried | None]) -> Carried | None:
        """No caller's language or time zone, but their databases are checked all the same."""
        caller = next((each[2] for each in values if each and each[2]), None)
        return settings.LANGUAGE_CODE, timezone.get_default_timezone(), caller

    @contextlib.contextmanager
    def around(self, value: Carried | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if value is not None:
                language, zone, caller = value
                if caller is not None and not self._is_inline:
                    _check_caller(caller)
                stack.enter_context(translation.override(language))
                stack.enter_context(timezone.override(zone))
            # Under `inline` the connections are the test's, and TestCase's transaction is on them.
            if not self._is_inline:
                stack.enter_context(_managing_connections())
            yield

    def check_queue(self, url: str) -> None:
        if django_tests.is_test_run():
            application.check_queue_is_for_tests(url)


create = DjangoIntegration


def _describe_caller() -> _CallerSettings | None:
    names = django_tests.database_names()
    if names is None and application.is_web_worker():
        return None
    module = settings.SETTINGS_MODULE if application.is_under_run() else None
    return _CallerSettings(module, _locate_database(), names)


def _locate_database() -> list[str] | None:
    database = settings.DATABASES.get("default", {})
    place = [str(database.get(key) or "") for key in ("NAME", "HOST", "PORT")]
    return place if any(place) else None


def _check_caller(caller: _CallerSettings) -> None:
    if caller.test_databases is not None:
        django_tests.check_worker(caller.test_databases)
    elif caller.settings_module not in (None, module := settings.SETTINGS_MODULE):
        raise ConfigError(
            f"The caller's settings are {caller.settings_module} and the workers' are {module}, so "
            f"the call was refused. Set {ENVIRONMENT_VARIABLE}={caller.settings_module} for "
            "`gsyncinvoke run` itself."
        )
    elif caller.database not in (None, database := _locate_database()):
        raise ConfigError(
            f"The caller's database is {caller.database} and the workers' is {database} (name, "
            "host, port), so the call was refused. Give both the same settings and environment "
            "variables. Workers do not run manage.py, so load a .env file in the settings."
        )


@contextlib.contextmanager
def _managing_connections() -> Iterator[None]:
    db.reset_queries()
    db.close_old_connections()
    try:
        with _watcher.watching():
            for wrapper in db.connections.all(initialized_only=True):
                if wrapper.connection is not None:
                    _watch(wrapper)
            yield
    except BaseException as error:
        _tidy_connections(error)
        raise
    _tidy_connections(None)


def _tidy_connections(error: BaseException | None) -> None:
    is_cut_short = is_past_deadline() or not isinstance(error, Exception | None)
    wrappers = db.connections.all(initialized_only=True)
    # A restart that broke one has broken the others on that server. Each would fail a call.
    has_failed = isinstance(error, db.OperationalError | db.InterfaceError) or any(
        each.errors_occurred for each in wrappers if each.connection is not None
    )
    for wrapper in wrappers:
        wrapper.errors_occurred |= has_failed
        if is_cut_short or wrapper.in_atomic_block:
            # Closed inside an atomic block that nobody will leave, it would never be opened again.
            wrapper.in_atomic_block = wrapper.closed_in_transaction = False
            wrapper.close()
        wrapper.close_if_unusable_or_obsolete()
        pool = getattr(wrapper, "pool", None) if has_failed and not is_cut_short else None
        # Django opens a pool at its first query.
        if pool is not None and not pool.closed:
            pool.check()


def _on_connected(connection: Any, **_: object) -> None:
    _watch(connection)


def _watch(wrapper: Any) -> None:
    def connect() -> contextlib.AbstractContextManager[Any]:
        return contextlib.closing(wrapper.get_new_connection(wrapper.get_connection_params()))

    # Django has no signal for this. A cancel must not meet a connection that is being freed.
    def close() -> None:
        _watcher.release(wrapper.connection)
        type(wrapper).close(wrapper)

    wrapper.close = close
    _watcher.watch(wrapper.connection, connect)
