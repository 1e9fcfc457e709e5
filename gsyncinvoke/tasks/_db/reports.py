"""The SQL that only reads, for operators."""

import json
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from .._model import TaskStatus
from .._schedule import Schedule
from .._stats import DispatcherInfo, FailureRow, ScheduleInfo, TaskReport, TaskRow, TaskStats
from .._values import from_json, from_milliseconds
from . import queries, schema
from .hints import search_index
from .schema import IS_FREE, Now, Stage, Tallied, tasks

# A task's page looks at no more failed items than this, to learn whether any is in doubt.
_FAILURES_SEEN = 5000
_LIVE = schema.dispatchers.c.alive_until > Now()


def now(connection: sa.Connection) -> datetime:
    return from_milliseconds(connection.execute(sa.select(Now())).scalar_one())


def count_old(connection: sa.Connection, seconds: float) -> int:
    """How many tasks a prune would delete."""
    is_old = tasks.c.ended_at <= Now() - int(seconds * 1000)
    return connection.execute(sa.select(sa.func.count()).where(is_old, IS_FREE)).scalar_one()


def totals(connection: sa.Connection) -> tuple[TaskStats, dict[str, int]]:
    """The queue's statistics, and the outcomes of all items, those of pruned tasks included."""
    kept, total = schema.totals.c, sa.func.sum
    # A task is due from its last change of status, or from the end of a wait that it asked for.
    due = _later(tasks.c.modified_at, _later(tasks.c.run_at, tasks.c.wake_at))
    # One that queues behind its lock is not due yet.
    due = sa.case((tasks.c.stage == Stage.BLOCKED.value, Now()), else_=due)
    # One statement, so that a task is counted once while it moves into the totals.
    query = sa.union_all(
        sa.select(
            tasks.c.status,
            sa.func.count(),
            total(tasks.c.success),
            total(tasks.c.fail),
            Now() - sa.func.min(due),
        )
        .where(tasks.c.tallied == Tallied.NO.value)
        .group_by(tasks.c.status),
        sa.select(
            kept.status, total(kept.tasks), total(kept.success), total(kept.fail), sa.literal(0)
        ).group_by(kept.status),
    )
    by_status, failed, waited = dict.fromkeys(TaskStatus, 0), 0, 0
    outcomes = Counter(success=0, fail=0)
    for status, count, success, fail, due_for in connection.execute(query):
        outcomes.update(success=int(success), fail=int(fail))
        if status != schema.PRUNED:
            by_status[TaskStatus(status)] += int(count)
            failed += int(fail)
        if status == TaskStatus.PENDING:
            waited = max(waited, int(due_for))
    live = connection.execute(sa.select(sa.func.count()).where(_LIVE)).scalar_one()
    return TaskStats(by_status, failed, waited / 1000, live), outcomes


def _later(one: Any, other: Any) -> Any:
    """SQLite has no GREATEST."""
    return sa.case((other > one, other), else_=one)


def find(
    connection: sa.Connection,
    wanted: Mapping[str, str | None],
    limit: int,
    before: int | None,
    after: int | None,
) -> list[TaskRow]:
    """The newest first. Pages go by id, so a late one costs no more than the first."""
    query = sa.select(*(tasks.c[name] for name in TaskRow.__dataclass_fields__)).limit(limit)
    if after is not None:
        query = query.where(tasks.c.id > after).order_by(tasks.c.id)
    else:
        query = query.order_by(tasks.c.id.desc())
        if before is not None:
            query = query.where(tasks.c.id < before)
    given = {name: value for name, value in wanted.items() if value is not None}
    searches = [given]
    if given.keys() == {"name", "owner"}:
        # The index on these two has the status before the id.
        searches = [{**given, "status": status.value} for status in TaskStatus]
    parts = [search_index(query.filter_by(**each), each) for each in searches]
    rows = {
        row["id"]: TaskRow(**{**row, "created_at": from_milliseconds(row["created_at"])})
        for part in parts
        for row in connection.execute(part).mappings()
    }
    nearest = sorted(rows, reverse=after is None)[:limit]
    return [rows[task_id] for task_id in sorted(nearest, reverse=True)]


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
    query = sa.select(tasks, Now().label("now")).where(tasks.c.id == task_id)
    row = connection.execute(query).one_or_none()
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
    if not (live := dispatchers(connection)):
        return "a dispatcher, because none is running"
    if not (versions := [each.versions[row.name] for each in live if row.name in each.versions]):
        return f"a dispatcher that has {row.name}, because no running one has it"
    if max(versions) < row.version:
        return (
            f"a dispatcher that has version {row.version} of {row.name}, because the running ones "
            f"have at most version {max(versions)}"
        )
    return "a free job worker" if row.is_job else "a free process"


def _has_live_holder(connection: sa.Connection, row: Any) -> bool:
    if row.holder is not None:
        return bool(row.lease_until >= row.now)
    shares = schema.shares.c
    live = sa.select(shares.id).where(shares.task_id == row.id, shares.lease_until >= row.now)
    return connection.execute(live.limit(1)).first() is not None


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
    table = schema.dispatchers
    query = sa.select(table).where(_LIVE).order_by(table.c.host, table.c.started_at)
    return [
        DispatcherInfo(
            host=row.host,
            pid=row.pid,
            processes=row.processes,
            job_workers=row.job_workers,
            versions=json.loads(row.versions),
            started_at=from_milliseconds(row.started_at),
        )
        for row in connection.execute(query)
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
