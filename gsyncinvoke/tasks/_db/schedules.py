"""Submitting a schedule's task once for each tick, however many dispatchers try."""

import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from ..._core.text import printable
from ..._os.log import log
from .._config import QueueConfig
from .._schedule import Schedule
from .._values import from_milliseconds
from . import rows
from .schema import IS_HELD, Now, schedules, tasks

# If the clock goes back by less, no tick comes twice. If by more, the clock was wrong before, and
# a schedule starts again from now.
_LONGEST_STEP_BACK = 30 * 60_000


class Tick(NamedTuple):
    """What came of looking at a schedule."""

    next_at: int
    submitted: int | None = None
    # The last run's id, if the tick was skipped because that run is unfinished.
    skipped_for: int | None = None
    #: The tick that was due, or the first of several.
    due_at: int = 0


class Ticker:
    """A dispatcher's schedules, and when it must next look at each."""

    def __init__(self, config: QueueConfig) -> None:
        self._schedules = config.schedules
        self._next_at: dict[str, int] = {}
        self._now = 0

    def advance(self, write: Callable[[Callable[[sa.Connection], Tick]], Tick], now: int) -> float:
        """Submit what is due, and return the time of the next tick. `write` is a transaction."""
        if now < self._now:
            self._next_at = dict.fromkeys(self._next_at, 0)
        self._now = now
        for name, schedule in self._schedules.items():
            if self._next_at.get(name, 0) > now:
                continue
            is_first = name not in self._next_at
            tick = write(partial(advance, name=name, schedule=schedule, is_first=is_first))
            self._next_at[name] = tick.next_at
            if tick.submitted:
                log.info(
                    "Schedule %s submitted task %d for %s",
                    *(printable(name), tick.submitted, from_milliseconds(tick.due_at)),
                )
            elif tick.skipped_for:
                log.warning(
                    "Schedule %s skipped a tick, because its last run, task %d, is unfinished",
                    *(printable(name), tick.skipped_for),
                )
        return min(self._next_at.values(), default=math.inf)


def counts_from(checked_at: int, now: int) -> int:
    """The time after which a schedule's next tick lies, if the tick has not been missed."""
    return checked_at if now < checked_at <= now + _LONGEST_STEP_BACK else now


def advance(connection: sa.Connection, name: str, schedule: Schedule, *, is_first: bool) -> Tick:
    """In a transaction. Any number of missed ticks count as one.

    At a dispatcher's first look, a changed expression starts from now. Later looks leave the
    expression alone, so two versions of the code do not keep resetting each other.
    """
    row = _lock(connection, name, schedule)
    if row.checked_at > row.now + _LONGEST_STEP_BACK:
        _update(connection, name, checked_at=row.now, last_run_at=None)
        row = _lock(connection, name, schedule)
    if is_first:
        _update(connection, name, submission=json.dumps(schedule.row))
    if is_first and (row.cron, row.tz) != (schedule.cron, schedule.tz):
        checked_at = counts_from(row.checked_at, row.now)
        _update(connection, name, cron=schedule.cron, tz=schedule.tz, checked_at=checked_at)
        return Tick(schedule.next_after(checked_at))
    if (due_at := schedule.next_after(row.checked_at)) > row.now:
        return Tick(due_at)
    _update(connection, name, checked_at=row.now)
    task_id, is_new = _submit(connection, row, schedule.row)
    next_at = schedule.next_after(row.now)
    if is_new:
        return Tick(next_at, task_id, None, due_at)
    _update(connection, name, skipped=row.skipped + 1, skipped_at=row.now)
    return Tick(next_at, None, task_id, due_at)


def run_now(
    connection: sa.Connection, name: str, schedule: Schedule, seen: int | None = None
) -> tuple[int, bool]:
    """In a transaction. Returns a new task's id and True, or the last run's id and False.

    Nothing is submitted while the last run is unfinished, or if that run is not the one that the
    caller has `seen` (0 for none). So a request is safe to repeat. It submits what the newest
    dispatcher would, because the caller's code may be from before a deploy.
    """
    row = _lock(connection, name, schedule)
    if seen is not None and row.last_task_id not in (None, seen):
        return row.last_task_id, False
    return _submit(connection, row, json.loads(row.submission) if row.submission else schedule.row)


def _submit(connection: sa.Connection, row: Any, new: dict[str, Any]) -> tuple[int, bool]:
    # A run that this code cannot take up, as after a rename or a rollback, may wait for ever. So
    # may one from the time of a wrong clock, whose `last_run_at` has been dropped.
    can_go_on = sa.and_(
        sa.false() if row.last_run_at is None else sa.true(),
        tasks.c.ended_at.is_(None),
        tasks.c.name == new["name"],
        tasks.c.is_job == new["is_job"],
        tasks.c.version <= new["version"],
    )
    last = sa.select(tasks.c.id).where(tasks.c.id == row.last_task_id, can_go_on | IS_HELD)
    if row.last_task_id is not None and connection.scalar(last):
        return row.last_task_id, False
    task_id = rows.submit(connection, new)
    _update(connection, row.name, last_run_at=row.now, last_task_id=task_id, skipped=0)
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
