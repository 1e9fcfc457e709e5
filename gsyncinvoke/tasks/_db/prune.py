"""Deleting old tasks, in steps so small that others can write in between."""

import time
from functools import partial

import sqlalchemy as sa

from . import sweep, totals
from .database import Database
from .schema import PRUNED, Now, Tallied, failures, items, retries, tasks

_TASKS_AT_ONCE = 500
_ROWS_AT_ONCE = 10_000
# SQLite has no queue for its lock. A waiting writer gets it only if it stays free for a while.
_SQLITE_PAUSE = 0.006


def prune(database: Database, seconds: float) -> int:
    """A task is first marked, so that a prune that is cut off leaves none that can be retried
    with items missing. The next prune finishes the work."""
    sweep.catch_up(database)
    cutoff = database.run(lambda c: c.execute(sa.select(Now())).scalar_one()) - int(seconds * 1000)
    count = 0
    while ids := database.write(partial(_mark, cutoff=cutoff)):
        while not database.write(partial(_delete, ids=ids)):
            _pause(database)
        count += len(ids)
        _pause(database)
    return count


def _mark(connection: sa.Connection, cutoff: int) -> list[int]:
    totals.lock(connection)
    some = sa.select(*tasks.c["id", "name", "status", "success", "fail"]).limit(_TASKS_AT_ONCE)
    if left := connection.scalars(some.where(tasks.c.tallied == Tallied.PRUNED.value)).all():
        return list(left)
    is_old = tasks.c.tallied == Tallied.YES.value, tasks.c.ended_at <= cutoff
    old = connection.execute(some.where(*is_old).order_by(tasks.c.ended_at)).all()
    totals.add(connection, old, -1)
    totals.add(connection, old, 1, PRUNED)
    ids = [row.id for row in old]
    connection.execute(
        tasks.update().where(tasks.c.id.in_(ids)).values(tallied=Tallied.PRUNED.value)
    )
    return ids


def _delete(connection: sa.Connection, ids: list[int]) -> bool:
    """Returns whether the tasks are gone. If not, some of their items are."""
    for table in (items, failures, retries):
        key = table.c.task_id, table.c.number
        theirs = sa.select(*key).where(table.c.task_id.in_(ids)).order_by(*key)
        if (last := connection.execute(theirs.offset(_ROWS_AT_ONCE).limit(1)).first()) is None:
            connection.execute(table.delete().where(table.c.task_id.in_(ids)))
            continue
        before = [each for each in ids if each < last.task_id]
        connection.execute(table.delete().where(table.c.task_id.in_(before)))
        connection.execute(
            table.delete().where(table.c.task_id == last.task_id, table.c.number <= last.number)
        )
        return False
    connection.execute(tasks.delete().where(tasks.c.id.in_(ids)))
    return True


def _pause(database: Database) -> None:
    if database.is_sqlite:
        time.sleep(_SQLITE_PAUSE)
