"""The SQL of those who submit, watch and steer tasks, and of the dispatcher."""

from os.path import realpath
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from ..._core.errors import ConfigError
from .._model import CHANGES, FINISHED, ItemFailure, TaskInfo, TaskStatus
from .._values import from_json, from_milliseconds, not_found
from .database import Database, T, Work, create_tables
from .schema import MYSQL, Now, failures, items, read_numbers, tasks

_PRUNE_TASKS = 500
_INSERTS: dict[str, Any] = {"sqlite": sqlite.insert, "postgresql": postgresql.insert}


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database

    def submit(self, row: dict[str, Any]) -> int:
        return self._write(lambda connection: insert(connection, row))

    def _write(self, work: Work[T]) -> T:
        """In a transaction, where a wait for a lock has a bound on every database."""

        def write(connection: sa.Connection) -> T:
            with self.database.transaction(connection):
                return work(connection)

        return self.database.run(write)

    def prepare_server(self, url: sa.URL) -> None:
        """Make sure that a user's connection to `url` will find this queue's tables."""
        if url.database != self.database.url.database:
            raise self._elsewhere(url)
        self.database.run(lambda _: None)

    def prepare_sqlite(self, connection: sa.Connection) -> None:
        ours = self.database.url
        path = connection.scalar(sa.text("SELECT file FROM pragma_database_list WHERE seq = 0"))
        if "uri" not in ours.query and realpath(path) != realpath(ours.database or ""):
            raise self._elsewhere(connection.engine.url)
        if getattr(connection.connection.dbapi_connection, "in_transaction", False):
            # It may hold the write lock, for which a connection of ours would wait in vain.
            create_tables(connection)
        else:
            self.database.run(lambda _: None)

    def _elsewhere(self, url: sa.URL) -> ConfigError:
        return ConfigError(
            f"connection= leads to {url}, but the tasks are in {self.database.url}. "
            "Give the TaskQueue the application's own database, or leave connection= out."
        )

    def get(self, task_id: int) -> TaskInfo:
        return _info(self.database.run(lambda connection: fetch(connection, task_id)))

    def search(self, wanted: dict[str, str | None], offset: int, limit: int) -> list[TaskInfo]:
        query = sa.select(tasks).order_by(tasks.c.id.desc()).offset(offset).limit(limit)
        for column, value in wanted.items():
            if value is not None:
                query = query.where(tasks.c[column] == value)
        return [_info(row) for row in self.database.run(lambda c: c.execute(query).all())]

    def failures(self, task_id: int, offset: int, limit: int) -> list[ItemFailure]:
        query = sa.select(failures).where(failures.c.task_id == task_id).order_by(failures.c.number)

        def read(connection: sa.Connection) -> list[ItemFailure]:
            fetch(connection, task_id)
            return [
                ItemFailure(from_json(row.item), str(from_json(row.error)), row.in_doubt)
                for row in connection.execute(query.offset(offset).limit(limit))
            ]

        return self.database.run(read)

    def change(self, task_id: int, verb: str) -> bool:
        sources, target = CHANGES[verb]
        update = (
            tasks.update()
            .where(tasks.c.id == task_id, tasks.c.status.in_([each.value for each in sources]))
            .values(status_values(target))
        )

        def write(connection: sa.Connection) -> bool:
            if connection.execute(update).rowcount:
                return True
            fetch(connection, task_id)
            return False

        return self._write(write)

    def retry(self, task_id: int, in_doubt: bool) -> int:
        return self._write(lambda c: _retry(c, fetch(c, task_id, lock=True), in_doubt))

    def prune(self, seconds: float) -> int:
        """In small steps, so that running tasks can write in between."""
        old = sa.and_(
            tasks.c.status.in_([status.value for status in FINISHED]),
            tasks.c.held == 0,
            tasks.c.ended_at <= Now() - int(seconds * 1000),
        )
        query = sa.select(tasks.c.id).where(old).limit(_PRUNE_TASKS).with_for_update()

        def some(connection: sa.Connection) -> int:
            ids = connection.scalars(query).all()
            for table, column in ((items, "task_id"), (failures, "task_id"), (tasks, "id")):
                connection.execute(table.delete().where(table.c[column].in_(ids)))
            return len(ids)

        total = 0
        while count := self._write(some):
            total += count
        return total

    def poll(self, limit: int) -> tuple[list[Any], list[Any]]:
        """The tasks that somebody holds, and the first that are ready to start."""

        def read(connection: sa.Connection) -> tuple[list[Any], list[Any]]:
            held = list(connection.execute(_HELD))
            return held, list(connection.execute(_READY, {"limit": limit}))

        return self.database.run(read, lock_wait=1.0)

    def expire(self, task_id: int, holder: str) -> None:
        """Its holder is known to be dead, so nobody need wait for the lease."""
        update = tasks.update().where(tasks.c.id == task_id, tasks.c.holder == holder)
        self.database.run(lambda c: c.execute(update.values(lease_until=0)), lock_wait=1.0)


_HELD = sa.select(
    tasks.c.id, tasks.c.name, tasks.c.step, (tasks.c.lease_until < Now()).label("expired")
).where(tasks.c.held == 1)
# `held + 0` keeps the planner off that column's index, which all the finished tasks share.
_READY = (
    sa.select(tasks.c.id, tasks.c.name)
    .where(tasks.c.status == TaskStatus.PENDING.value, tasks.c.held + 0 == 0)
    .where(tasks.c.run_at <= Now())
    .order_by(tasks.c.priority.desc(), tasks.c.id)
    .limit(sa.bindparam("limit", type_=sa.Integer))
)


def fetch(connection: sa.Connection, task_id: int, *, lock: bool = False) -> Any:
    query = sa.select(tasks, Now().label("now")).where(tasks.c.id == task_id)
    row = connection.execute(query.with_for_update() if lock else query).one_or_none()
    if row is None:
        raise not_found(task_id)
    return row


def touch(connection: sa.Connection, task_id: int) -> None:
    """Return only if the task's row can be written."""
    connection.execute(tasks.update().where(tasks.c.id == task_id).values(crashes=tasks.c.crashes))


def status_values(status: TaskStatus) -> dict[str, Any]:
    values = {"status": status.value, "modified_at": Now()}
    return {**values, "open_key": None, "ended_at": Now()} if status in FINISHED else values


def insert(connection: sa.Connection, row: dict[str, Any]) -> int:
    key, dialect = row["task_key"], connection.dialect.name
    values = {**row, **status_values(TaskStatus.PENDING), "open_key": key, "created_at": Now()}
    if key is None:
        return _new_id(connection.execute(tasks.insert().values(values)))
    existing = sa.select(tasks.c.id).where(tasks.c.open_key == key)
    while True:
        # No way round a duplicate may spoil the transaction, which can be the user's.
        if dialect in MYSQL:
            try:
                return _new_id(connection.execute(tasks.insert().values(values)))
            except sa.exc.IntegrityError:
                # A locking read sees past the transaction's snapshot.
                found = connection.scalar(existing.with_for_update(read=True))
        else:
            attempt = _INSERTS[dialect](tasks).values(values)
            result = connection.execute(attempt.on_conflict_do_nothing(index_elements=["open_key"]))
            if result.rowcount and result.inserted_primary_key and result.inserted_primary_key[0]:
                return _new_id(result)
            found = connection.scalar(existing)
        if found is not None:
            return int(found)


def _new_id(result: Any) -> int:
    return int(result.inserted_primary_key[0])


def _retry(connection: sa.Connection, row: Any, in_doubt: bool) -> int:
    sources, target = CHANGES["retry"]
    if row.status not in sources:
        raise ConfigError(f"Task {row.id} is {row.status}. Retry a task that is done or failed.")
    chosen = [failures.c.task_id == row.id, sa.true() if in_doubt else ~failures.c.in_doubt]
    count = connection.execute(sa.select(sa.func.count()).where(*chosen)).scalar_one()
    if not count and row.status == TaskStatus.DONE:
        return 0
    if row.task_key is not None:
        other = connection.scalar(sa.select(tasks.c.id).where(tasks.c.open_key == row.task_key))
        if other is not None:
            raise ConfigError(f"Task {other} has the key of task {row.id}. Let it finish first.")
    connection.execute(
        items.delete().where(
            items.c.task_id == row.id,
            items.c.number < row.next_item,
            items.c.number.not_in(
                read_numbers(row.returned_items) | read_numbers(row.started_items)
            ),
        )
    )
    columns = [column.name for column in items.c]
    again = sa.select(*(failures.c[name] for name in columns)).where(*chosen)
    connection.execute(items.insert().from_select(columns, again))
    connection.execute(failures.delete().where(*chosen))
    connection.execute(
        tasks.update()
        .where(tasks.c.id == row.id)
        .values(status_values(target))
        .values(fail=row.fail - count, next_item=0, returned_items=None, crashes=0, run_at=0)
        .values(open_key=row.task_key, memo=None, ended_at=None)
    )
    return count


def _info(row: Any) -> TaskInfo:
    return TaskInfo(
        id=row.id,
        name=row.name,
        params=from_json(row.params),
        owner=row.owner,
        status=TaskStatus(row.status),
        total=row.total,
        success=row.success,
        fail=row.fail,
        memo=str(from_json(row.memo or '""')),
        created_at=from_milliseconds(row.created_at),
        modified_at=from_milliseconds(row.modified_at),
        started_at=row.started_at and from_milliseconds(row.started_at),
        ended_at=row.ended_at and from_milliseconds(row.ended_at),
    )
