"""Django's databases and connections, as SQLAlchemy's.

The SQL is the same as everywhere else. It runs on the driver's own connection, below Django's
cursor, so that no argument reaches Django's log of queries.

It also runs in the caller's greenlet, as the ORM's queries do. If it let other greenlets run in the
middle of a transaction, one of them could block the hub on a lock of that transaction, for ever.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast
from urllib.parse import unquote, urlsplit

import sqlalchemy as sa
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.connection import ConnectionProxy

from ..._core.errors import ConfigError
from .._config import QueueConfig
from .._db import failures, migration, rows
from .._db.channels import WOKEN
from . import user_transaction, wakeup
from .store import Store

T = TypeVar("T")

# By the module that Django uses. The others have the same name in SQLAlchemy.
_DRIVERS = {"sqlite3": "pysqlite", "MySQLdb": "mysqldb", "mysql": "mysqlconnector"}
# The parts of a URL, by the names that the drivers have for them.
_URL_PARTS = {"user": "username", "password": "password", "passwd": "password"}
_URL_PARTS |= dict.fromkeys(("dbname", "database", "db"), "database")
# These would change how our own statements behave.
_IGNORED_OPTIONS = ("autocommit", "client_flag", "prepare_threshold", "use_unicode")


def url_of(wrapper: Any) -> sa.URL:
    """With the driver and the options that Django itself connects with."""
    if wrapper.vendor not in ("sqlite", "postgresql", "mysql"):
        raise ConfigError(
            f"Tasks cannot be kept in Django's database {wrapper.alias!r}, whose ENGINE is "
            f"{wrapper.settings_dict['ENGINE']}. Use SQLite, PostgreSQL, MariaDB or MySQL."
        )
    if wrapper.vendor == "sqlite":
        name = str(wrapper.settings_dict["NAME"])
        path = unquote(urlsplit(name).path) if name.startswith("file:") else name
        return sa.URL.create("sqlite", database=":memory:" if wrapper.is_in_memory_db() else path)
    given = wrapper.get_connection_params()
    # Django 4.2 asks MySQL for utf8, which has no emoji, and leaves PostgreSQL's encoding open.
    given |= {"charset": "utf8mb4"} if wrapper.vendor == "mysql" else {"client_encoding": "UTF8"}
    if isinstance(ssl := given.get("ssl"), dict):
        given |= {f"ssl_{key}": value for key, value in ssl.items()}
    if role := wrapper.settings_dict["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        given["options"] = f"{given.get('options', '')} -c role={escaped}".strip()
    query = {
        key: str(int(value) if value is True else value)
        for key, value in given.items()
        if key not in _IGNORED_OPTIONS and _is_plain(value)
    }
    parts: dict[str, Any] = {part: query.pop(k) for k, part in _URL_PARTS.items() if k in query}
    # A socket's folder, or several hosts, can only be in the query.
    if query.get("host") and not set(query["host"]) & set("/,@"):
        parts.update(host=query.pop("host"), port=query.pop("port", None))
    module = wrapper.Database.__name__.partition(".")[0]
    return sa.URL.create(f"{wrapper.vendor}+{_DRIVERS.get(module, module)}", query=query, **parts)


def _is_plain(value: object) -> bool:
    return value is not False and isinstance(value, (str, int, os.PathLike))


class _Borrowed:
    """A driver's connection, whose transaction only Django may end."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def commit(self) -> None:
        pass

    rollback = close = commit


@functools.lru_cache(maxsize=32)
def _engine_for(url: sa.URL) -> sa.Engine:
    """Not from create_engine, whose hooks would change the settings of Django's connection."""
    kind: Any = url.get_dialect()
    dialect = kind(dbapi=kind.import_dbapi())
    return sa.Engine(sa.NullPool(cast(Any, None)), dialect, url, hide_parameters=True)


def _wrap(wrapper: Any) -> sa.Connection:
    """The same object for as long as Django keeps its connection, since checks are cached in it."""
    raw, connection = getattr(wrapper, "_gsyncinvoke", (None, None))
    if connection is None or raw is not wrapper.connection or connection.invalidated:
        raw, engine = wrapper.connection, _engine_for(url_of(wrapper))
        pool = sa.NullPool(lambda: cast(Any, _Borrowed(raw)), reset_on_return=None)
        connection = sa.Connection(engine, pool.connect())
        wrapper._gsyncinvoke = raw, connection
    return connection


@contextlib.contextmanager
def borrowing(given: Any) -> Iterator[Any]:
    """A Django connection as one of SQLAlchemy's. Anything else is left as it is."""
    wrapper = given._connections[given._alias] if isinstance(given, ConnectionProxy) else given
    if not isinstance(wrapper, BaseDatabaseWrapper):
        yield given
        return
    wrapper.validate_thread_sharing()
    wrapper.validate_no_broken_transaction()
    wrapper.cursor().close()
    connection, later = _wrap(wrapper), list[Any]()
    # A TestCase never commits, and may be counting its callbacks.
    will_commit = wrapper.in_atomic_block and not wrapper.atomic_blocks[0]._from_testcase
    connection.info.pop(failures.AFTER_COMMIT, None)
    if will_commit and wrapper.vendor != "sqlite":
        connection.info[failures.AFTER_COMMIT] = later.append
    try:
        yield connection
    except sa.exc.DBAPIError:
        # As after a failed query of Django's own, the block must not go on and commit.
        wrapper.errors_occurred = True
        wrapper.needs_rollback |= wrapper.in_atomic_block
        raise
    finally:
        woken = () if connection.invalidated else connection.info.pop(WOKEN, ())

    def after_commit() -> None:
        for channel in woken:
            wakeup.send(channel, connection.engine.url)
        if not connection.invalidated:
            # The user's work has committed, and a failure here leaves only a count too high.
            with contextlib.suppress(sa.exc.DBAPIError):
                for statement in later:
                    connection.execute(statement)
            # This commits nothing, but a submit listens for it.
            connection.commit()

    if will_commit:
        wrapper.on_commit(after_commit)


class BorrowedDatabase:
    """What a `Store` needs of a `Database`, inside Django's transaction."""

    def __init__(self, config: QueueConfig, connection: sa.Connection, namespace: str | None):
        self.config, self.url = config, connection.engine.url
        self.is_sqlite = connection.dialect.name == "sqlite"
        translation = {None: namespace} if namespace else None
        self._connection = connection.execution_options(schema_translate_map=translation)

    def prepare(self, *, will_write: bool) -> None:
        """Django may hold SQLite's write lock, so no other connection could create the tables."""
        if self.is_sqlite:
            if will_write:
                user_transaction.take_write_lock(self._connection)
            migration.migrate(self._connection)

    def run(self, work: Callable[[sa.Connection], T], *_: object, **__: object) -> T:
        return work(self._connection)

    write = write_step = run

    def slow(self) -> "contextlib.nullcontext[BorrowedDatabase]":
        return contextlib.nullcontext(self)


class BorrowedStore(Store):
    """Never sweeps where a dispatcher may run.

    A sweep's lock would last until Django commits, and no delayed job could start meanwhile.
    """

    def __init__(self, database: BorrowedDatabase, *, is_test_run: bool) -> None:
        super().__init__(cast(Any, database))
        self._is_test_run = is_test_run

    def submit(self, row: dict[str, Any]) -> int:
        return self.database.write(lambda connection: rows.submit(connection, row))

    def prune(self, seconds: float) -> int:
        if not self._is_test_run:
            raise ConfigError(
                "prune() commits in many small steps, so it cannot be a part of a transaction. "
                "Call it outside transaction.atomic, or give the TaskQueue keep=..."
            )
        return super().prune(seconds)
