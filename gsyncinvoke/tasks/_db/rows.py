"""Adding a task's row, reading it, and changing its status."""

import json
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from ..._core.errors import ConfigError
from .._model import FINISHED, TaskStatus
from .._values import not_found
from .frequent import Frequent
from .schema import MYSQL, Now, Stage, failures, items, shares, tasks
from .wakeup import Channel

_FETCH = sa.select(tasks, Now().label("now")).where(tasks.c.id == sa.bindparam("id"))
_FETCH_LOCKED = _FETCH.with_for_update()
_NEW = {"status": TaskStatus.PENDING.value, "created_at": Now(), "modified_at": Now()}
_INSERT = Frequent(tasks.insert().values(_NEW))
_INSERT_AND_NOTIFY = {
    channel: tasks.insert()
    .values(_NEW)
    .returning(tasks.c.id, sa.literal_column(f"pg_notify('{channel.value}', '')::text"))
    for channel in Channel
}
_INSERTS: dict[str, Any] = {"sqlite": sqlite.insert, "postgresql": postgresql.insert}
_INSERT_UNLESS_KEY = {
    name: insert(tasks).values(_NEW).on_conflict_do_nothing(index_elements=["open_key"])
    for name, insert in _INSERTS.items()
}
_WITH_KEY = sa.select(tasks.c.id).where(tasks.c.open_key == sa.bindparam("key"))
# The item is copied by the server, so that the statement is small however large the item is.
_ADD_FAILURE = failures.insert().from_select(
    ["task_id", "number", "item", "error", "in_doubt"],
    sa.select(
        items, sa.bindparam("text", type_=sa.Text), sa.bindparam("doubt", type_=sa.Boolean)
    ).where(items.c.task_id == sa.bindparam("task"), items.c.number == sa.bindparam("place")),
)
# Room in a packet for the statement around a value.
_STATEMENT_SIZE = 2**14
# A value of this length fits in a packet of 64 KiB, even if every character is escaped.
ALWAYS_FITS = 24_000

CUT_OFF = "The task's process stopped while it ran."


def fetch(connection: sa.Connection, task_id: int, *, lock: bool = False) -> Any:
    row = connection.execute(_FETCH_LOCKED if lock else _FETCH, {"id": task_id}).one_or_none()
    if row is None:
        raise not_found(task_id)
    return row


def update(connection: sa.Connection, task_id: int, **values: Any) -> None:
    connection.execute(tasks.update().where(tasks.c.id == task_id).values(values))


def touch(connection: sa.Connection, task_id: int) -> None:
    """Return only if the task's row can be written."""
    update(connection, task_id, crashes=tasks.c.crashes)


def status_values(status: TaskStatus) -> dict[str, Any]:
    values = {"status": status.value, "modified_at": Now(), "stage": Stage.WAITING.value}
    return {**values, "open_key": None, "ended_at": Now()} if status in FINISHED else values


def set_status(connection: sa.Connection, row: Any, status: TaskStatus, **values: Any) -> None:
    """The caller must have locked the row."""
    update(connection, row.id, **status_values(status), **values)
    after_status(connection, row, status)


def after_status(connection: sa.Connection, row: Any, status: TaskStatus) -> None:
    """All that belongs in the transaction that gives a task this status."""
    if row.held and row.holder is None:
        mark_shares_stale(connection, row.id)
    if status in FINISHED and row.on_end:
        job = json.loads(row.on_end)
        params = json.dumps({job.pop("argument"): row.id})
        submit(connection, {**job, "is_job": 1, "params": params, "owner": row.owner})
    if status == TaskStatus.PENDING or row.lock_name is not None:
        Channel.TASKS.wake(connection)


def mark_shares_stale(connection: sa.Connection, task_id: int) -> None:
    connection.execute(shares.update().where(shares.c.task_id == task_id).values(is_stale=1))


def submit(connection: sa.Connection, row: dict[str, Any]) -> int:
    channel = channel_for(row)
    if connection.dialect.name == "postgresql" and row.get("task_key") is None:
        task_id = connection.execute(_INSERT_AND_NOTIFY[channel], _new_values(row)).scalar_one()
        channel.wake(connection, has_notified=True)
        return int(task_id)
    task_id = insert(connection, row)
    channel.wake(connection)
    return task_id


def with_key(connection: sa.Connection, key: str) -> int | None:
    return connection.scalars(_WITH_KEY, {"key": key}).first()


def channel_for(row: dict[str, Any]) -> Channel:
    return Channel.JOBS if row["is_job"] and _is_ready(row) else Channel.TASKS


def _is_ready(row: dict[str, Any]) -> bool:
    return not row.get("run_at") and row.get("lock_name") is None


def _new_values(row: dict[str, Any]) -> dict[str, Any]:
    return {
        **row,
        "open_key": row.get("task_key"),
        "stage": (Stage.READY if _is_ready(row) else Stage.WAITING).value,
        "wake_at": row.get("run_at", 0),
        "listed": row["is_job"],
        "total": row["is_job"],
    }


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
            result = execute(_INSERT_UNLESS_KEY[dialect], values)
            if result.rowcount and result.inserted_primary_key and result.inserted_primary_key[0]:
                return int(result.inserted_primary_key[0])
            found = execute(_WITH_KEY, {"key": key}).scalar()
        if found is not None:
            return int(found)


def insert_if_missing(connection: sa.Connection, table: sa.Table, values: dict[str, Any]) -> None:
    if (dialect := connection.dialect.name) in MYSQL:
        connection.execute(table.insert().prefix_with("IGNORE").values(values))
    else:
        connection.execute(_INSERTS[dialect](table).values(values).on_conflict_do_nothing())


def add_failures(
    connection: sa.Connection, task_id: int, failed: list[tuple[int, str, bool]]
) -> None:
    """Each is an item's number, its error, and whether it is in doubt."""
    parameters = [
        {"task": task_id, "place": number, "text": error_json(connection, error), "doubt": doubt}
        for number, error, doubt in failed
    ]
    if parameters:
        connection.execute(_ADD_FAILURE, parameters)


def error_json(connection: sa.Connection, error: str) -> str:
    """As much of the error as the server takes."""
    while _packet_limit_passed(connection, text := json.dumps(error)):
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
    if connection.dialect.name not in MYSQL or len(text) <= ALWAYS_FITS:
        return 0
    limit: int = connection.exec_driver_sql("SELECT @@max_allowed_packet").scalar_one()
    escaped = len(text) + sum(map(text.count, "\\\"'"))
    return limit if escaped + _STATEMENT_SIZE > limit else 0
