"""What the commands, the dashboard and the metrics read, beyond a TaskQueue's own queries.

None of it costs more when more tasks wait or have finished.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from .._model import Filter, TaskInfo, TaskStats, TaskStatus
from .._schedule import Schedule
from .._values import from_json, from_milliseconds
from . import changes, failures, leases, queries, rows, schema, sweep
from .dispatchers import lacking, live
from .schedules import counts_from
from .schema import IS_HELD, Now, Stage, by_index, constant, retries, tasks, tracebacks

# A task's page looks at no more failed items than this, to learn whether any is in doubt.
_FAILURES_SEEN = 5000
# A tick that nobody has submitted after so many milliseconds was missed.
_LATE_TICK = 10_000
_WITHOUT_VALUES = rows.BRIEF.with_only_columns(
    *(each for each in rows.BRIEF.selected_columns if each.name != "error"),
    queries.unreported("success").label("all_success"),
    constant("null").label("params"),
    *(sa.null().label(name) for name in ("result", "memo")),
)

ItemKind = Literal["failures", "retries", "unserved"]


def now(connection: sa.Connection) -> datetime:
    """By the database's clock, which is the one that dispatchers and `prune` use."""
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


@dataclass(frozen=True)
class TaskRow(TaskInfo):
    """A task in a list, without what can be large: its parameters, result, memo and traceback."""

    is_job: bool = False


def describe(connection: sa.Connection, ids: list[int]) -> list[TaskRow]:
    """The newest first."""
    query = _WITHOUT_VALUES.where(tasks.c.id.in_(ids)).order_by(tasks.c.id.desc())
    return [
        TaskRow(**vars(queries._info(row, [], "")), is_job=bool(row.is_job))
        for row in connection.execute(query)
    ]


def recent_labels(connection: sa.Connection, most: int) -> dict[str, set[str]]:
    """The owners and the keys of the newest tasks."""
    query = sa.select(tasks.c.owner, tasks.c.task_key).order_by(tasks.c.id.desc()).limit(most)
    found = connection.execute(query).all()
    return {
        "owner": {row.owner for row in found if row.owner},
        "key": {row.task_key for row in found if row.task_key},
    }


def retrying(connection: sa.Connection) -> list[Any]:
    """The `id`, `name` and `is_job` of some that have failed a try, and will try again."""
    soonest = by_index(sa.select(tasks.c.id), "due").where(tasks.c.stage == constant(Stage.WAITING))
    ids = list(connection.scalars(soonest.order_by(tasks.c.wake_at, tasks.c.id).limit(400)))
    ids += queries.find_ids(connection, Filter(statuses=["running", "paused"]), 100)
    item = sa.select(retries.c.number).where(retries.c.task_id == tasks.c.id, retries.c.tries > 0)
    has_failed = sa.case(
        (tasks.c.is_job == 1, tasks.c.failed_tries > 0),
        else_=item.limit(1).scalar_subquery().is_not(None),
    )
    query = sa.select(*tasks.c["id", "name", "is_job"]).where(tasks.c.id.in_(ids), has_failed)
    return list(connection.execute(query.order_by(tasks.c.id)))


def count_retries(connection: sa.Connection, ids: list[int], only: Filter) -> tuple[int, int, bool]:
    """How many of these a retry would change, without and with the items in doubt, and whether
    there are such items.
    """
    columns = sa.select(*tasks.c["id", "status", "stage", "held", "is_job", "task_key"])
    certain, with_doubt = dict[int, int](), dict[int, int]()
    for part in rows.in_parts(ids):
        found = list(connection.execute(columns.where(tasks.c.id.in_(part))))
        certain |= changes.retryable(connection, found, False, only)
        with_doubt |= changes.retryable(connection, found, True, only)
    return len(certain), len(with_doubt), certain != with_doubt


@dataclass(frozen=True)
class TaskReport:
    """A task, and what its own page says about it."""

    task: TaskInfo
    now: datetime
    is_job: bool
    waits_for: str | None
    #: Items that wait for a retry, and items that the task has ended without.
    retrying: int
    unserved: int
    #: Whether some failed item is in doubt, or is not. Both are true if there are too many to see.
    may_have_in_doubt: bool
    may_have_certain: bool


def report(connection: sa.Connection, task_id: int) -> TaskReport:
    task, row = queries.get(connection, task_id), rows.fetch(connection, task_id)
    failed = schema.failures.c
    first = sa.select(failed.in_doubt).where(failed.task_id == task_id).limit(_FAILURES_SEEN)
    doubts = set(connection.scalars(sa.select(first.subquery().c.in_doubt).distinct()))
    if task.fail > _FAILURES_SEEN:
        doubts = {True, False}
    waiting = sa.select(sa.func.count()).where(retries.c.task_id == task_id, retries.c.tries > 0)
    has_stopped = task.ended_at and not (row.is_job or row.held)
    return TaskReport(
        task=task,
        now=from_milliseconds(row.now),
        is_job=bool(row.is_job),
        waits_for=_waits_for(connection, row),
        retrying=0 if task.ended_at else connection.execute(waiting).scalar_one(),
        unserved=row.total - row.success - row.fail if has_stopped else 0,
        may_have_in_doubt=True in doubts,
        may_have_certain=False in doubts,
    )


def _waits_for(connection: sa.Connection, row: Any) -> str | None:
    """What holds a pending or running task up, to follow the words "It waits for"."""
    if row.status not in (TaskStatus.PENDING, TaskStatus.RUNNING):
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
        holder = rows.BRIEF.where(tasks.c.id == sweep.holder_of(connection, row.lock_name))
        # One that has ended and is not held loses the lock at a dispatcher's next sweep.
        if (other := connection.execute(holder).first()) and (other.held or not other.ended_at):
            until = " until its running items end" if other.ended_at else ""
            return f"the lock {row.lock_name!r}, which task {other.id} has{until}"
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


class ItemRow(NamedTuple):
    """An item and its position in the task. `item` and `error` are JSON, as it is stored."""

    number: int
    item: str
    error: str | None
    in_doubt: bool
    tries: int
    due_at: int


def items(
    connection: sa.Connection,
    task_id: int,
    kind: ItemKind,
    after: int,
    limit: int,
    longest: int | None = None,
) -> list[ItemRow]:
    """Those after a position. With `longest`, each stored text is cut to that length."""

    def read(table: sa.Table, item: Any, error: Any, *rest: Any, where: Any) -> list[ItemRow]:
        if longest is not None:
            item, error = sa.func.substr(item, 1, longest), sa.func.substr(error, 1, longest)
        query = sa.select(table.c.number, item, error, *rest).where(where)
        query = query.where(table.c.task_id == task_id, table.c.number > after)
        found = connection.execute(query.order_by(table.c.number).limit(limit))
        return list(map(ItemRow._make, found))

    failed, stored, zero = schema.failures, schema.items, constant(0)
    if kind == "failures":
        return read(failed, *failed.c["item", "error", "in_doubt"], zero, zero, where=sa.true())
    is_same = stored.c.task_id == task_id, stored.c.number == retries.c.number
    item = sa.select(stored.c.item).where(*is_same).scalar_subquery()
    tried = retries.c.tries > 0 if kind == "retries" else sa.true()
    found = read(retries, item, retries.c.error, zero, *retries.c["tries", "due_at"], where=tried)
    if kind == "unserved":
        rest = stored.c.number >= rows.fetch(connection, task_id).next_item
        found = read(stored, stored.c.item, constant('""'), zero, zero, zero, where=rest) + found
    by_number = {row.number: row for row in found if row.item is not None}
    return sorted(by_number.values())[:limit]


def item_traceback(connection: sa.Connection, task_id: int, number: int) -> str:
    for table in (schema.failures, retries):
        query = _errors(table).where(table.c.task_id == task_id, table.c.number == number)
        if found := connection.execute(query).all():
            return failures.texts(connection, found)[0]
    return ""


def _errors(table: sa.Table) -> "sa.Select[Any]":
    return sa.select(*table.c["error", "traceback_id", "messages"])


@dataclass(frozen=True)
class FailureGroup:
    """The failures of one exception class and line that have not been retried or pruned."""

    id: int
    place: str
    names: list[str]
    failures: int
    in_doubt: int
    first_at: datetime
    last_at: datetime
    #: Of the latest. `sample` is the start of its error.
    sample: str
    traceback_id: int


def groups(connection: sa.Connection, limit: int, offset: int = 0) -> list[FailureGroup]:
    """The latest first."""
    group, is_open = tracebacks.c.group_id, tracebacks.c.failures > 0
    latest = sa.select(group).where(is_open).group_by(group)
    latest = latest.order_by(sa.func.max(tracebacks.c.last_at).desc(), group)
    members: dict[int, list[Any]]
    members = {key: [] for key in connection.scalars(latest.limit(limit).offset(offset))}
    query = sa.select(*(each for each in tracebacks.c if each.name != "stack"))
    query = query.where(is_open, group.in_(members)).order_by(tracebacks.c.last_at.desc())
    for row in connection.execute(query):
        members[row.group_id].append(row)
    return [
        FailureGroup(
            id=key,
            place=str(from_json(found[0].place)),
            names=sorted({row.name for row in found}),
            failures=sum(row.failures for row in found),
            in_doubt=sum(row.failures for row in found if row.in_doubt),
            first_at=from_milliseconds(min(row.first_at for row in found)),
            last_at=from_milliseconds(found[0].last_at),
            sample=str(from_json(found[0].sample)),
            traceback_id=found[0].id,
        )
        for key, found in members.items()
        if found
    ]


def names_in(connection: sa.Connection, group: int) -> set[str]:
    is_open = tracebacks.c.group_id == group, tracebacks.c.failures > 0
    return set(connection.scalars(sa.select(tracebacks.c.name).where(*is_open)))


def last_traceback(connection: sa.Connection, traceback_id: int | None) -> str | None:
    """That of the newest task's failure, or None. An earlier release's failures have no id."""
    failed = schema.failures
    query = _errors(failed).where(failed.c.traceback_id == traceback_id)
    in_order = query.order_by(failed.c.traceback_id.desc(), failed.c.task_id.desc())
    found = connection.execute(in_order.limit(1)).all()
    return failures.texts(connection, found)[0] if found else None


@dataclass(frozen=True)
class ScheduleInfo:
    """A schedule and its runs. `last_status` is None if the last task has been pruned."""

    name: str
    task: str
    cron: str
    tz: str
    next_run: datetime | None
    last_run: datetime | None
    last_task_id: int | None
    last_status: str | None
    #: The last run's failed items, and the ticks that have been skipped since it was submitted.
    last_fail: int
    skipped: int
    #: The first tick that is over and that no dispatcher has seen.
    missed_at: datetime | None


def schedules(connection: sa.Connection, defined: Mapping[str, Schedule]) -> list[ScheduleInfo]:
    """The schedules of this code, by name. The database may remember others, which never run."""
    table = schema.schedules
    query = sa.select(*(each for each in table.c if each.name != "submission"))
    query = query.add_columns(tasks.c.status, tasks.c.fail)
    query = query.outerjoin(tasks, tasks.c.id == table.c.last_task_id)
    stored = {row["name"]: row for row in connection.execute(query).mappings()}
    stamp = connection.execute(sa.select(Now())).scalar_one()
    found = []
    for name, schedule in sorted(defined.items()):
        row: Mapping[Any, Any] = stored.get(name, {})
        is_same = (row.get("cron"), row.get("tz")) == (schedule.cron, schedule.tz)
        checked_at = row["checked_at"] if is_same else stamp
        due_at, last_run = schedule.next_after(checked_at), row.get("last_run_at")
        found.append(
            ScheduleInfo(
                *(name, schedule.task, schedule.cron, schedule.tz),
                next_run=from_milliseconds(schedule.next_after(counts_from(checked_at, stamp))),
                last_run=from_milliseconds(last_run) if last_run else None,
                last_task_id=row.get("last_task_id"),
                last_status=row.get("status"),
                last_fail=row.get("fail") or 0,
                skipped=row.get("skipped", 0),
                missed_at=from_milliseconds(due_at) if due_at < stamp - _LATE_TICK else None,
            )
        )
    return found
