"""The statements that run for each item, job or poll.

SQLAlchemy's work around such a statement takes as long as the statement. So each is turned into SQL
once for each connection, and on a connection of our own it goes straight to the driver.
"""

from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from .schema import MYSQL

#: The key in `Connection.info` of SQLite's own connection, where that may be used directly.
SQLITE = "gsyncinvoke_sqlite"
_PREPARING_CURSOR = "gsyncinvoke_cursor"
_COMPILED = "gsyncinvoke_compiled"
# A plan is made once, perhaps while the table is still small. So it must not be a scan.
_PLAN_ONCE = "SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET jit = off"


def allow_preparing(connection: sa.Connection) -> None:
    """For a runner's connection that has a PostgreSQL session to itself."""
    raw: Any = connection.connection.dbapi_connection
    # EXECUTE takes no parameters from the protocol, so the driver must write them into the text.
    is_old = connection.dialect.driver == "psycopg2"
    cursor = raw.cursor() if is_old else connection.dialect.loaded_dbapi.ClientCursor(raw)
    cursor.execute(_PLAN_ONCE)
    connection.info[_PREPARING_CURSOR] = cursor


def number(name: str) -> sa.BindParameter[int]:
    return sa.bindparam(name, type_=sa.BigInteger)


def numbers(name: str, size: int) -> list[sa.BindParameter[int]]:
    return [number(f"{name}{at}") for at in range(size)]


class CompiledStatement:
    """A statement whose parameters and columns are all numbers or text."""

    def __init__(self, build: Callable[[int], Any]) -> None:
        """`build` gets the length of the statement's lists. Their parameters end in 0, 1, 2..."""
        self._build = build

    def select(self, connection: sa.Connection, values: dict[str, Any], **lists: Any) -> list[Any]:
        compiled, cursor = self._run(connection, values, lists)
        return list(map(compiled.make_row, cursor.fetchall()))

    def update(self, connection: sa.Connection, values: dict[str, Any], **lists: Any) -> int:
        """Returns the number of rows that matched."""
        return int(self._run(connection, values, lists)[1].rowcount)

    def insert(self, connection: sa.Connection, values: dict[str, Any], **options: Any) -> int:
        """Returns the new row's id. The connection may be a user's."""
        if SQLITE in connection.info:
            return int(self._run(connection, values, {})[1].lastrowid)
        result: Any = connection.execute(self._build(0), values, execution_options=options)
        return int(result.inserted_primary_key[0])

    def _run(
        self, connection: sa.Connection, values: dict[str, Any], lists: dict[str, Sequence[Any]]
    ) -> tuple["_Compiled", Any]:
        # Lists are filled up with NULL to a power of two, so that few statements serve them all.
        size = 1 << (max(map(len, lists.values())) - 1).bit_length() if lists else 0
        known, key = connection.info.setdefault(_COMPILED, {}), (self, size, *values)
        if (compiled := known.get(key)) is None:
            compiled = _Compiled(self._build(size), connection, list(values), f"gsi{len(known)}")
            compiled.lists = {name: [f"{name}{at}" for at in range(size)] for name in lists}
            known[key] = compiled
        values = compiled.defaults | values
        for name, given in lists.items():
            values.update(zip(compiled.lists[name], given, strict=False))
        return compiled, compiled.execute(values)


class _Compiled:
    """A statement with certain parameters, in the form that one connection's driver takes."""

    def __init__(self, statement: Any, connection: sa.Connection, keys: list[str], name: str):
        dialect, info = connection.dialect, connection.info
        self.lists: dict[str, list[str]] = {}
        self._cursor = info.get(_PREPARING_CURSOR)
        self._send = info[SQLITE].execute if SQLITE in info else connection.exec_driver_sql
        schemas = connection.get_execution_options().get("schema_translate_map")
        compiled = statement.compile(
            dialect=type(dialect)(paramstyle="numeric_dollar") if self._cursor else dialect,  # type: ignore[call-arg]
            column_keys=keys,
            schema_translate_map=schemas,
            render_schema_translate=bool(schemas),
        )
        self._sql, self._order = str(compiled), compiled.positiontup
        self.defaults = compiled.construct_params(_check=False)
        if self._cursor:
            is_text = (isinstance(compiled.binds[key].type, sa.String) for key in self._order)
            types = ", ".join("text" if each else "bigint" for each in is_text)
            self._cursor.execute(f"PREPARE {name}({types}) AS {self._sql}")
            self._sql = f"EXECUTE {name}({','.join(['%s'] * len(self._order))})"
        # Only MySQL stores text in a form of ours.
        is_mysql = dialect.name in MYSQL
        self._encoders = {
            key: encode
            for bind, key in compiled.bind_names.items()
            if is_mysql and (encode := bind.type.dialect_impl(dialect).bind_processor(dialect))
        }
        if statement.is_select:
            columns = statement.selected_columns
            make = namedtuple("Row", columns.keys())._make  # type: ignore[attr-defined]
            self.make_row: Callable[[Any], Any] = (
                (
                    lambda row: make(
                        v.decode(errors="replace") if type(v) is bytes else v for v in row
                    )
                )
                if is_mysql
                else make
            )

    def execute(self, values: dict[str, Any]) -> Any:
        for key, encode in self._encoders.items():
            values[key] = encode(values[key])
        given = values if self._order is None else tuple(map(values.__getitem__, self._order))
        if self._cursor is None:
            return self._send(self._sql, given)
        self._cursor.execute(self._sql, given)
        return self._cursor
