"""Reading tasks and their failed items."""

from collections import defaultdict
from typing import Any

import sqlalchemy as sa

from .._model import ItemFailure, TaskInfo, TaskStatus
from .._values import from_json, from_milliseconds
from .hints import search_index
from .rows import fetch
from .schema import Now, failures, shares, tasks

_IDS_AT_ONCE = 500
# The times that a datetime in UTC can hold. One in another zone, or rounded up, may lie outside.
_FIRST, _LAST = -62135596800000, 253402300799999


def get(connection: sa.Connection, task_id: int) -> TaskInfo:
    return _describe(connection, [fetch(connection, task_id)])[0]


def infos(connection: sa.Connection, query: sa.Select[Any]) -> list[TaskInfo]:
    """`query` selects whole rows of tasks."""
    return _describe(connection, list(connection.execute(query)))


def search(
    connection: sa.Connection,
    labels: dict[str, str | None],
    statuses: set[TaskStatus] | None,
    offset: int,
    limit: int,
) -> list[TaskInfo]:
    filters = [name for name, label in labels.items() if label is not None]
    wanted = [tasks.c[name] == labels[name] for name in filters]
    newest = sa.select(tasks).order_by(tasks.c.id.desc())
    if statuses is None and len(wanted) > 1:
        statuses = set(TaskStatus)
    query = search_index(newest, filters if statuses is None else [*filters, "status"])
    if statuses is None or len(statuses) == 1:
        wanted += [tasks.c.status == status.value for status in statuses or ()]
        return infos(connection, query.where(*wanted).offset(offset).limit(limit))
    # One status at a time, because only then does an index give the order.
    first = query.with_only_columns(tasks.c.id).where(*wanted).limit(offset + limit)
    found = {
        task_id
        for status in statuses
        for task_id in connection.scalars(first.where(tasks.c.status == status.value))
    }
    ids = sorted(found, reverse=True)[offset : offset + limit]
    parts = (ids[at : at + _IDS_AT_ONCE] for at in range(0, len(ids), _IDS_AT_ONCE))
    return [
        info for part in parts for info in infos(connection, newest.where(tasks.c.id.in_(part)))
    ]


def failed_items(
    connection: sa.Connection, task_id: int, offset: int, limit: int
) -> list[ItemFailure]:
    fetch(connection, task_id)
    query = sa.select(failures).where(failures.c.task_id == task_id).order_by(failures.c.number)
    return [
        ItemFailure(from_json(row.item), str(from_json(row.error)), row.in_doubt)
        for row in connection.execute(query.offset(offset).limit(limit))
    ]


def host_of(holder: str) -> str:
    return holder.rpartition(" ")[0]


def _describe(connection: sa.Connection, rows: list[Any]) -> list[TaskInfo]:
    holders = defaultdict(list, {row.id: [row.holder] for row in rows if row.held and row.holder})
    if any(row.held and row.holder is None for row in rows):
        live = sa.select(shares.c.task_id, shares.c.holder).where(shares.c.lease_until >= Now())
        for task_id, holder in connection.execute(live):
            holders[task_id].append(holder)
    return [_info(row, sorted(map(host_of, holders[row.id]))) for row in rows]


def _info(row: Any, hosts: list[str]) -> TaskInfo:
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
        key=row.task_key,
        lock=row.lock_name,
        priority=row.priority,
        run_at=from_milliseconds(min(max(row.run_at, _FIRST), _LAST)) if row.run_at else None,
        hosts=hosts,
        result=None if row.result is None else from_json(row.result),
    )
