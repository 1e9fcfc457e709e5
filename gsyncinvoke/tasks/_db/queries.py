"""The one read model: finding tasks, describing them, and counting them.

A task is in the search indexes and in `counts` as the sweep last saw it. Each query here adds the
few that the sweep has not seen since they changed. So the answers are exact, and their cost does
not grow with the tasks that wait or have finished.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from .._config import DEFAULT_QUEUE
from .._model import Filter, ItemFailure, TaskInfo, TaskStatus
from .._values import from_json, from_milliseconds, not_found
from . import failures, rows, schema
from .leases import host_of
from .schema import Now, SortKey, Stage, by_index, constant, leases, tasks


def conditions(wanted: Filter) -> list[Any]:
    """All but the group."""
    labels = {
        "name": wanted.name,
        "owner": wanted.owner,
        "task_key": wanted.key,
        "queue": wanted.queue,
    }
    found = [tasks.c[name] == label for name, label in labels.items() if label is not None]
    if wanted.statuses is not None:
        found.append(tasks.c.status.in_([str(each) for each in wanted.statuses]))
    if wanted.has_failures:
        found.append(schema.HAS_FAILED)
    if wanted.last_id is not None:
        found.append(tasks.c.id <= wanted.last_id)
    if wanted.ended_by is not None:
        found.append(tasks.c.ended_at + constant(0) <= wanted.ended_by)
    return found


def find_ids(
    connection: sa.Connection,
    wanted: Filter,
    limit: int,
    before: int | None = None,
    after: int | None = None,
) -> list[int]:
    """The newest before that id, or with `after`, the oldest after that one. In that order."""

    def nearest(query: "sa.Select[Any]", task_id: Any) -> "sa.Select[Any]":
        if after is not None:
            return query.where(task_id > after).order_by(task_id).limit(limit)
        query = query if before is None else query.where(task_id < before)
        return query.order_by(task_id.desc()).limit(limit)

    matches, found = sa.select(tasks.c.id).where(*conditions(wanted)), set[int]()
    if wanted.group is not None:
        failed = schema.failures.c
        # Not a join, for which MariaDB reads the whole group into a temporary table.
        task = matches.where(tasks.c.id == failed.task_id).scalar_subquery()
        theirs = sa.select(failed.task_id).where(task.is_not(None))
        for key in connection.scalars(failures.in_group(wanted.group)).all():
            query = theirs.where(failed.traceback_id == key).distinct()
            found.update(connection.scalars(nearest(query, failed.task_id)))
    elif wanted.key is not None:
        found.update(connection.scalars(nearest(by_index(matches, "by_key"), tasks.c.id)))
    elif (index := _index_for(wanted)) is None:
        found.update(connection.scalars(nearest(matches, tasks.c.id)))
    else:
        column = tasks.c.status if index == "failed" else tasks.c.counted
        parts = [nearest(by_index(matches, "unswept"), tasks.c.id)]
        for status in TaskStatus if wanted.statuses is None else wanted.statuses:
            query = by_index(matches, index).where(column == constant(TaskStatus(status).value))
            parts.append(nearest(query, SortKey("id")))
        # One statement, so that a task is found even while the sweep moves it.
        whole = sa.union_all(*(sa.select(part.subquery()) for part in parts))
        found.update(connection.scalars(whole))
    return sorted(found, reverse=after is None)[:limit]


def _index_for(wanted: Filter) -> str | None:
    if wanted.has_failures:
        return "failed"
    if wanted.owner is not None:
        return "by_owner" if wanted.name is None else "by_owner_name"
    if wanted.name is not None:
        return "by_name"
    if wanted.queue not in (None, DEFAULT_QUEUE):
        return "by_queue"
    return None if wanted.statuses is None else "by_status"


def get(connection: sa.Connection, task_id: int) -> TaskInfo:
    if not (found := describe(connection, [task_id])):
        raise not_found(task_id)
    return found[0]


def search(connection: sa.Connection, wanted: Filter, offset: int, limit: int) -> list[TaskInfo]:
    found = describe(connection, find_ids(connection, wanted, offset + limit)[offset:])
    # One may have moved on between the two queries.
    return [each for each in found if wanted.statuses is None or each.status in wanted.statuses]


def unreported(name: str) -> Any:
    """A task's counter, with what its leases have not yet added to it."""
    theirs = sa.select(sa.func.sum(leases.c[name])).where(leases.c.task_id == tasks.c.id)
    return sa.cast(tasks.c[name] + sa.func.coalesce(theirs.scalar_subquery(), 0), sa.BigInteger)


_DESCRIBE = sa.select(tasks, unreported("success").label("all_success")).where(
    tasks.c.id.in_(sa.bindparam("ids", expanding=True))
)


def describe(connection: sa.Connection, ids: Sequence[int]) -> list[TaskInfo]:
    """In the order of `ids`, without those that no longer exist."""
    parts = (connection.execute(_DESCRIBE, {"ids": part}) for part in rows.in_parts(ids))
    by_id = {row.id: row for part in parts for row in part}
    found = [by_id[task_id] for task_id in ids if task_id in by_id]
    holders = defaultdict(list, {row.id: [row.holder] for row in found if row.held and row.holder})
    if any(row.held and row.holder is None for row in found):
        live = sa.select(leases.c.task_id, leases.c.holder).where(leases.c.lease_until >= Now())
        for task_id, holder in connection.execute(live):
            holders[task_id].append(holder)
    return [
        _info(row, sorted(map(host_of, holders[row.id])), text)
        for row, text in zip(found, failures.texts(connection, found), strict=True)
    ]


def _info(row: Any, hosts: list[str], traceback: str) -> TaskInfo:
    tries, progress = row.attempt, (row.all_success + row.fail, row.total) if row.listed else None
    if row.is_job:
        tries = max(row.failed_tries + bool(row.held or row.success), row.fail)
        progress = None if row.progress_done is None else (row.progress_done, row.progress_total)
    return TaskInfo(
        id=row.id,
        name=row.name,
        params=from_json(row.params),
        owner=row.owner,
        status=TaskStatus(row.status),
        total=row.total,
        success=row.all_success,
        fail=row.fail,
        memo=str(from_json(row.memo or '""')),
        created_at=from_milliseconds(row.created_at),
        modified_at=from_milliseconds(row.modified_at),
        started_at=row.started_at and from_milliseconds(row.started_at),
        ended_at=row.ended_at and from_milliseconds(row.ended_at),
        key=row.task_key,
        lock=row.lock_name,
        priority=row.priority,
        run_at=from_milliseconds(row.run_at) if row.run_at else None,
        hosts=hosts,
        result=None if row.result is None else from_json(row.result),
        queue=row.queue,
        tries=tries,
        progress=progress,
        traceback=traceback,
    )


def failed_items(
    connection: sa.Connection, task_id: int, offset: int, limit: int
) -> list[ItemFailure]:
    rows.fetch(connection, task_id)
    table = schema.failures
    query = sa.select(table).where(table.c.task_id == task_id).order_by(table.c.number)
    found = connection.execute(query.offset(offset).limit(limit)).all()
    return [
        ItemFailure(from_json(row.item), str(from_json(row.error)), row.in_doubt, text)
        for row, text in zip(found, failures.texts(connection, found), strict=True)
    ]


class Count(NamedTuple):
    """The tasks of one kind in one status, which may be `schema.PRUNED`, and their items."""

    is_job: int
    queue: str
    name: str
    version: int
    status: str
    tasks: int
    success: int
    fail: int


def _unswept_sums(status: Any, success: Any, fail: Any, sign: int) -> "sa.Select[Any]":
    key = (*tasks.c["is_job", "queue", "name", "version"], status)
    sums = (
        each * constant(sign) for each in (sa.func.count(), sa.func.sum(success), sa.func.sum(fail))
    )
    return by_index(sa.select(*key, *sums), "unswept").group_by(*key)


# One statement, so that a task is counted once while the sweep moves it.
_COUNTS = sa.union_all(
    sa.select(schema.counts),
    _unswept_sums(tasks.c.status, tasks.c.success, tasks.c.fail, 1),
    _unswept_sums(tasks.c.counted, tasks.c.counted_success, tasks.c.counted_fail, -1),
    sa.select(*tasks.c["is_job", "queue", "name", "version", "status"], constant(0))
    .add_columns(leases.c.success, leases.c.fail)
    .where(leases.c.task_id == tasks.c.id),
)


def counts(connection: sa.Connection) -> list[Count]:
    sums: dict[tuple[Any, ...], list[int]] = defaultdict(lambda: [0, 0, 0])
    for row in connection.execute(_COUNTS):
        key = tuple(row[:5])
        sums[key] = [a + int(b) for a, b in zip(sums[key], row[5:], strict=True)]
    return [Count(*key, *each) for key, each in sums.items() if key[4] is not None and any(each)]


def longest_wait(connection: sa.Connection) -> float:
    """For how many seconds the pending task that has been due longest has been due."""
    waited = 0
    for stage in (Stage.WAITING, Stage.READY):
        query = by_index(rows.BRIEF, "due").where(tasks.c.stage == constant(stage))
        for row in connection.execute(query.order_by(tasks.c.wake_at, tasks.c.id).limit(8)):
            if row.status == TaskStatus.PENDING:
                waited = max(waited, row.now - max(row.modified_at, row.run_at, row.wake_at))
    return waited / 1000
