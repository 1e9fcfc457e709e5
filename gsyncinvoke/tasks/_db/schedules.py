"""Submitting a schedule's task once for each tick, however many dispatchers try."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from .._schedule import Schedule
from . import rows
from .schema import Now, schedules, tasks


class Tick(NamedTuple):
    """What came of looking at a schedule."""

    next_at: int
    submitted: int | None = None
    # The last run's id, if the tick was skipped because that run is unfinished.
    skipped_for: int | None = None


def advance(connection: sa.Connection, name: str, schedule: Schedule, *, is_first: bool) -> Tick:
    """In a transaction. Any number of missed ticks count as one.

    At a dispatcher's first look, a changed expression starts from now. Later looks leave the
    expression alone, so two versions of the code do not keep resetting each other.
    """
    row = _lock(connection, name, schedule)
    if is_first and (row.cron, row.tz) != (schedule.cron, schedule.tz):
        checked_at = max(row.now, row.checked_at)
        _update(connection, name, cron=schedule.cron, tz=schedule.tz, checked_at=checked_at)
        return Tick(schedule.next_after(checked_at))
    if (next_at := schedule.next_after(row.checked_at)) > row.now:
        return Tick(next_at)
    _update(connection, name, checked_at=row.now)
    task_id, is_new = _submit(connection, row, schedule)
    next_at = schedule.next_after(row.now)
    return Tick(next_at, submitted=task_id) if is_new else Tick(next_at, skipped_for=task_id)


def run_now(connection: sa.Connection, name: str, schedule: Schedule) -> tuple[int, bool]:
    """In a transaction. Returns a new task's id and True, or an unfinished run's id and False."""
    return _submit(connection, _lock(connection, name, schedule), schedule)


def _submit(connection: sa.Connection, row: Any, schedule: Schedule) -> tuple[int, bool]:
    is_unfinished = tasks.c.ended_at.is_(None) | (tasks.c.held == 1)
    last = sa.select(tasks.c.id).where(tasks.c.id == row.last_task_id, is_unfinished)
    if row.last_task_id is not None and connection.scalar(last):
        return row.last_task_id, False
    task_id = rows.submit(connection, schedule.row)
    _update(connection, row.name, last_run_at=row.now, last_task_id=task_id)
    return task_id, True


def _lock(connection: sa.Connection, name: str, schedule: Schedule) -> Any:
    query = sa.select(schedules, Now().label("now")).where(schedules.c.name == name)
    if (row := connection.execute(query.with_for_update()).first()) is None:
        new = {"name": name, "cron": schedule.cron, "tz": schedule.tz, "checked_at": Now()}
        rows.insert_if_missing(connection, schedules, new)
        row = connection.execute(query.with_for_update()).one()
    return row


def _update(connection: sa.Connection, name: str, **values: Any) -> None:
    connection.execute(schedules.update().where(schedules.c.name == name).values(values))
