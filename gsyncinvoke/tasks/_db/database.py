"""Connections, transactions and the first use of a database."""

import contextlib
import os
import struct
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa

from ..._core.errors import ConfigError
from .._config import QueueConfig
from . import migration, schema, watchdog
from .engine import LIBPQ_DRIVERS, begin_sqlite, make_engine
from .errors import SQLITE_LOCKED, describe, is_denied, is_lock_error
from .frequent import SQLITE

T = TypeVar("T")
Work = Callable[[sa.Connection], T]

LOCK_WAIT = 30.0
# A server waits this long for a lock, and `run` then asks again. PostgreSQL needs a second to
# find a deadlock.
_SERVER_LOCK_WAIT = 2
_LONGEST_SILENCE = 30
_SHORTEST_SILENCE = 10
# For a migration or a retry, which may have millions of rows to go through.
_LONGEST_STATEMENT = 3600
_MOST_IDLE = 5
# A connection that answered so recently is not tested before its next use.
_FRESH_FOR = 0.002

_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
# Some drivers say goodbye to the server when a connection is collected, even in a forked child.
_inherited: list[sa.Connection] = []


class Database:
    """A queue's database, and this process's idle connections to it.

    Statements commit by themselves unless a transaction is asked for, so that a process that
    freezes between two of them holds no lock.
    """

    def __init__(self, config: QueueConfig, *, retries: bool = False, slow: bool = False) -> None:
        """`retries`: the user of this object repeats what fails, so a failure should come soon and
        a kept connection need not be tested first. `slow`: a statement may take an hour."""
        self._silence = _LONGEST_STATEMENT if slow else _LONGEST_SILENCE
        if retries:
            self._silence = max(_SHORTEST_SILENCE, min(int(config.lease), _LONGEST_SILENCE))
        self._engine = make_engine(config, self._silence)
        self.config = config
        self.url = self._engine.url
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self._is_mysql = self.url.get_backend_name() in schema.MYSQL
        self._is_libpq = self.url.get_driver_name() in LIBPQ_DRIVERS
        self._pings = not (retries or self.is_sqlite)
        # A server ends a transaction whose client is silent for this long.
        self._longest_idle = min(int(config.lease) + 1, 3600)
        self._idle: list[sa.Connection] = []
        self._files: list[int] = []
        self.is_current = False
        #: The schema that holds the tables, once it is known.
        self.namespace = config.schema
        #: Runs on each new connection that has a PostgreSQL session to itself.
        self.on_session: Work[None] | None = None
        weakref.finalize(self, _discard_all, self._idle)
        _databases.add(self)

    def run(self, work: Work[T], lock_wait: float = LOCK_WAIT, *, transaction: bool = False) -> T:
        """`work` is run again if it meets a lock. On first use, the tables are set up before."""
        if self.is_sqlite:
            self._follow_files()
        if not self.is_current:
            if self.run_unchecked(migration.stored_version, lock_wait) != schema.VERSION:
                self._migrate(lock_wait)
            self.is_current = True
        return self.run_unchecked(work, lock_wait, transaction=transaction)

    def write(self, work: Work[T], lock_wait: float = LOCK_WAIT) -> T:
        return self.run(work, lock_wait, transaction=True)

    def run_unchecked(
        self, work: Work[T], lock_wait: float = LOCK_WAIT, *, transaction: bool = False
    ) -> T:
        """As `run`, whichever tables there are."""
        give_up = time.monotonic() + lock_wait
        while True:
            try:
                return self._run_once(work, transaction)
            except sa.exc.DBAPIError as error:
                if not is_lock_error(error) or time.monotonic() > give_up:
                    raise
                time.sleep(0.001)

    def slow(self) -> "contextlib.closing[Database]":
        return contextlib.closing(Database(self.config, slow=True))

    def idle_connection(self) -> sa.Connection | None:
        return self._idle[-1] if self._idle else None

    def close(self) -> None:
        _discard_all(self._idle)

    def _migrate(self, lock_wait: float) -> None:
        try:
            with self.slow() as database:
                # MySQL's DDL commits by itself.
                database.run_unchecked(migration.migrate, lock_wait, transaction=not self._is_mysql)
        except sa.exc.DBAPIError as error:
            if not is_denied(error):
                raise
            raise ConfigError(
                f"The task tables in {self.url} must be created or upgraded, and this role may "
                f"not do that ({describe(error)}). Run `gsyncinvoke tasks migrate` with a role "
                "that may, or give the output of `gsyncinvoke tasks migrate --sql` to one."
            ) from None

    def _run_once(self, work: Work[T], transaction: bool) -> T:
        """Raises every error of the driver as one of SQLAlchemy's."""
        try:
            connection = self._take_idle()
            return self._use(
                connection or self._engine.connect(), not connection, work, transaction
            )
        except (OSError, struct.error) as error:
            # pg8000 lets these out when its connection breaks.
            if self.url.get_driver_name() != "pg8000":
                raise
            raise sa.exc.OperationalError(None, None, error) from error
        except self._engine.dialect.loaded_dbapi.Error as error:
            base = self._engine.dialect.loaded_dbapi.Error
            raise sa.exc.DBAPIError.instance(None, None, error, base) from error

    def _use(self, connection: sa.Connection, is_new: bool, work: Work[T], transaction: bool) -> T:
        raw = connection.connection.dbapi_connection
        try:
            if self._is_libpq:
                watchdog.watch(raw, self._silence)
            if is_new:
                self._configure(connection)
            if transaction or connection.info.get("is_pooled"):
                result = self._in_transaction(connection, work)
            else:
                result = work(connection)
        except BaseException as error:
            # Reopening an SQLite file each time that it is locked would add to the contention.
            if describe(error) == SQLITE_LOCKED and not raw.in_transaction:  # type: ignore[union-attr]
                connection.info.pop("after_commit", None)
                self._idle.append(connection)
            else:
                _discard(connection)
            raise
        finally:
            if self._is_libpq:
                watchdog.release(raw)
        after_commit = connection.info.pop("after_commit", ())
        connection.info["used_at"] = time.monotonic()
        if len(self._idle) < _MOST_IDLE:
            self._idle.append(connection)
        else:
            _discard(connection)
        for action in after_commit:
            action(self.url)
        return result

    def _take_idle(self) -> sa.Connection | None:
        try:
            connection = self._idle.pop()
        except IndexError:
            return None
        if not self._pings or time.monotonic() - connection.info["used_at"] < _FRESH_FOR:
            return connection
        raw = connection.connection.dbapi_connection
        try:
            if self._is_libpq:
                watchdog.watch(raw, _SHORTEST_SILENCE)
            connection.exec_driver_sql("SELECT 1")
        except BaseException as error:
            watchdog.release(raw)
            _discard(connection)
            if not isinstance(error, Exception):
                raise
            self.close()
            return None
        return connection

    def _configure(self, connection: sa.Connection) -> None:
        say = connection.exec_driver_sql
        if self.is_sqlite:
            connection.info[SQLITE] = connection.connection.dbapi_connection
            self._files = self._files or self._identify_files()
            return
        if self._is_mysql:
            wait = _SERVER_LOCK_WAIT
            say(f"SET SESSION innodb_lock_wait_timeout = {wait}, lock_wait_timeout = {wait}")
            say("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        elif self._has_own_session(connection):
            say(self._postgresql_limits("SESSION"))
            if self.on_session is not None:
                self.on_session(connection)
        else:
            # A pooler gives each transaction any session, so a setting holds only inside one.
            connection.info["is_pooled"] = True
        self.namespace = self.namespace or migration.find_namespace(connection)
        connection.execution_options(schema_translate_map={None: self.namespace})

    def _has_own_session(self, connection: sa.Connection) -> bool:
        """A pooler makes up the process id that it reports. pg8000 does not tell that id."""
        if not self._is_libpq:
            return False
        reported = connection.connection.dbapi_connection.info.backend_pid  # type: ignore[union-attr]
        return bool(connection.exec_driver_sql("SELECT pg_backend_pid()").scalar() == reported)

    def _postgresql_limits(self, scope: str) -> str:
        return (
            f"SET {scope} lock_timeout = '{_SERVER_LOCK_WAIT}s'; "
            f"SET {scope} idle_in_transaction_session_timeout = '{self._longest_idle}s'"
        )

    def _in_transaction(self, connection: sa.Connection, work: Work[T]) -> T:
        """If `work` raises, the caller ends the transaction by closing the connection."""
        say: Callable[[str], object] = connection.exec_driver_sql
        if self.is_sqlite:
            say = connection.info[SQLITE].execute
            begin_sqlite(connection.info[SQLITE])
        elif self._is_mysql:
            say(f"SET SESSION wait_timeout = {self._longest_idle}")
            say("BEGIN")
        else:
            limits = self._postgresql_limits("LOCAL") if connection.info.get("is_pooled") else ""
            say(f"BEGIN ISOLATION LEVEL READ COMMITTED; {limits}")
        result = work(connection)
        say("COMMIT")
        if self._is_mysql:
            say("SET SESSION wait_timeout = DEFAULT")
        return result

    def _follow_files(self) -> None:
        """A kept connection would go on writing to an SQLite file that somebody has deleted."""
        if self._files and self._files != self._identify_files():
            self.close()
            self._files, self.is_current = [], False

    def _identify_files(self) -> list[int]:
        found = []
        for suffix in ("", "-wal"):
            with contextlib.suppress(OSError):
                found.append(os.stat(f"{self.url.database}{suffix}").st_ino)
        return found


def _discard(connection: sa.Connection) -> None:
    connection.invalidate()
    connection.close()


def _discard_all(connections: list[sa.Connection]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            _discard(connections.pop())


def _close_sqlite() -> None:
    """An SQLite connection that is open across a fork can corrupt the file."""
    for database in list(_databases):
        if database.is_sqlite:
            database.close()


def _forget_parent() -> None:
    for database in _databases:
        _inherited.extend(database._idle)
        database._idle.clear()


os.register_at_fork(before=_close_sqlite, after_in_child=_forget_parent)
