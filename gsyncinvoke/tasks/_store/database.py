"""Connections, transactions and the first use of a database."""

import contextlib
import os
import struct
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar, cast

import sqlalchemy as sa

from ..._core.errors import ConfigError, Error
from ..._os import native
from .._config import QueueConfig
from .._db import migration, schema
from .._db.channels import WOKEN
from .._db.errors import SQLITE_LOCKED, describe, is_denied, is_lock_error, refuse_if_unencodable
from .._db.statements import SQLITE
from . import wakeup
from .connecting import LIBPQ_DRIVERS, WriteAheadLog, make_engine, unwatch, watch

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
# The pause before another try at a lock is a quarter of the time waited so far, within these.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.00005, 0.002
# SQLite has no queue for its lock. The steps of a long change try seldom, so that others win it.
_PAUSE_OF_A_STEP = 0.025
# Of several idle connections, one that has not been needed for this long is closed.
_SPARE_FOR = 2.0
_MOST_IDLE = 5
# A connection that answered so recently is not tested before its next use. With libpq the time is
# longer, because its socket shows without a round trip whether the server has hung up.
_FRESH_FOR, _FRESH_FOR_LIBPQ = 0.002, 1.0
# How often a dispatcher or a runner looks whether its SQLite file has been deleted.
_FOLLOW_INTERVAL = 0.05
# The server's defaults for these would refuse our statements, or change what they do.
_MYSQL_SETTINGS = (
    f"innodb_lock_wait_timeout = {_SERVER_LOCK_WAIT}, lock_wait_timeout = {_SERVER_LOCK_WAIT}, "
    f"sql_safe_updates = 0, sql_big_selects = 1, sql_select_limit = {2**64 - 1}, "
    "sql_auto_is_null = 0"
)


class _Session:
    """An open connection. What each use needs is kept here, since SQLAlchemy finds it slowly."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.info = connection.info
        self.raw = cast(Any, connection.connection.dbapi_connection)
        self.say: Callable[[str], object] = self.raw.cursor().execute
        # The statements around a transaction. None yet means that the session is not set up.
        self.begin: tuple[str, ...] = ()
        self.commit: tuple[str, ...] = ("COMMIT",)
        self.used_at = 0.0
        self.log: WriteAheadLog | None = None

    def close(self) -> None:
        if self.log is not None:
            self.log.close()
        self.connection.invalidate()
        self.connection.close()


_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
# Some drivers say goodbye to the server when a connection is collected, even in a forked child.
_inherited: list[_Session] = []


class Database:
    """A queue's database, and this process's idle connections to it.

    Statements commit by themselves unless a transaction is asked for, so that a process that
    freezes between two of them holds no lock.
    """

    def __init__(
        self,
        config: QueueConfig,
        *,
        retries: bool = False,
        slow: bool = False,
        engine: sa.Engine | None = None,
    ) -> None:
        """`retries`: the user of this object repeats what fails, so a failure should come soon and
        a kept connection need not be tested first. `slow`: a statement may take an hour."""
        self._silence = _LONGEST_STATEMENT if slow else _LONGEST_SILENCE
        if retries:
            self._silence = max(_SHORTEST_SILENCE, min(int(config.lease), _LONGEST_SILENCE))
        self._engine = engine or make_engine(config, self._silence)
        self.config = config
        self.url = self._engine.url
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self._is_mysql = self.url.get_backend_name() in schema.MYSQL
        self._is_libpq = self.url.get_driver_name() in LIBPQ_DRIVERS
        self._pings = not (retries or self.is_sqlite)
        # A server ends a transaction whose client is silent for this long.
        self._longest_idle = min(int(config.lease) + 1, 3600)
        self._waker = wakeup.Waker(self.url)
        self._idle: list[_Session] = []
        self._files: list[int] = []
        self._follow_at, self._follow_interval = 0.0, _FOLLOW_INTERVAL * retries
        self.is_current = False
        #: The schema that holds the tables, once it is known.
        self.namespace = config.schema
        #: Runs on each new connection that has a PostgreSQL session to itself.
        self.on_session: Work[None] | None = None
        weakref.finalize(self, _close_all, self._idle)
        _databases.add(self)

    def run(
        self,
        work: Work[T],
        lock_wait: float = LOCK_WAIT,
        *,
        transaction: bool = False,
        least_pause: float = _SHORTEST_PAUSE,
    ) -> T:
        """`work` is run again if it meets a lock. On first use, the tables are set up before."""
        if self._files and monotonic() >= self._follow_at:
            self._follow_files()
        if not self.is_current:
            if self.run_unchecked(migration.stored_version, lock_wait) != schema.VERSION:
                self._migrate(lock_wait)
            self.is_current = True
        return self.run_unchecked(work, lock_wait, transaction=transaction, least_pause=least_pause)

    def write(self, work: Work[T], lock_wait: float = LOCK_WAIT) -> T:
        return self.run(work, lock_wait, transaction=True)

    def write_step(self, work: Work[T], lock_wait: float = LOCK_WAIT) -> T:
        """As `write`, for one of many transactions in a row."""
        return self.run(work, lock_wait, transaction=True, least_pause=_PAUSE_OF_A_STEP)

    def run_unchecked(
        self,
        work: Work[T],
        lock_wait: float = LOCK_WAIT,
        *,
        transaction: bool = False,
        least_pause: float = _SHORTEST_PAUSE,
    ) -> T:
        """As `run`, whichever tables there are."""
        began = monotonic()
        while True:
            try:
                return self._run_once(work, transaction)
            except (sa.exc.DBAPIError, UnicodeEncodeError) as error:
                refuse_if_unencodable(error)
                waited = monotonic() - began
                if not is_lock_error(error) or waited > lock_wait:
                    raise
            native.sleep(max(min(waited / 4, _LONGEST_PAUSE), least_pause))

    def slow(self) -> "contextlib.AbstractContextManager[Database]":
        return contextlib.closing(Database(self.config, slow=True))

    def idle_connection(self) -> sa.Connection | None:
        return self._idle[-1].connection if self._idle else None

    def close(self) -> None:
        _close_all(self._idle)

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
            session = self._take_idle() or _Session(self._engine.connect())
            return self._use(session, work, transaction)
        except (OSError, struct.error) as error:
            # pg8000 lets these out when its connection breaks.
            if self.url.get_driver_name() != "pg8000":
                raise
            raise sa.exc.OperationalError(None, None, error) from error
        except self._engine.dialect.loaded_dbapi.Error as error:
            base = self._engine.dialect.loaded_dbapi.Error
            raise sa.exc.DBAPIError.instance(None, None, error, base) from error

    def _use(self, session: _Session, work: Work[T], transaction: bool) -> T:
        try:
            if self._is_libpq:
                watch(session.raw, self._silence)
            if not session.begin:
                self._set_up(session)
            if transaction := transaction or "is_pooled" in session.info:
                for statement in session.begin:
                    session.say(statement)
            result = work(session.connection)
            if transaction:
                for statement in session.commit:
                    session.say(statement)
            if session.log is not None:
                session.log.sync(even_if_unchanged=transaction)
        except BaseException as error:
            unwatch(session.raw)
            session.info.pop(WOKEN, None)
            # Reopening an SQLite file each time that it is locked would add to the contention.
            # Any other transaction ends with its connection.
            is_locked = self.is_sqlite and describe(error) == SQLITE_LOCKED
            is_ours = isinstance(error, Error) and not transaction
            if session.begin and (is_ours or (is_locked and not session.raw.in_transaction)):
                self._idle.append(session)
            else:
                session.close()
            raise
        if self._is_libpq:
            unwatch(session.raw)
        woken = session.info.pop(WOKEN, ())
        session.used_at = monotonic()
        self._idle.append(session)
        if len(self._idle) > 1:
            self._close_spare(session.used_at)
        for channel in woken:
            self._waker.send(channel)
        return result

    def _close_spare(self, now: float) -> None:
        with contextlib.suppress(IndexError):  # Other threads may have taken them.
            if len(self._idle) > _MOST_IDLE or now - self._idle[0].used_at > _SPARE_FOR:
                self._idle.pop(0).close()

    def _take_idle(self) -> _Session | None:
        try:
            session = self._idle.pop()
        except IndexError:
            return None
        if not self._pings or (idle := monotonic() - session.used_at) < _FRESH_FOR:
            return session
        try:
            if self._is_libpq:
                if idle < _FRESH_FOR_LIBPQ and not native.wait_readable(session.raw.fileno(), 0):
                    return session
                watch(session.raw, _SHORTEST_SILENCE)
            session.connection.exec_driver_sql("SELECT 1").close()
        except BaseException as error:
            unwatch(session.raw)
            session.close()
            if not isinstance(error, Exception):
                raise
            self.close()
            return None
        return session

    def _set_up(self, session: _Session) -> None:
        connection, idle = session.connection, self._longest_idle
        if self.is_sqlite:
            session.info[SQLITE] = session.raw
            # A new file has its log only after the first read.
            session.raw.execute("PRAGMA user_version").close()
            self._files = self._files or self._identify_files()
            session.log = WriteAheadLog.take_over(session.raw)
            session.begin = ("BEGIN IMMEDIATE",)
            return
        begin: tuple[str, ...] = ("BEGIN",)
        if self._is_mysql:
            session.say(f"SET SESSION {_MYSQL_SETTINGS}")
            session.say("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
            if getattr(connection.dialect, "is_mariadb", False):
                session.say(f"SET SESSION idle_transaction_timeout = {idle}")
            else:
                begin = (f"SET SESSION wait_timeout = {idle}", "BEGIN")
                session.commit = ("COMMIT", "SET SESSION wait_timeout = DEFAULT")
        elif self._has_own_session(session):
            isolation = "SET default_transaction_isolation = 'read committed'"
            session.say(f"{isolation}; {self._postgresql_limits('SESSION')}")
            if self.on_session is not None:
                self.on_session(connection)
        else:
            # A pooler gives each transaction any session, so a setting holds only inside one.
            session.info["is_pooled"] = True
            begin = (f"BEGIN ISOLATION LEVEL READ COMMITTED; {self._postgresql_limits('LOCAL')}",)
        self.namespace = self.namespace or migration.find_namespace(connection)
        connection.execution_options(schema_translate_map={None: self.namespace})
        session.begin = begin

    def _has_own_session(self, session: _Session) -> bool:
        """A pooler makes up the process id that it reports. pg8000 does not tell that id."""
        if not self._is_libpq:
            return False
        real = session.connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()
        return bool(real == session.raw.info.backend_pid)

    def _postgresql_limits(self, scope: str) -> str:
        return (
            # With old statistics, a search would sort all that match to find the newest few.
            f"SET {scope} enable_bitmapscan = off; "
            f"SET {scope} lock_timeout = '{_SERVER_LOCK_WAIT}s'; "
            f"SET {scope} idle_in_transaction_session_timeout = '{self._longest_idle}s'"
        )

    def _follow_files(self) -> None:
        """A kept connection would go on writing to an SQLite file that somebody has deleted."""
        self._follow_at = monotonic() + self._follow_interval
        if self._files != self._identify_files():
            self.close()
            self._files, self.is_current = [], False

    def _identify_files(self) -> list[int]:
        path = self.url.database or ""
        try:
            return [os.stat(path).st_ino, os.stat(path + "-wal").st_ino]
        except OSError:
            return []


def _close_all(sessions: list[_Session]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            sessions.pop().close()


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
