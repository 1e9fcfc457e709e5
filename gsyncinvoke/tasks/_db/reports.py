"""The SQL that only reads, for operators."""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from .._model import Filter, TaskStatus
from .._schedule import Schedule
from .._stats import DispatcherInfo, FailureRow, ScheduleInfo, TaskReport, TaskRow, TaskStats
from .._values import from_json, from_milliseconds
from . import leases, queries, schema
from .dispatchers import lacking, live
from .rows import BRIEF
from .schema import IS_HELD, Now, Stage, tasks

# A task's page looks at no more failed items than this, to learn whether any is in doubt.
_FAILURES_SEEN = 5000


def now(connection: sa.Connection) -> datetime:
    return from_milliseconds(connection.execute(sa.select(Now())).scalar_one())


def count_old(connection: sa.Connection, seconds: float) -> int:
    """How many tasks a prune would delete."""
    is_old = tasks.c.ended_at <= Now() - int(seconds * 1000)
    return connection.execute(sa.select(sa.func.count()).where(is_old, ~IS_HELD)).scalar_one()


def totals(connection: sa.Connection) -> tuple[TaskStats, dict[str, int]]:
    """The queue's statistics, and the outcomes of all items, those of pruned tasks included."""
    by_status, failed = dict.fromkeys(TaskStatus, 0), 0
    outcomes = Counter(success=0, fail=0)
    for count in queries.counts(connection):
        outcomes.update(success=count.success, fail=count.fail)
        if count.status != schema.PRUNED:
            by_status[TaskStatus(count.status)] += count.tasks
            failed += count.fail
    running = len(live(connection))
    return TaskStats(by_status, failed, queries.longest_wait(connection), running), outcomes


def find(
    connection: sa.Connection, wanted: Filter, limit: int, before: int | None, after: int | None
) -> list[TaskRow]:
    """The newest first. Pages go by id, so a late one costs no more than the first."""
    columns = {name: tasks.c[name] for name in TaskRow.__dataclass_fields__}
    columns["success"] = queries.unreported("success").label("success")
    ids = queries.find_ids(connection, wanted, limit, before, after)
    query = sa.select(*columns.values()).where(tasks.c.id.in_(ids)).order_by(tasks.c.id.desc())
    return [
        TaskRow(**{**row, "created_at": from_milliseconds(row["created_at"])})
        for row in connection.execute(query).mappings()
    ]


def report(connection: sa.Connection, task_id: int) -> TaskReport:
    task = queries.get(connection, task_id)
    failed, retries = schema.failures.c, schema.retries.c
    first = sa.select(failed.in_doubt).where(failed.task_id == task_id).limit(_FAILURES_SEEN)
    doubts = set(connection.scalars(sa.select(first.subquery().c.in_doubt).distinct()))
    if task.fail > _FAILURES_SEEN:
        doubts = {True, False}
    retrying = sa.select(sa.func.count()).where(retries.task_id == task_id, retries.tries > 0)
    return TaskReport(
        task=task,
        now=now(connection),
        waits_for=waits_for(connection, task_id),
        retrying=connection.execute(retrying).scalar_one(),
        may_have_in_doubt=True in doubts,
        may_have_certain=False in doubts,
    )


def waits_for(connection: sa.Connection, task_id: int) -> str | None:
    """What holds a pending or running task up, to follow the words "It waits for"."""
    row = connection.execute(BRIEF.where(tasks.c.id == task_id)).one_or_none()
    if row is None or row.status not in (TaskStatus.PENDING, TaskStatus.RUNNING):
        return None
    if row.status == TaskStatus.PENDING and row.run_at > row.now:
        return f"its start time, {_time(row.run_at)}"
    if row.wake_at > row.now and row.wait_reason:
        return f"{_time(row.wake_at)}, because {row.wait_reason}"
    if row.status == TaskStatus.RUNNING:
        if row.held and not _has_live_holder(connection, row):
            return "a dispatcher to take it over, because its process is silent"
        return None
    if row.stage == Stage.BLOCKED:
        other = connection.scalar(sa.select(tasks.c.id).where(tasks.c.open_lock == row.lock_name))
        return f"the lock {row.lock_name!r}" + (f", which task {other} has" if other else "")
    return lacking(live(connection), row) or (
        "a free job worker" if row.is_job else "a free process"
    )


def _has_live_holder(connection: sa.Connection, row: Any) -> bool:
    return any(
        lease.lease_until >= lease.now and (lease.task_id == row.id or lease.holder == row.holder)
        for lease in leases.find_all(connection)
    )


def _time(stamp: int) -> str:
    return f"{from_milliseconds(stamp):%Y-%m-%d %H:%M:%S} UTC"


def failures(
    connection: sa.Connection, task_id: int, after: int, limit: int, longest: int | None
) -> list[FailureRow]:
    """Those after a position. With `longest`, an item is cut to that length, and is then text."""
    failed = schema.failures.c
    item = failed.item if longest is None else sa.func.substr(failed.item, 1, longest + 1)
    query = (
        sa.select(failed.number, item, failed.error, failed.in_doubt)
        .where(failed.task_id == task_id, failed.number > after)
        .order_by(failed.number)
        .limit(limit)
    )
    return [
        FailureRow(
            number,
            f"{text}…" if longest is not None and len(text) > longest else from_json(text),
            str(from_json(error)),
            in_doubt,
        )
        for number, text, error, in_doubt in connection.execute(query)
    ]


def dispatchers(connection: sa.Connection) -> list[DispatcherInfo]:
    plain = [name for name in DispatcherInfo.__dataclass_fields__ if name != "started_at"]
    return [
        DispatcherInfo(
            **{n: row[n] for n in plain}, started_at=from_milliseconds(row["started_at"])
        )
        for row in live(connection)
    ]


def schedules(connection: sa.Connection, defined: Mapping[str, Schedule]) -> list[ScheduleInfo]:
    """The schedules of this code, by name. The database may remember others, which never run."""
    table = schema.schedules
    query = sa.select(table, tasks.c.status).outerjoin(tasks, tasks.c.id == table.c.last_task_id)
    rows = {row["name"]: row for row in connection.execute(query).mappings()}
    stamp = connection.execute(sa.select(Now())).scalar_one()
    found = []
    for name, schedule in sorted(defined.items()):
        row: Mapping[Any, Any] = rows.get(name, {})
        next_run, last_run = (
            from_milliseconds(each) if each else None
            for each in (schedule.next_after(stamp), row.get("last_run_at"))
        )
        last = row.get("last_task_id"), row.get("status")
        found.append(
            ScheduleInfo(name, schedule.task, schedule.cron, schedule.tz, next_run, last_run, *last)
        )
    return found
