"""The dispatchers' housekeeping: counting, making due tasks ready, passing on locks, pruning.

Each step is one short transaction, and only one process at a time takes a step.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from .._model import FINISHED
from . import failures, rows, schema, states
from .schema import PRUNED, Held, Now, Stage, by_index, constant, counts, tasks, tracebacks
from .statements import CompiledStatement, number, numbers

BATCH = 256
_ROWS_AT_ONCE = 5000
_KEY = "is_job", "queue", "name", "version", "status"
_SUMS = "tasks", "success", "fail"

_IS_FREE = tasks.c.held + constant(0) == constant(Held.NOBODY)
_COUNTED = tasks.c[
    "id", "is_job", "queue", "name", "version", "counted", "counted_success", "counted_fail"
]
_UNSWEPT = (
    by_index(sa.select(*_COUNTED, *tasks.c["status", "success", "fail", "lock_name"]), "unswept")
    .where(_IS_FREE)
    # The newest first, so that a lock is passed on soon even after a migration has left many.
    .order_by(tasks.c.id.desc())
)
_WAITING = (
    by_index(rows.BRIEF, "due")
    .where(tasks.c.stage == constant(Stage.WAITING), tasks.c.status == constant("pending"))
    .order_by(tasks.c.wake_at, tasks.c.id)
)
# It also converts the stage of a row that an earlier release has written.
_SWEPT = {
    "counted": tasks.c.status,
    "counted_success": tasks.c.success,
    "counted_fail": tasks.c.fail,
    "open_lock": sa.case((tasks.c.ended_at.is_(None), tasks.c.open_lock)),
    "stage": sa.case(
        (tasks.c.stage == Stage.PRUNING.value, tasks.c.stage),
        (tasks.c.status != "pending", Stage.NONE.value),
        (tasks.c.stage < Stage.WAITING.value, tasks.c.stage + Stage.WAITING.value),
        (tasks.c.stage == Stage.NONE.value, Stage.WAITING.value),
        else_=tasks.c.stage,
    ),
}


_LOCK_UNSWEPT = CompiledStatement(
    lambda _: _UNSWEPT.limit(number("most")).with_for_update(skip_locked=True)
)
_SET_SWEPT = CompiledStatement(
    lambda size: tasks.update().where(tasks.c.id.in_(numbers("task", size))).values(_SWEPT)
)


def _first(query: "sa.Select[Any]", column: Any, name: str) -> Any:
    return query.with_only_columns(column).limit(1).scalar_subquery().label(name)


_LOOK = CompiledStatement(
    lambda _: sa.select(
        Now().label("now"),
        _first(_WAITING, tasks.c.wake_at, "wake_at"),
        _first(_UNSWEPT, tasks.c.id, "unswept"),
    )
)


def look(connection: sa.Connection) -> Any:
    """The time, when the next waiting task is due, and a task that is `unswept`."""
    return _LOOK.select(connection, {})[0]


def lock(connection: sa.Connection, *, wait: bool = True) -> bool:
    """Until the transaction ends, nobody else changes the counts or passes on a task's lock.

    Take it before any task's row. Returns False if it is taken and `wait` is false.
    """
    query = sa.select(schema.versions).with_for_update(skip_locked=not wait)
    return bool(connection.execute(query).all())


def is_under_way(connection: sa.Connection) -> bool:
    """Outside a transaction."""
    return not lock(connection, wait=False)


def _some(connection: sa.Connection, query: "sa.Select[Any]", most: int = BATCH) -> list[Any]:
    return list(connection.execute(query.limit(most).with_for_update(skip_locked=True)))


def sweep(connection: sa.Connection, *, wait: bool = False, most: int = BATCH) -> bool:
    """One step. Returns whether another should follow at once."""
    if not lock(connection, wait=wait):
        return False
    changed = _LOCK_UNSWEPT.select(connection, {"most": most})
    # A user's transaction may have locked the task whose turn it is. A later sweep tries again.
    names = {row.lock_name for row in changed} - {None}
    postponed = {name for name in names if _is_next_locked(connection, name)}
    changed = [row for row in changed if row.lock_name not in postponed]
    now_as = [(row, row.status, row.success, row.fail) for row in changed]
    _recount(connection, now_as)
    for part in rows.in_parts([row.id for row in changed]):
        _SET_SWEPT.update(connection, {}, task=part)

    due = _some(connection, _WAITING.where(tasks.c.wake_at <= Now()), most)
    # Format 1 has no wake_at.
    early = [row.id for row in due if row.run_at > row.now and not row.wake_at]
    rows.update(connection, early, wake_at=tasks.c.run_at)
    come = [row for row in due if row.id not in early]
    blocked = [row for row in come if row.lock_name != row.open_lock]
    states.move(connection, blocked, "block")
    states.move(connection, [row for row in come if row.lock_name == row.open_lock], "make ready")
    locks = {row.lock_name for row in [*changed, *blocked]} - {None}
    pass_on(connection, locks)
    return most in (len(changed), len(due))


def _recount(connection: sa.Connection, changes: Iterable[tuple[Any, str, int, int]]) -> None:
    """Each is a task's row, and the status, successes and failures to count it with from now."""
    sums: dict[tuple[Any, ...], list[int]] = defaultdict(lambda: [0, 0, 0])
    for row, status, success, fail in changes:
        _, is_job, queue, name, version, counted, counted_success, counted_fail = row[:8]
        new = sums[is_job, queue, name, version, status]
        new[:] = new[0] + 1, new[1] + success, new[2] + fail
        if counted is not None:
            old = sums[is_job, queue, name, version, counted]
            old[:] = old[0] - 1, old[1] - counted_success, old[2] - counted_fail
    new_rows = [dict(zip(_KEY + _SUMS, (*key, *each), strict=True)) for key, each in sums.items()]
    rows.insert_or_add(connection, counts, new_rows, _SUMS)


def _next_for(lock: str) -> "sa.Select[Any]":
    waiting = by_index(rows.BRIEF, "behind_lock").where(tasks.c.status == constant("pending"))
    return waiting.where(tasks.c.lock_name == lock).order_by(tasks.c.id).limit(1)


def _is_next_locked(connection: sa.Connection, lock: str) -> bool:
    if connection.dialect.name == "sqlite" or not (first := connection.scalar(_next_for(lock))):
        return False
    return not _some(connection, sa.select(tasks.c.id).where(tasks.c.id == first))


def pass_on(connection: sa.Connection, locks: set[str]) -> None:
    """Give each of these locks, if it is free, to the oldest task that waits. It needs `lock`."""
    if not locks:
        return
    taken = connection.scalars(sa.select(tasks.c.open_lock).where(tasks.c.open_lock.in_(locks)))
    for name in locks - set(taken):
        found = connection.execute(_next_for(name).with_for_update()).all()
        states.move(connection, found, "make ready", open_lock=name)


def holder_of(connection: sa.Connection, lock: str) -> int | None:
    return connection.scalars(sa.select(tasks.c.id).where(tasks.c.open_lock == lock)).first()


def start_now(connection: sa.Connection, task_id: int) -> int | None:
    """Make a pending task ready, before its time and before its turn if its lock is free.

    Returns the id of the task that has the lock, if another has it.
    """
    sweep(connection, wait=True)
    row = rows.fetch(connection, task_id, lock=True)
    if not states.allows(row, "make ready"):
        return None
    if row.lock_name != row.open_lock and (other := holder_of(connection, row.lock_name)):
        return other
    wake_at = min(row.wake_at, row.now)
    states.move(connection, [row], "make ready", open_lock=row.lock_name, wake_at=wake_at)
    return None


def prune(connection: sa.Connection, ended_by: Mapping[str, int]) -> int | None:
    """One step of deleting the tasks of each status that had ended by that time.

    Returns how many it deleted, or None if none was left.
    """
    lock(connection)
    columns = sa.select(*_COUNTED, *tasks.c["status", "stage", "held", "on_end", "lock_name"])
    old: list[Any] = []
    for status in filter(ended_by.__contains__, FINISHED):
        query = by_index(columns, "by_end").where(tasks.c.counted == constant(status.value))
        query = query.where(tasks.c.ended_at <= ended_by[status], tasks.c.status == tasks.c.counted)
        query = query.where(_IS_FREE, tasks.c.open_lock.is_(None)).order_by(tasks.c.ended_at)
        old = old or _some(connection, query)
    if not old:
        _delete_unused(connection)
        return None
    ids = [row.id for row in old]
    if not _delete_items(connection, ids):
        # So that a prune that is cut off leaves none that can be retried with items missing.
        states.move(connection, [row for row in old if states.allows(row, "prune")], "prune")
        return 0
    _recount(connection, [(row, PRUNED, row.counted_success, row.counted_fail) for row in old])
    connection.execute(tasks.delete().where(tasks.c.id.in_(ids)))
    return len(ids)


def _delete_items(connection: sa.Connection, ids: list[int]) -> bool:
    """Returns whether all of these tasks' items are gone. If not, some are."""
    for table in (schema.items, schema.retries, schema.failures):
        key, theirs = (table.c.task_id, table.c.number), [table.c.task_id.in_(ids)]
        in_order = sa.select(*key).where(*theirs).order_by(*key)
        if last := connection.execute(in_order.offset(_ROWS_AT_ONCE).limit(1)).first():
            before = [each for each in ids if each < last.task_id]
            part = (table.c.task_id == last.task_id) & (table.c.number <= last.number)
            theirs = [table.c.task_id.in_(before), part]
        for which in theirs:
            if table is schema.failures:
                failures.delete(connection, which)
            else:
                connection.execute(table.delete().where(which))
        if last:
            return False
    return True


def _delete_unused(connection: sa.Connection) -> None:
    """A traceback is unused if it was last seen before the oldest task was submitted."""
    oldest = connection.scalar(sa.select(tasks.c.created_at).order_by(tasks.c.id).limit(1))
    is_unused = tracebacks.c.failures == 0, tracebacks.c.last_at < (oldest or Now())
    connection.execute(tracebacks.delete().where(*is_unused))
    connection.execute(counts.delete().where(counts.c.tasks == 0))
