"""The statements that run for each item or job.

SQLAlchemy's work around such a statement takes as long as the statement. So on SQLite, whose one
write lock makes that time limit all processes together, they go straight to the driver on a
connection of our own. On a server, an update is at least turned into SQL only once.
"""

from collections import namedtuple
from typing import Any

import sqlalchemy as sa

#: The key in `Connection.info` of the driver's connection, where that may be used directly.
SQLITE = "gsyncinvoke_sqlite"
# The key in `Connection.info` of the statements that have been compiled for that connection.
_COMPILED = "gsyncinvoke_compiled"


class Frequent:
    """A statement whose parameters and columns are all numbers or text."""

    def __init__(self, statement: Any) -> None:
        self._statement = statement
        if statement.is_select:
            self._row: Any = namedtuple("Row", statement.selected_columns.keys())  # type: ignore[misc]

    def select(self, connection: sa.Connection, parameters: dict[str, Any]) -> list[Any]:
        if SQLITE not in connection.info:
            return list(connection.execute(self._statement, parameters))
        return list(map(self._row._make, self._run_compiled(connection, parameters)))

    def update(self, connection: sa.Connection, *each: dict[str, Any]) -> int:
        """Run it once for each set of parameters. With only one, returns the rows matched."""
        return sum(self._run_compiled(connection, parameters).rowcount for parameters in each)

    def insert(self, connection: sa.Connection, values: dict[str, Any], **options: Any) -> int:
        """Returns the new row's id."""
        if SQLITE not in connection.info:
            result: Any = connection.execute(self._statement, values, execution_options=options)
            return int(result.inserted_primary_key[0])
        return int(self._run_compiled(connection, values).lastrowid)

    def _run_compiled(self, connection: sa.Connection, parameters: dict[str, Any]) -> Any:
        info, key = connection.info, (self, *parameters)
        known = info.setdefault(_COMPILED, {})
        if key not in known:
            known[key] = _Compiled(self._statement, connection, list(parameters))
        execute = info[SQLITE].execute if SQLITE in info else connection.exec_driver_sql
        return execute(known[key].sql, known[key].values(parameters))


class _Compiled:
    """A statement with certain parameters, in the form that a connection's driver takes."""

    def __init__(self, statement: Any, connection: sa.Connection, keys: list[str]) -> None:
        dialect = connection.dialect
        schemas = connection.get_execution_options().get("schema_translate_map")
        compiled = statement.compile(
            dialect=dialect,
            column_keys=keys,
            schema_translate_map=schemas,
            render_schema_translate=bool(schemas),
        )
        self.sql = str(compiled)
        self._order = compiled.positiontup
        self._constants = compiled.params
        self._converters = {
            name: convert
            for bind, name in compiled.bind_names.items()
            if (convert := bind.type.dialect_impl(dialect).bind_processor(dialect))
        }

    def values(self, parameters: dict[str, Any]) -> Any:
        values = self._constants | parameters
        for name, convert in self._converters.items():
            values[name] = convert(values[name])
        return values if self._order is None else tuple(values[name] for name in self._order)
