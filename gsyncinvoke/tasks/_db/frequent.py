"""The statements that run for each item or job.

SQLite has one write lock, so the time that SQLAlchemy spends around such a statement limits all
processes together. On a connection of our own to SQLite, they go straight to the driver.
"""

from collections import namedtuple
from typing import Any

import sqlalchemy as sa

#: The key in `Connection.info` of the driver's connection, where that may be used directly.
SQLITE = "gsyncinvoke_sqlite"


class Frequent:
    """A statement whose parameters and columns are all numbers or text."""

    def __init__(self, statement: Any) -> None:
        self._statement = statement
        # For each set of parameters: the SQL, the order of its values, and its own values.
        self._compiled: dict[tuple[str, ...], tuple[str, list[str], dict[str, Any]]] = {}
        if statement.is_select:
            self._row: Any = namedtuple("Row", statement.selected_columns.keys())  # type: ignore[misc]

    def select(self, connection: sa.Connection, parameters: dict[str, Any]) -> list[Any]:
        if SQLITE not in connection.info:
            return list(connection.execute(self._statement, parameters))
        return list(map(self._row._make, self._run_directly(connection, parameters)))

    def update(self, connection: sa.Connection, *each: dict[str, Any]) -> int:
        """Run it once for each set of parameters. With only one, returns the rows matched."""
        if SQLITE not in connection.info:
            return connection.execute(self._statement, each).rowcount
        return sum(self._run_directly(connection, parameters).rowcount for parameters in each)

    def insert(self, connection: sa.Connection, values: dict[str, Any], **options: Any) -> int:
        """Returns the new row's id."""
        if SQLITE not in connection.info:
            result: Any = connection.execute(self._statement, values, execution_options=options)
            return int(result.inserted_primary_key[0])
        return int(self._run_directly(connection, values).lastrowid)

    def _run_directly(self, connection: sa.Connection, parameters: dict[str, Any]) -> Any:
        if (keys := tuple(parameters)) not in self._compiled:
            compiled = self._statement.compile(dialect=connection.dialect, column_keys=keys)
            self._compiled[keys] = str(compiled), compiled.positiontup, compiled.params
        sql, order, constants = self._compiled[keys]
        values = constants | parameters
        return connection.info[SQLITE].execute(sql, [values[name] for name in order])
