"""What a user can do to tasks: pause, resume, cancel and retry."""

from collections import defaultdict
from typing import Any

import sqlalchemy as sa

from ..._core.errors import ConfigError
from .._config import QueueConfig
from .._model import Filter
from . import failures, items, leases, rows, schema, states
from .schema import Now, retries, tasks

# It has not waited for its turn meanwhile, so it goes behind those that have.
_DUE_FROM_NOW = sa.case((tasks.c.wake_at > Now(), tasks.c.wake_at), else_=Now())
_FRESH: dict[str, Any] = {
    **dict.fromkeys(("next_item", "crashes", "failed_tries", "run_at"), 0),
    **dict.fromkeys(("memo", "wait_reason", "progress_done", "progress_total")),
    **failures.NO_ERROR,
    "wake_at": Now(),
}


def pause(connection: sa.Connection, task_id: int) -> bool:
    row = rows.fetch(connection, task_id, lock=True)
    if not states.allows(row, "pause"):
        return False
    gives_up = row.open_lock is not None and row.started_at is None
    states.move(connection, [row], "pause", **states.GIVING_UP_THE_LOCK if gives_up else {})
    return True


def resume(connection: sa.Connection, task_id: int) -> bool:
    row = rows.fetch(connection, task_id, lock=True)
    if not states.allows(row, "resume"):
        return False
    if not (row.is_job or row.held) and row.listed and row.success + row.fail == row.total:
        leases.finish(connection, row)
    else:
        # Format 1 has no wake_at, and the sweep fills it in.
        due = _DUE_FROM_NOW if row.wake_at or row.run_at <= row.now else 0
        states.move(connection, [row], "resume", memo=None, wake_at=due)
    return True


def cancel(connection: sa.Connection, found: list[Any], config: QueueConfig) -> int:
    """The rows are locked. Returns how many it has changed."""
    chosen = []
    for row in found:
        if states.allows(row, "cancel"):
            if (options := config.options_for(row)) and options.on_end not in (None, row.on_end):
                # The code that submitted it may have had none.
                rows.update(connection, row.id, on_end=options.on_end)
                row = rows.fetch(connection, row.id)
            chosen.append(row)
    states.move(connection, chosen, "cancel")
    return len(chosen)


def check_can_retry(connection: sa.Connection, row: Any, in_doubt: bool, only: Filter) -> None:
    if states.state_of(row) is states.PRUNING:
        raise ConfigError(f"Task {row.id} is being pruned. Submit it again.")
    if row.status not in ("done", "failed"):
        raise ConfigError(f"Task {row.id} is {row.status}. Retry a task that is done or failed.")
    if row.held:
        raise ConfigError(f"Task {row.id} still has running items. Retry it when they have ended.")
    other = row.task_key is not None and rows.with_key(connection, row.task_key)
    if other and _with_work(connection, [row], in_doubt, only):
        raise ConfigError(f"Task {other} has the key of task {row.id}. Let it finish first.")


def retry(
    connection: sa.Connection, found: list[Any], in_doubt: bool, only: Filter, config: QueueConfig
) -> dict[int, int]:
    """The rows are locked. Returns the number of failed items of each task that runs again."""
    found = [_settle(connection, row, config) for row in found if states.allows(row, "retry")]
    counts = retryable(connection, found, in_doubt, only)
    by_count = defaultdict(list)
    for row in found:
        if row.id in counts:
            by_count[counts[row.id]].append(row)
            if not row.is_job:
                _keep_only_items_to_run(connection, row, _chosen([row.id], in_doubt, only))
    for count, alike in by_count.items():
        states.move(connection, alike, "retry", fail=tasks.c.fail - count, **_FRESH)
    failures.delete(connection, *_chosen(list(counts), in_doubt, only))
    return counts


def retryable(
    connection: sa.Connection, found: list[Any], in_doubt: bool, only: Filter
) -> dict[int, int]:
    """Those that have something to run again, and whose key is free."""
    found = [row for row in found if states.allows(row, "retry")]
    counts, keys = _with_work(connection, found, in_doubt, only), {row.task_key for row in found}
    query = sa.select(tasks.c.open_key).where(tasks.c.open_key.in_(keys - {None}))
    taken = set(connection.scalars(query))
    for row in found:
        if row.task_key in taken:
            counts.pop(row.id, None)
        elif row.task_key is not None and row.id in counts:
            taken.add(row.task_key)
    return counts


def _with_work(
    connection: sa.Connection, found: list[Any], in_doubt: bool, only: Filter
) -> dict[int, int]:
    task_id, ids = schema.failures.c.task_id, [row.id for row in found]
    query = sa.select(task_id, sa.func.count()).where(*_chosen(ids, in_doubt, only))
    has_rest = (r.id for r in found if r.status == "failed" and not r.is_job and only.group is None)
    counts = {row.task_id: row[1] for row in connection.execute(query.group_by(task_id))}
    return dict.fromkeys(has_rest, 0) | counts


def _chosen(ids: list[int], in_doubt: bool, only: Filter) -> list[Any]:
    failed = schema.failures.c
    chosen = [failed.task_id.in_(ids), sa.true() if in_doubt else ~failed.in_doubt]
    if only.group is not None:
        chosen.append(failed.traceback_id.in_(failures.in_group(only.group)))
    return chosen


def _settle(connection: sa.Connection, row: Any, config: QueueConfig) -> Any:
    options = config.options.get(row.name)
    try:
        return items.settle_own_record(connection, row, bool(options and options.idempotent))
    except ValueError:
        raise ConfigError(
            f"Task {row.id}'s record of running items is damaged, so a retry could repeat one. "
            "Submit a new task for the items that are left."
        ) from None


def _keep_only_items_to_run(connection: sa.Connection, row: Any, chosen: list[Any]) -> None:
    """The task then starts again at its lowest number."""
    stored, mine = schema.items, retries.c.task_id == row.id
    is_waiting = sa.exists().where(mine, retries.c.number == stored.c.number)
    has_run = stored.c.task_id == row.id, stored.c.number < row.next_item, ~is_waiting
    connection.execute(stored.delete().where(*has_run))
    connection.execute(retries.delete().where(mine))
    columns = [column.name for column in stored.c]
    again = sa.select(*(schema.failures.c[name] for name in columns)).where(*chosen)
    connection.execute(stored.insert().from_select(columns, again))
