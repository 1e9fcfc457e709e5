"""Submitting a task in the user's own transaction."""

from dataclasses import dataclass
from os.path import realpath
from typing import Any

import sqlalchemy as sa

from ..._core.errors import ConfigError
from . import migration, rows, schema
from .database import Database

# Two addresses lead to the same server if it gives the same answer to both.
_WHICH_SERVER = {
    "postgresql": "SELECT current_database(), extract(epoch FROM pg_postmaster_start_time())::text",
    **dict.fromkeys(schema.MYSQL, "SELECT @@hostname, @@port, @@datadir"),
}


@dataclass(frozen=True)
class Target:
    """Where the task tables are."""

    url: sa.URL
    namespace: str | None = None
    # Set if the user's connection must first show that it leads to this server.
    server: tuple[Any, ...] | None = None


def server_target(database: Database, theirs: sa.URL) -> Target:
    ours = database.url
    if _WHICH_SERVER.get(theirs.get_backend_name()) != _WHICH_SERVER.get(
        ours.get_backend_name(), ""
    ):
        raise _elsewhere(theirs, ours)
    if _address(theirs) == _address(ours):
        if not database.is_current:
            database.run(lambda _: None)
        return Target(ours, database.namespace)
    server = database.run(_ask_server)
    return Target(ours, database.namespace, server)


def sqlite_target(database: Database, connection: sa.Connection) -> Target:
    ours = database.url
    path = connection.scalar(sa.text("SELECT file FROM pragma_database_list WHERE seq = 0"))
    is_same = "uri" in ours.query or realpath(path) == realpath(ours.database or "")
    if not (database.is_sqlite and is_same):
        raise _elsewhere(connection.engine.url, ours)
    if getattr(connection.connection.dbapi_connection, "in_transaction", False):
        # It may hold the write lock, for which a connection of ours would wait in vain.
        migration.migrate(connection)
    else:
        database.run(lambda _: None)
    return Target(ours)


def duplicate_of(database: Database, row: dict[str, Any]) -> int | None:
    """On MySQL, an insert that meets the key would lock the other task until the user commits."""
    if row["task_key"] is None or database.url.get_backend_name() not in schema.MYSQL:
        return None
    return database.run(lambda connection: rows.with_key(connection, row["task_key"]))


def submit(connection: sa.Connection, target: Target, row: dict[str, Any]) -> int:
    if target.server is not None and _ask_server(connection) != target.server:
        raise _elsewhere(connection.engine.url, target.url)
    # The connection may have a tenant's search path, or a map of its own.
    translation = {None: target.namespace} if target.namespace else None
    task_id = rows.insert(connection, row, schema_translate_map=translation)
    rows.channel_for(row).wake_from(connection, target.url)
    return task_id


def _address(url: sa.URL) -> tuple[Any, ...]:
    places = ("host", "port", "dbname", "service", "unix_socket", "unix_sock")
    return url.host, url.port, url.database, *map(url.query.get, places)


def _ask_server(connection: sa.Connection) -> tuple[Any, ...]:
    return tuple(connection.exec_driver_sql(_WHICH_SERVER[connection.dialect.name]).one())


def _elsewhere(theirs: sa.URL, ours: sa.URL) -> ConfigError:
    return ConfigError(
        f"connection= leads to {theirs}, but the tasks are in {ours}. "
        "Give the TaskQueue the application's own database, or leave connection= out."
    )
