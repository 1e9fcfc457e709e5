"""Submitting a task in the user's own transaction, which nothing here may spoil."""

from collections.abc import Callable
from os.path import realpath
from typing import Any, NamedTuple

import sqlalchemy as sa

from ..._core.errors import ConfigError
from .._config import QueueConfig
from .._db import migration, rows, schema
from .._db.errors import is_lock_error, refuse_if_unencodable
from . import wakeup
from .database import Database

# Runs some work, in whichever thread may do so.
Runner = Callable[[Callable[..., Any]], Any]

# The database, and then what tells one server from another. A URL does not tell: the database's
# name may come from the user's name, from the environment or from an engine's own arguments.
# On MySQL, any database of the server will do, because each statement names the queue's.
_WHERE = {
    "postgresql": "SELECT current_database(), current_setting('server_encoding'), "
    "extract(epoch FROM pg_postmaster_start_time())::text",
    **dict.fromkeys(schema.MYSQL, "SELECT '', 'UTF8', @@hostname, @@port, @@datadir"),
}
_TRIES = 5


class _Target(NamedTuple):
    """Where the task tables are."""

    url: sa.URL
    namespace: str | None = None
    encoding: str = "UTF8"


def submit(
    connection: sa.Connection,
    row: dict[str, Any],
    config: QueueConfig,
    on_ours: Runner,
    on_theirs: Runner,
) -> int:
    """`on_theirs` is for work that uses `connection`, and `on_ours` for other work."""
    key, checked = row["task_key"], ("gsyncinvoke", config.url, config.schema)
    if connection.dialect.name == "sqlite":
        return int(on_theirs(lambda ours: _insert(connection, _check_file(ours, connection), row)))
    if (target := connection.info.get(checked)) is None:
        target, place = on_ours(lambda ours: _locate(ours, connection))
        on_theirs(lambda _: _check_server(connection, target, place))
        connection.info[checked] = target
    if target.encoding != "UTF8":
        labels = sa.literal("".join(each for each in row.values() if isinstance(each, str)))
        on_ours(lambda ours: ours.run(lambda c: c.scalar(sa.select(sa.func.length(labels)))))
    # On MySQL, an insert that meets the key would lock the other task until the user commits.
    looks_first = key is not None and connection.dialect.name in schema.MYSQL
    tries = 0
    while True:
        if looks_first and (found := on_ours(lambda o: o.run(lambda c: rows.with_key(c, key)))):
            return int(found)
        # The last try has no savepoint, so its error is the user's to see.
        tries += 1
        if task_id := on_theirs(lambda _, n=tries: _insert(connection, target, row, n < _TRIES)):
            return int(task_id)
        looks_first = True


def _insert(
    connection: sa.Connection, target: _Target, row: dict[str, Any], may_repeat: bool = False
) -> int | None:
    """None if the task with this key has changed since the transaction took its snapshot.

    PostgreSQL then refuses the statement, and with it all since the last savepoint.
    """
    say = connection.exec_driver_sql
    has_snapshot = (
        may_repeat
        and row["task_key"] is not None
        and connection.dialect.name == "postgresql"
        and not connection.connection.dbapi_connection.autocommit  # type: ignore[union-attr]
        and say("SHOW transaction_isolation").scalar() in ("repeatable read", "serializable")
    )
    if has_snapshot:
        say("SAVEPOINT gsyncinvoke")
    try:
        # The connection may have a tenant's search path, or a map of its own.
        translation = {None: target.namespace} if target.namespace else None
        task_id = rows.insert(connection, row, schema_translate_map=translation)
    except (sa.exc.DBAPIError, UnicodeEncodeError) as error:
        refuse_if_unencodable(error)
        if not (has_snapshot and is_lock_error(error)):
            raise
        say("ROLLBACK TO SAVEPOINT gsyncinvoke; RELEASE SAVEPOINT gsyncinvoke")
        return None
    if has_snapshot:
        say("RELEASE SAVEPOINT gsyncinvoke")
    wakeup.wake_on_commit(rows.channel_for(row), connection, target.url)
    return task_id


def take_write_lock(connection: sa.Connection) -> None:
    """SQLite waits for that lock only if the transaction has not read anything yet."""
    try:
        connection.execute(schema.versions.delete().where(sa.false()))
    except sa.exc.OperationalError as error:
        if "no such table" not in str(error.orig):
            raise


def _check_file(database: Database, connection: sa.Connection) -> _Target:
    ours = database.url
    is_open = getattr(connection.connection.dbapi_connection, "in_transaction", False)
    if is_open:
        take_write_lock(connection)
    path = connection.scalar(sa.text("SELECT file FROM pragma_database_list WHERE seq = 0"))
    is_same = "uri" in ours.query or realpath(path) == realpath(ours.database or "")
    if not (database.is_sqlite and is_same):
        raise _elsewhere(connection, ours)
    if is_open:
        # It may hold the write lock, for which a connection of ours would wait in vain.
        migration.migrate(connection)
    else:
        database.run(lambda _: None)
    return _Target(ours)


def _locate(database: Database, theirs: sa.Connection) -> tuple[_Target, tuple[Any, ...]]:
    if _WHERE.get(theirs.dialect.name) != _WHERE.get(database.url.get_backend_name(), ""):
        raise _elsewhere(theirs, database.url)
    place = database.run(_ask_where)
    return _Target(database.url, database.namespace, place[1]), place


def _check_server(connection: sa.Connection, target: _Target, ours: tuple[Any, ...]) -> None:
    # One address may lead to any server of a cluster.
    parts = 1 if _address(connection.engine.url) == _address(target.url) else None
    if _ask_where(connection)[:parts] != ours[:parts]:
        raise _elsewhere(connection, target.url)


def _address(url: sa.URL) -> tuple[Any, ...]:
    places = ("host", "port", "service", "unix_socket", "unix_sock")
    return url.host, url.port, *map(url.query.get, places)


def _ask_where(connection: sa.Connection) -> tuple[Any, ...]:
    return tuple(connection.exec_driver_sql(_WHERE[connection.dialect.name]).one())


def _elsewhere(theirs: sa.Connection, ours: sa.URL) -> ConfigError:
    return ConfigError(
        f"connection= leads to {theirs.engine.url}, but the tasks are in {ours}. "
        "Give the TaskQueue the application's own database, or leave connection= out."
    )
