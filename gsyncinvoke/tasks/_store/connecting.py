"""From a URL to connections whose every wait has a bound."""

import _socket
import contextlib
import importlib
import io
import os
import signal
import sys
from importlib.util import find_spec
from time import monotonic
from typing import Any

import sqlalchemy as sa

from ..._core.errors import ConfigError
from ..._os import native
from .._config import QueueConfig
from .._db import schema

_OLDEST_SQLITE = (3, 35)
_LONGEST_GREETING = 30.0
_CONNECT_TIMEOUT = 10
_COMMON: dict[str, Any] = {
    "isolation_level": "AUTOCOMMIT",
    "hide_parameters": True,
    "poolclass": sa.NullPool,
}
LIBPQ_DRIVERS = ("psycopg2", "psycopg")
# What drivers import only when they connect, which may be in a thread that must import nothing.
_CODECS = ("ascii", "cp1252", "idna", "latin_1", "utf_8")
_LATE_IMPORTS = {"mysqldb": ("MySQLdb.connections", "MySQLdb.converters", "MySQLdb.cursors")}


def make_engine(config: QueueConfig, longest_silence: int) -> sa.Engine:
    """An engine with no pool, whose statements commit by themselves."""
    try:
        url = _with_driver(sa.make_url(config.url))
        backend = url.get_backend_name()
        if backend not in schema.DIALECTS:
            raise ConfigError(
                f"Tasks cannot be kept in {backend!r}. Begin the URL with sqlite://, "
                "postgresql:// or mysql://."
            )
        if url.get_dialect().is_async:
            raise ConfigError(f"{url.drivername} is for asyncio. Name a blocking driver.")
        if backend == "sqlite":
            return _sqlite_engine(url, config.directory)
        return _server_engine(url, longest_silence)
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


def _with_driver(url: sa.URL) -> sa.URL:
    """Hosting services hand out postgres:// URLs, which name no driver."""
    backend, _, driver = url.drivername.partition("+")
    if backend not in ("postgres", "postgresql"):
        return url
    if not driver:
        default = url.set(drivername="postgresql").get_driver_name()
        driver = next(filter(find_spec, (default, *LIBPQ_DRIVERS, "pg8000")), default)
    return url.set(drivername=f"postgresql+{driver}")


def _server_engine(url: sa.URL, silence: int) -> sa.Engine:
    driver = url.get_driver_name()
    timeouts = {"connect_timeout": _CONNECT_TIMEOUT}
    if driver == "pg8000":
        timeouts = {"timeout": silence}
    elif driver in ("mysqldb", "pymysql", "mariadbconnector"):
        timeouts.update(read_timeout=silence, write_timeout=silence)
    arguments: dict[str, Any] = {k: v for k, v in timeouts.items() if k not in url.query}
    if driver == "psycopg":
        # Behind a pooler, the next statement may reach a server that has not prepared it.
        arguments["prepare_threshold"] = None
    for module in (*_LATE_IMPORTS.get(driver, ()), *(f"encodings.{name}" for name in _CODECS)):
        importlib.import_module(module)
    engine = sa.create_engine(url, connect_args=arguments, **_COMMON)
    if driver in LIBPQ_DRIVERS:
        # First, so that SQLAlchemy's own questions to a new connection are watched too.
        sa.event.listen(
            engine, "connect", lambda raw, _: watch(raw, _LONGEST_GREETING), insert=True
        )
    return engine


def _sqlite_engine(url: sa.URL, directory: str) -> sa.Engine:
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
    # SQLite's own waiting backs off to 100 ms, and would starve beside a task that commits all the
    # time. `Database.run` waits instead.
    arguments = {"timeout": 0, "check_same_thread": False}
    engine = sa.create_engine(url, connect_args=arguments, **_COMMON)
    if (version := engine.dialect.loaded_dbapi.sqlite_version_info) < _OLDEST_SQLITE:
        raise ConfigError(
            f"{sys.executable} has SQLite {'.'.join(map(str, version))}, and tasks need SQLite "
            f"{'.'.join(map(str, _OLDEST_SQLITE))} or later. Use a newer Python, or PostgreSQL."
        )
    sa.event.listen(engine, "connect", _configure_sqlite)
    return engine


def _configure_sqlite(connection: Any, _: object) -> None:
    with contextlib.ExitStack() as on_error:
        on_error.callback(connection.close)
        # Only for a new file. A commit changes a few bytes on many pages, and writes them whole.
        connection.execute("PRAGMA page_size = 1024")
        connection.execute("PRAGMA journal_mode = WAL")
        # An item's mark must be on the disk before the item runs.
        connection.execute("PRAGMA synchronous = FULL")
        # On macOS a plain fsync leaves the data in the drive's cache. Other systems ignore this.
        connection.execute("PRAGMA fullfsync = ON")
        on_error.pop_all()


class WriteAheadLog:
    """Syncs an SQLite connection's commits, as the first step after each.

    SQLite itself would keep its only write lock while it waits for the disk, which is most of a
    commit. A sync covers every earlier commit too, whichever process has made it.
    """

    def __init__(self, connection: Any, path: str) -> None:
        self._connection = connection
        # SQLite locks the database and its index, but not this file. So closing it is harmless.
        self._file = io.FileIO(path)
        # A new connection syncs once, since it may replace one whose sync has failed.
        self._changes = -1

    @classmethod
    def take_over(cls, connection: Any) -> "WriteAheadLog | None":
        """None if SQLite goes on syncing by itself. The connection must have read something."""
        ((mode,),) = connection.execute("PRAGMA journal_mode")
        if mode != "wal" or sys.platform != "linux":
            return None
        try:
            log = cls(
                connection, connection.execute("PRAGMA database_list").fetchall()[0][2] + "-wal"
            )
        except OSError:
            return None
        # It still syncs around each checkpoint.
        connection.execute("PRAGMA synchronous = NORMAL")
        return log

    def sync(self, *, even_if_unchanged: bool) -> None:
        """A transaction that changes nothing may rely on another's, as a submit with a key does."""
        if (changes := self._connection.total_changes) != self._changes or even_if_unchanged:
            try:
                os.fdatasync(self._file)
            except OSError as error:
                raise self._connection.OperationalError(f"disk I/O error: {error}") from error
            self._changes = changes

    def close(self) -> None:
        self._file.close()


# libpq has no timeout for a server that has gone silent. So a thread, the watchdog, shuts the
# socket down at the connection's deadline, and the driver then reports a lost connection.
_deadlines: dict[Any, float] = {}
_watchdog: dict[str, object] = {}
os.register_at_fork(after_in_child=_deadlines.clear)
os.register_at_fork(after_in_child=_watchdog.clear)


def watch(connection: Any, seconds: float) -> None:
    """Break the driver's connection unless `unwatch` is called within that time."""
    _deadlines[connection] = monotonic() + seconds
    if not _watchdog and _watchdog.setdefault("starter", me := object()) is me:
        native.start_new_thread(_break_silent_connections, ())


def unwatch(connection: Any) -> None:
    _deadlines.pop(connection, None)


def _break_silent_connections() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        native.sleep(1.0)
        for connection, deadline in _deadlines.copy().items():
            if monotonic() > deadline and _deadlines.pop(connection, 0):
                # A driver that has closed its socket raises. `_socket` is never patched.
                with (
                    contextlib.suppress(Exception),
                    contextlib.closing(_socket.socket(fileno=os.dup(connection.fileno()))) as copy,
                ):
                    copy.shutdown(_socket.SHUT_RDWR)
