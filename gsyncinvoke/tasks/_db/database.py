"""Connections, transactions and the first use of a database."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import sqlalchemy as sa

from ..._core.errors import ConfigError
from .._model import QueueConfig
from . import schema

T = TypeVar("T")
Work = Callable[[sa.Connection], T]

LOCK_WAIT = 30.0
# SQLite's own waiting backs off to 100 ms, and would starve beside a task that commits all the
# time. So it waits briefly, and `run` asks again.
_SQLITE_WAIT = 0.01
_CONNECT_TIMEOUT = 10
_SETUP_LOCK = 0x6773796E63
# Failures after which the work has certainly not been done.
_MYSQL_LOCK_CODES = (1205, 1213)
_POSTGRESQL_LOCK_STATES = ("40001", "40P01", "55P03")


class Database:
    """Statements commit by themselves unless `transaction` says otherwise, so that a process that
    freezes between two of them holds no lock."""

    def __init__(self, config: QueueConfig, *, pinned: bool = False) -> None:
        self._engine = _make_engine(config)
        self._lease = config.lease
        self._pinned = pinned
        self._connection: sa.Connection | None = None
        self._ready = False
        self._file: int | None = None
        self.url = self._engine.url
        self.is_sqlite = self.url.get_backend_name() == "sqlite"

    def run(self, work: Work[T], lock_wait: float = LOCK_WAIT) -> T:
        give_up = time.monotonic() + lock_wait
        while True:
            try:
                return self._run_once(work)
            except sa.exc.DBAPIError as error:
                if not is_lock_error(error) or time.monotonic() > give_up:
                    raise
                time.sleep(0.001)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            _discard(connection)
        self._engine.dispose()

    def follow_file(self) -> None:
        """A developer may delete the SQLite file, to which a kept connection would stay."""
        if self.is_sqlite:
            file = None
            with contextlib.suppress(OSError):
                file = os.stat(self.url.database or "").st_ino
            if file != self._file:
                self.close()
                self._file, self._ready = file, False

    def disown(self) -> None:
        self._engine.dispose(close=False)

    @contextlib.contextmanager
    def transaction(self, connection: sa.Connection) -> Iterator[None]:
        """A server ends it if its client is silent for a lease. If the block raises, `run` ends it
        by closing the connection."""
        say, dialect = connection.exec_driver_sql, connection.dialect.name
        silence = min(int(self._lease) + 1, 3600)
        if dialect in schema.MYSQL:
            say(f"SET SESSION wait_timeout = {silence}")
        say("BEGIN IMMEDIATE" if dialect == "sqlite" else "BEGIN")
        if dialect == "postgresql":
            say(f"SET LOCAL idle_in_transaction_session_timeout = '{silence}s'")
            say(f"SET LOCAL lock_timeout = '{LOCK_WAIT:.0f}s'")
        yield
        say("COMMIT")
        if dialect in schema.MYSQL:
            say("SET SESSION wait_timeout = DEFAULT")

    def _run_once(self, work: Work[T]) -> T:
        connection, self._connection = self._connection or self._engine.connect(), None
        try:
            if not self._ready:
                self._set_up(connection)
                self._ready = True
            result = work(connection)
        except BaseException as error:
            if self._pinned and _is_harmless(connection, error):
                self._connection = connection
            else:
                _discard(connection)
            raise
        if self._pinned:
            self._connection = connection
        else:
            connection.close()
        return result

    def _set_up(self, connection: sa.Connection) -> None:
        if has_tables(connection):
            return
        say, dialect = connection.exec_driver_sql, connection.dialect.name
        if dialect in schema.MYSQL:
            # Its DDL commits by itself, so a transaction would exclude nobody.
            say(f"SELECT GET_LOCK('gsyncinvoke_schema', {LOCK_WAIT:.0f})")
            create_tables(connection)
            say("SELECT RELEASE_LOCK('gsyncinvoke_schema')")
            return
        with self.transaction(connection):
            if dialect == "postgresql":
                say(f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})")
            create_tables(connection)


def has_tables(connection: sa.Connection) -> bool:
    if not sa.inspect(connection).has_table(schema.versions.name):
        return False
    version = connection.scalar(sa.select(sa.func.max(schema.versions.c.version)))
    if version is not None and version > schema.VERSION:
        raise ConfigError(
            f"The tasks in {connection.engine.url} are in format {version}, and this release "
            f"knows only format {schema.VERSION}. Upgrade gsyncinvoke."
        )
    return version is not None


def create_tables(connection: sa.Connection) -> None:
    """The version is written last, so that a set-up that was cut off is finished by the next."""
    if has_tables(connection):
        return
    schema.metadata.create_all(connection)
    for index in schema.tasks.indexes:
        index.create(connection, checkfirst=True)
    connection.execute(schema.versions.insert().values(version=schema.VERSION))


def is_lock_error(error: sa.exc.DBAPIError) -> bool:
    cause: Any = error.orig
    state = getattr(cause, "pgcode", None) or getattr(cause, "sqlstate", None)
    first = cause.args[0] if cause.args else None
    return (
        state in _POSTGRESQL_LOCK_STATES
        or first in _MYSQL_LOCK_CODES
        or first == "database is locked"
    )


def is_transient(error: BaseException) -> bool:
    """Whether the same statement may succeed later."""
    passing = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError)
    return isinstance(error, sa.exc.DBAPIError) and (
        isinstance(error, passing) or error.connection_invalidated or is_lock_error(error)
    )


def describe(error: BaseException) -> str:
    """The driver's own words, without the SQL."""
    return " ".join(str(getattr(error, "orig", error)).split())


def _is_harmless(connection: sa.Connection, error: BaseException) -> bool:
    """Reopening an SQLite file each time that it is locked would only add to the contention."""
    if not (isinstance(error, sa.exc.DBAPIError) and is_lock_error(error)):
        return False
    return not getattr(connection.connection.dbapi_connection, "in_transaction", True)


def _discard(connection: sa.Connection) -> None:
    connection.invalidate()
    connection.close()


def _make_engine(config: QueueConfig) -> sa.Engine:
    try:
        url = sa.make_url(config.url)
        backend = url.get_backend_name()
        if backend not in schema.DIALECTS:
            raise ConfigError(
                f"Tasks cannot be kept in {backend!r}. Begin the URL with sqlite://, "
                "postgresql:// or mysql://."
            )
        if url.get_dialect().is_async:
            raise ConfigError(f"{url.drivername} is for asyncio. Name a blocking driver.")
        common: dict[str, Any] = {"isolation_level": "AUTOCOMMIT", "hide_parameters": True}
        if backend == "sqlite":
            return _make_sqlite_engine(url, config.directory, common)
        wait = "timeout" if url.get_driver_name() == "pg8000" else "connect_timeout"
        arguments = {} if wait in url.query else {wait: _CONNECT_TIMEOUT}
        return sa.create_engine(url, pool_pre_ping=True, connect_args=arguments, **common)
    except (sa.exc.ArgumentError, ValueError) as error:
        raise ConfigError(
            f"The TaskQueue's URL is not one that SQLAlchemy knows ({type(error).__name__}). Write "
            "it as sqlite:///tasks.db or postgresql+psycopg2://user:password@host/database."
        ) from None
    except ImportError as error:
        raise ConfigError(
            f"The driver for {url.drivername} is missing ({error}). Install it, or name another in "
            "the URL, such as postgresql+psycopg2:// or mysql+pymysql://."
        ) from None


def _make_sqlite_engine(url: sa.URL, directory: str, common: dict[str, Any]) -> sa.Engine:
    if not url.database or ":memory:" in url.database or url.query.get("mode") == "memory":
        raise ConfigError(
            "Other processes cannot see a database in memory. Name a file: sqlite:///tasks.db."
        )
    if "uri" not in url.query:
        path = os.path.join(directory, url.database)
        if not os.access(os.path.dirname(path), os.W_OK | os.X_OK):
            raise ConfigError(
                f"SQLite cannot write in {os.path.dirname(path)}. Create that directory, or give "
                "the TaskQueue a URL in a writable one: sqlite:////var/lib/myapp/tasks.db."
            )
        url = url.set(database=path)
    # No pool: an SQLite connection that is open across a fork can corrupt the file.
    engine = sa.create_engine(
        url, poolclass=sa.NullPool, connect_args={"timeout": _SQLITE_WAIT}, **common
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            # An item's mark must be on the disk before the item runs.
            connection.execute("PRAGMA synchronous = FULL")
        except BaseException:
            connection.close()
            raise

    return engine
