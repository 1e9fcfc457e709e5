"""Creating the tables, or bringing those of an earlier format up to date.

The statements are the difference between the database and `schema`. The version is written last,
so a migration that was cut off is finished by the next.
"""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy.schema import CreateColumn, CreateSchema, CreateTable, DropIndex

from ..._core.errors import ConfigError
from .._config import DEFAULT_QUEUE
from . import schema

# Of formats 1 and 2.
_DROPPED_INDEXES = [
    f"gsyncinvoke_tasks_{name}"
    for name in (
        *("next", "held", "owner", "owner_status", "status", "waiting", "ready", "blocked"),
        *("tallied", "name", "name_status", "owned", "owned_name", "owned_status"),
    )
]
# On MySQL, format 2's job runner names this index in the transaction that saves a job's outcome.
_KEPT_IN_MYSQL = "gsyncinvoke_tasks_ready"
# Format 2's sums. The table stays, because that release's running processes still use it.
_OLD_TOTALS = "gsyncinvoke_totals"
# Every format takes the same locks.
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
    tables = {
        table: table.to_metadata(copies, schema=namespace)  # type: ignore[arg-type]
        for table in schema.metadata.sorted_tables
    }
    indexes: set[str | None] = set()
    for table in tables.values():
        columns = set(table.c.keys())
        if table.name not in existing:
            if dialect.name in schema.MYSQL:
                # Here, because naming it in `schema` would import this dialect for everyone.
                table.dialect_kwargs[f"{dialect.name}_engine"] = "InnoDB"
            yield CreateTable(table)
        else:
            columns = {each["name"] for each in inspector.get_columns(table.name, namespace)}
            indexes |= {each["name"] for each in inspector.get_indexes(table.name, namespace)}
        yield from _add_columns(table, columns, dialect)
    for name in _DROPPED_INDEXES:
        if name in indexes and not (name == _KEPT_IN_MYSQL and dialect.name in schema.MYSQL):
            yield DropIndex(sa.Index(name, tables[schema.tasks].c.id))
    if (version := stored_version(connection)) is not None:
        yield from _convert(tables[schema.tasks], tables[schema.counts], _OLD_TOTALS in existing)
    for name, index in schema.INDEXES.items():
        if schema.index_name(name) not in indexes:
            yield _create_index(schema.index_name(name), index, tables[index.table], dialect)
    versions = tables[schema.versions]
    write = versions.insert() if version is None else versions.update()
    yield write.values(version=schema.VERSION)


def _add_columns(table: sa.Table, existing: set[str], dialect: sa.Dialect) -> list[str]:
    new = {each.name: str(CreateColumn(each).compile(dialect=dialect)) for each in table.columns}
    if dialect.name in schema.MYSQL and table.name == schema.tasks.name:
        for flag in schema.FLAGS:
            new[flag.name] = f"{flag.name} BOOL AS ({flag.condition}) VIRTUAL"
    clauses = [f"ADD COLUMN {text}" for name, text in new.items() if name not in existing]
    # SQLite adds one column at a time. MySQL may copy the table for each statement.
    if clauses and dialect.name != "sqlite":
        clauses = [", ".join(clauses)]
    name = dialect.identifier_preparer.format_table(table)
    return [f"ALTER TABLE {name} {clause}" for clause in clauses]


def _convert(tasks: sa.Table, counts: sa.Table, has_totals: bool) -> Iterator[Any]:
    """What cannot wait for the sweep, which converts the other rows. Each is safe to repeat."""
    is_old = tasks.c.status == "pending", tasks.c.held == 0, tasks.c.stage < schema.Stage.WAITING
    yield tasks.update().where(*is_old).values(stage=tasks.c.stage + schema.Stage.WAITING.value)
    if has_totals:
        was_half_pruned = sa.column("tallied") == 2
        yield tasks.update().where(was_half_pruned).values(stage=schema.Stage.PRUNING.value)
        names = "name", "status", "tasks", "success", "fail"
        totals = sa.table(_OLD_TOTALS, *map(sa.column, names), schema=tasks.schema)
        pruned = sa.select(totals, sa.literal(0), schema.constant(DEFAULT_QUEUE), sa.literal(0))
        yield counts.delete()
        yield counts.insert().from_select(
            [*names, "is_job", "queue", "version"], pruned.where(totals.c.status == schema.PRUNED)
        )


def _create_index(name: str, index: schema.Index, table: sa.Table, dialect: sa.Dialect) -> str:
    keys = schema.POSTGRESQL_KEYS if dialect.name == "postgresql" else {"name": "name", "id": "id"}
    columns, where = index.columns.format_map(keys), index.where
    if dialect.name in schema.MYSQL:
        columns, where = ", ".join(filter(None, [index.first_in_mysql, columns])), ""
    on = f"{dialect.identifier_preparer.format_table(table)} ({columns})"
    return f"CREATE {'UNIQUE ' * index.is_unique}INDEX {name} ON {on}{where and ' WHERE '}{where}"


def _namespace(connection: sa.Connection) -> str | None:
    return connection.schema_for_object(schema.tasks)
