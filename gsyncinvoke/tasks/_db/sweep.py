"""The dispatchers' housekeeping: making due tasks ready, passing on locks, and tallying.

A poll then reads only the tasks that can start, however many others wait or have finished.
"""

from typing import Any

import sqlalchemy as sa

from .._model import TaskStatus
from . import rows, totals
from .database import Database
from .schema import IS_BLOCKED, IS_FREE, IS_WAITING, Now, Stage, Tallied, by_index, tasks
from .wakeup import Channel

_BATCH = 500

IS_UNTALLIED = sa.and_(tasks.c.tallied == Tallied.NO.value, tasks.c.ended_at.is_not(None), IS_FREE)
_DUE = (
    sa.select(*tasks.c["id", "name", "is_job", "run_at", "lock_name", "open_lock", "tallied"])
    .add_columns(Now().label("now"))
    .where(IS_WAITING, tasks.c.wake_at <= Now())
    .order_by(tasks.c.wake_at, tasks.c.id)
    .limit(_BATCH)
    .with_for_update(skip_locked=True)
)
# The newest first, so that a lock is passed on soon even after a migration has left many.
_ENDED = (
    sa.select(*tasks.c["id", "name", "status", "success", "fail", "open_lock"])
    .where(IS_UNTALLIED)
    .order_by(tasks.c.ended_at.desc())
    .limit(_BATCH)
    .with_for_update(skip_locked=True)
)


def sweep(connection: sa.Connection, *, wait: bool = False) -> bool:
    """One step, in a transaction. Returns whether another step should follow at once."""
    if not totals.lock(connection, wait=wait):
        return False
    ended = connection.execute(_ENDED).all()
    totals.add(connection, ended, 1)
    _update(connection, ended, tallied=Tallied.YES.value, open_lock=None)

    due = connection.execute(_DUE).all()
    # A process that knows only format 1 retries a task without taking it out of the totals,
    # and submits one without setting wake_at.
    _update(connection, retried := [row for row in due if row.tallied], tallied=Tallied.NO.value)
    for name in {row.name for row in retried}:
        totals.recount(connection, name)
    _update(connection, [row for row in due if row.run_at > row.now], wake_at=tasks.c.run_at)
    come = [row for row in due if row.run_at <= row.now]
    blocked = [row for row in come if row.lock_name != row.open_lock]
    _update(connection, blocked, stage=Stage.BLOCKED.value)
    _make_ready(connection, [row for row in come if row.lock_name == row.open_lock])

    for lock in {row.open_lock for row in ended} | {row.lock_name for row in blocked}:
        if lock is not None:
            pass_on(connection, lock)
    return len(ended) == _BATCH or bool(due)


def pass_on(connection: sa.Connection, lock: str) -> None:
    """If the lock is free, give it to the oldest task that waits. It needs `totals.lock`."""
    if holder_of(connection, lock) is None:
        oldest = sa.select(tasks.c.id, tasks.c.is_job).where(IS_BLOCKED).order_by(tasks.c.id)
        first = oldest.where(tasks.c.lock_name == lock).limit(1).with_for_update()
        _make_ready(
            connection, list(connection.execute(by_index(first, "blocked"))), open_lock=lock
        )


def catch_up(database: Database) -> None:
    while database.write(lambda connection: sweep(connection, wait=True)):
        pass


def holder_of(connection: sa.Connection, lock: str) -> int | None:
    return connection.scalars(sa.select(tasks.c.id).where(tasks.c.open_lock == lock)).first()


def start_now(connection: sa.Connection, task_id: int) -> int | None:
    """Make a pending task ready, before its run_at and before its turn if its lock is free.

    Returns the id of the task that has the lock, if another has it.
    """
    sweep(connection, wait=True)
    row = rows.fetch(connection, task_id, lock=True)
    if row.status != TaskStatus.PENDING:
        return None
    if row.lock_name != row.open_lock and (other := holder_of(connection, row.lock_name)):
        return other
    wake_at = 0 if row.wake_at == row.run_at else row.wake_at
    rows.update(
        connection, task_id, stage=Stage.READY.value, open_lock=row.lock_name, wake_at=wake_at
    )
    return None


def _make_ready(connection: sa.Connection, found: list[Any], **values: Any) -> None:
    _update(connection, found, stage=Stage.READY.value, **values)
    for row in found:
        (Channel.JOBS if row.is_job else Channel.TASKS).wake(connection)


def _update(connection: sa.Connection, found: Any, **values: Any) -> None:
    if found:
        ids = [row.id for row in found]
        connection.execute(tasks.update().where(tasks.c.id.in_(ids)).values(values))
