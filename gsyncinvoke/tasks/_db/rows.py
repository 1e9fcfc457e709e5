"""Adding a task's row and reading it, and the statements that differ between the databases."""

import functools
import json
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from ..._core.errors import ConfigError
from .._config import DEFAULT_QUEUE
from .._model import TaskStatus
from .._values import not_found
from .channels import DISPATCHERS, WakeupChannel
from .schema import MYSQL, Now, Stage, constant, tasks
from .statements import CompiledStatement, number

T = TypeVar("T")

#: All of a task's row but the values that can be large, and the time.
BRIEF = sa.select(
    *(each for each in tasks.c if each.name not in ("params", "result", "memo", "messages")),
    Now().label("now"),
)
_FETCH = BRIEF.where(tasks.c.id == sa.bindparam("id"))
_FETCH_LOCKED = _FETCH.with_for_update()
_START = number("start") + number("from_now") * Now()
_NEW = {
    "status": constant(TaskStatus.PENDING.value),
    "created_at": Now(),
    "modified_at": Now(),
    "run_at": _START,
    "wake_at": sa.case((Now() < _START, _START), else_=Now()),
}
_PLAIN_INSERT = tasks.insert().values(_NEW)
_INSERT = CompiledStatement(lambda _: _PLAIN_INSERT)
_INSERT_AND_NOTIFY = _PLAIN_INSERT.returning(
    tasks.c.id, sa.cast(sa.func.pg_notify(sa.bindparam("channel", type_=sa.Text), ""), sa.Text)
)
_WITH_KEY = sa.select(tasks.c.id).where(tasks.c.open_key == sa.bindparam("key"))
# Room in a packet for the statement around a value.
_STATEMENT_SIZE = 2**14
#: A value of this length fits in a packet of 64 KiB, even if every character is escaped.
ALWAYS_FITS = 24_000
_LONGEST_LIST = 500


def fetch(connection: sa.Connection, task_id: int, *, lock: bool = False) -> Any:
    row = connection.execute(_FETCH_LOCKED if lock else _FETCH, {"id": task_id}).one_or_none()
    if row is None:
        raise not_found(task_id)
    return row


def update(connection: sa.Connection, ids: int | Sequence[int], **values: Any) -> None:
    for part in in_parts([ids] if isinstance(ids, int) else ids):
        connection.execute(tasks.update().where(tasks.c.id.in_(part)).values(values))


def in_parts(values: Sequence[T]) -> list[Sequence[T]]:
    """Lists that are short enough for one statement."""
    return [values[at : at + _LONGEST_LIST] for at in range(0, len(values), _LONGEST_LIST)]


def submit(connection: sa.Connection, row: dict[str, Any]) -> int:
    """On a connection of our own, and in a transaction that may do more."""
    task_id = insert(connection, row)
    channel_for(row).wake(connection)
    return task_id


def submit_alone(connection: sa.Connection, row: dict[str, Any]) -> int:
    """In one statement, which commits by itself. The task has no key."""
    channel = channel_for(row)
    if connection.dialect.name == "postgresql" and channel.is_time_to_notify():
        values = {**_new_values(row), "channel": channel.name}
        task_id = int(connection.execute(_INSERT_AND_NOTIFY, values).scalar_one())
    else:
        task_id = insert(connection, row)
    channel.wake(connection, has_notified=True)
    return task_id


def with_key(connection: sa.Connection, key: str) -> int | None:
    return connection.scalars(_WITH_KEY, {"key": key}).first()


def channel_for(row: dict[str, Any]) -> WakeupChannel:
    is_for_runners = row["is_job"] and _is_ready(row)
    return (
        WakeupChannel.of_queue(row.get("queue", DEFAULT_QUEUE)) if is_for_runners else DISPATCHERS
    )


def _is_ready(row: dict[str, Any]) -> bool:
    return not (row.get("run_at") or row.get("delay")) and row.get("lock_name") is None


def _new_values(row: dict[str, Any]) -> dict[str, Any]:
    values = {**row, "open_key": row.get("task_key"), "listed": row["is_job"]}
    run_at, delay = values.pop("run_at", 0), values.pop("delay", 0)
    values.update(start=delay or run_at, from_now=1 if delay else 0, total=row["is_job"])
    values["stage"] = (Stage.READY if _is_ready(row) else Stage.WAITING).value
    return values


def insert(connection: sa.Connection, row: dict[str, Any], **options: Any) -> int:
    """The new task's id, or that of the unfinished task with the same key."""
    check_size(connection, row["params"], "params")
    key, dialect = row.get("task_key"), connection.dialect.name
    values = _new_values(row)

    def execute(statement: Any, parameters: dict[str, Any]) -> Any:
        return connection.execute(statement, parameters, execution_options=options)

    if key is None:
        return _INSERT.insert(connection, values, **options)
    while True:
        # No way round a duplicate may spoil the transaction, which can be the user's.
        if dialect in MYSQL:
            try:
                return _INSERT.insert(connection, values, **options)
            except sa.exc.IntegrityError:
                # A locking read sees past the transaction's snapshot.
                found = execute(_WITH_KEY.with_for_update(read=True), {"key": key}).scalar()
        else:
            result = execute(_insert_unless_key(dialect), values)
            if result.rowcount and result.inserted_primary_key and result.inserted_primary_key[0]:
                return int(result.inserted_primary_key[0])
            found = execute(_WITH_KEY, {"key": key}).scalar()
        if found is not None:
            return int(found)


def _insert_into(table: sa.Table, dialect: str) -> Any:
    """The engine has imported its own dialect. The others would slow down every start."""
    package = "mysql" if dialect in MYSQL else dialect
    return sys.modules[f"sqlalchemy.dialects.{package}"].insert(table)


@functools.cache
def _insert_unless_key(dialect: str) -> Any:
    statement = _insert_into(tasks, dialect).values(_NEW)
    return statement.on_conflict_do_nothing(index_elements=["open_key"])


def insert_if_missing(connection: sa.Connection, table: sa.Table, values: dict[str, Any]) -> None:
    if (dialect := connection.dialect.name) in MYSQL:
        connection.execute(table.insert().prefix_with("IGNORE").values(values))
    else:
        connection.execute(_insert_into(table, dialect).values(values).on_conflict_do_nothing())


def insert_or_add(
    connection: sa.Connection,
    table: sa.Table,
    new: list[dict[str, Any]],
    added: Sequence[str],
    replaced: Sequence[str] = (),
) -> None:
    """Where a row with that key exists, only add to some of its columns and replace some."""
    is_mysql = connection.dialect.name in MYSQL
    statement = _insert_into(table, connection.dialect.name)
    given = statement.inserted if is_mysql else statement.excluded
    changes = {name: table.c[name] + given[name] for name in added}
    changes.update((name, given[name]) for name in replaced)
    if is_mysql:
        statement = statement.on_duplicate_key_update(changes)
    else:
        statement = statement.on_conflict_do_update(index_elements=table.primary_key, set_=changes)
    if new:
        connection.execute(statement, new)


def error_json(connection: sa.Connection, error: str) -> str:
    """As much of the error as the server takes, several times in one statement."""
    while _packet_limit_passed(connection, 4 * (text := json.dumps(error))):
        error = error[: len(error) // 2]
    return text


def check_size(connection: sa.Connection, text: str, what: str) -> None:
    """MySQL drops a connection that sends too much, which would look like an outage."""
    if limit := _packet_limit_passed(connection, text):
        raise ConfigError(
            f"{what} does not fit in the database's max_allowed_packet of {limit} bytes. Raise "
            "that setting, or store the data elsewhere and pass its id."
        )


def _packet_limit_passed(connection: sa.Connection, text: str) -> int:
    if len(text) <= ALWAYS_FITS or connection.dialect.name not in MYSQL:
        return 0
    limit: int = connection.exec_driver_sql("SELECT @@max_allowed_packet").scalar_one()
    escaped = len(text) + sum(map(text.count, "\\\"'"))
    return limit if escaped + _STATEMENT_SIZE > limit else 0
