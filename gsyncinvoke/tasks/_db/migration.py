"""Creating the tables, or bringing those of an earlier format up to date.

The statements are the difference between the database and `schema`. The version is written last,
so a migration that was cut off is finished by the next.
"""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy.schema import CreateColumn, CreateIndex, CreateSchema, CreateTable, DropIndex

from ..._core.errors import ConfigError
from . import schema

# Format 1 takes the same locks.
_POSTGRESQL_LOCK = 0x6773796E63
_MYSQL_LOCK = "gsyncinvoke_schema"
_POSTGRESQL_NAMESPACE = f"""
SELECT coalesce(
    (SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
     WHERE pg_class.oid = to_regclass('{schema.versions.name}')),
    current_schema())
"""


def find_namespace(connection: sa.Connection) -> str | None:
    """Where a server's connection finds the tables, or else would create them."""
    query = (
        _POSTGRESQL_NAMESPACE if connection.dialect.name == "postgresql" else "SELECT DATABASE()"
    )
    namespace: str | None = connection.exec_driver_sql(query).scalar()
    return namespace


def stored_version(connection: sa.Connection) -> int | None:
    if not sa.inspect(connection).has_table(schema.versions.name, _namespace(connection)):
        return None
    version: int | None = connection.scalar(sa.select(sa.func.max(schema.versions.c.version)))
    if version is not None and version > schema.VERSION:
        raise ConfigError(
            f"The tasks in {connection.engine.url} are in format {version}, and this release "
            f"knows only format {schema.VERSION}. Upgrade gsyncinvoke."
        )
    return version


def migrate(connection: sa.Connection) -> None:
    """One process at a time. Except on MySQL, the caller must have begun a transaction."""
    say, dialect = connection.exec_driver_sql, connection.dialect.name
    if dialect == "postgresql":
        say(f"SELECT pg_advisory_xact_lock({_POSTGRESQL_LOCK})")
    elif dialect in schema.MYSQL and not say(f"SELECT GET_LOCK('{_MYSQL_LOCK}', 2)").scalar():
        raise sa.exc.OperationalError(None, None, Exception(1205, "Another process is migrating"))
    for statement in statements(connection):
        say(statement, execution_options={"no_parameters": True})
    if dialect in schema.MYSQL:
        say(f"SELECT RELEASE_LOCK('{_MYSQL_LOCK}')")


def statements(connection: sa.Connection) -> list[str]:
    """What `migrate` would run now."""
    if stored_version(connection) == schema.VERSION:
        return []
    # With named parameters, a percent sign in a schema's name is not doubled.
    dialect = connection.engine.url.get_dialect()(paramstyle="named")  # type: ignore[call-arg]
    return [
        str(each.compile(dialect=dialect, compile_kwargs={"literal_binds": True})).strip()
        if not isinstance(each, str)
        else each
        for each in _difference(connection, dialect)
    ]


def _difference(connection: sa.Connection, dialect: sa.Dialect) -> Iterator[Any]:
    inspector, namespace, copies = sa.inspect(connection), _namespace(connection), sa.MetaData()
    has_namespace = namespace is None or inspector.has_schema(namespace)
    if namespace is not None and not has_namespace:
        yield CreateSchema(namespace)
    existing = inspector.get_table_names(namespace) if has_namespace else []
    for original in schema.metadata.sorted_tables:
        table = original.to_metadata(copies, schema=namespace)  # type: ignore[arg-type]
        indexes: set[str | None] = set()
        if table.name not in existing:
            yield CreateTable(table)
        else:
            indexes = {each["name"] for each in inspector.get_indexes(table.name, namespace)}
            yield from _add_columns(table, inspector, dialect)
        for index in sorted(table.indexes, key=lambda index: str(index.name)):
            if index.name not in indexes:
                yield CreateIndex(index)
        for name in schema.DROPPED_INDEXES:
            if name in indexes:
                yield DropIndex(sa.Index(name, table.c.id))
    versions = copies.tables[
        f"{namespace}.{schema.versions.name}" if namespace else schema.versions.name
    ]
    is_new = stored_version(connection) is None
    yield (versions.insert() if is_new else versions.update()).values(version=schema.VERSION)


def _add_columns(table: sa.Table, inspector: sa.Inspector, dialect: sa.Dialect) -> list[str]:
    existing = {each["name"] for each in inspector.get_columns(table.name, table.schema)}
    clauses = [
        f"ADD COLUMN {CreateColumn(column).compile(dialect=dialect)}"
        for column in table.columns
        if column.name not in existing
    ]
    # SQLite adds one column at a time. MySQL may copy the table for each statement.
    if clauses and dialect.name != "sqlite":
        clauses = [", ".join(clauses)]
    name = dialect.identifier_preparer.format_table(table)
    return [f"ALTER TABLE {name} {clause}" for clause in clauses]


def _namespace(connection: sa.Connection) -> str | None:
    return connection.schema_for_object(schema.tasks)
