"""What a user can do to a task: pause, resume, cancel and retry."""

from typing import Any

import sqlalchemy as sa

from ..._core.errors import ConfigError
from .._config import QueueConfig
from .._model import CHANGES, TaskStatus
from . import rows, sweep, totals
from .schema import Tallied, failures, items, read_numbers, retries, tasks


def change(connection: sa.Connection, task_id: int, verb: str, config: QueueConfig) -> bool:
    sources, target = CHANGES[verb]
    row = rows.fetch(connection, task_id)
    if verb == "pause" and row.lock_name is not None:
        totals.lock(connection)
    row = rows.fetch(connection, task_id, lock=True)
    if row.status not in sources:
        return False
    if verb == "pause" and row.open_lock is not None and row.started_at is None:
        # The new step stops a runner that has just read the row, even if a resume follows.
        rows.update(connection, row.id, open_lock=None, step=row.step + 1)
        sweep.pass_on(connection, row.open_lock)
    if verb == "cancel" and (options := config.options_for(row)) and options.on_end:
        # The code that submitted it may have had none.
        rows.update(connection, row.id, on_end=options.on_end)
        row = rows.fetch(connection, task_id)
    rows.set_status(connection, row, target, **({"memo": None} if verb == "resume" else {}))
    return True


def retry(connection: sa.Connection, task_id: int, in_doubt: bool, config: QueueConfig) -> int:
    totals.lock(connection)
    row = rows.fetch(connection, task_id, lock=True)
    _check_can_retry(row)
    options = config.options.get(row.name)
    returned = _settle(connection, row, options is not None and options.idempotent)
    row = rows.fetch(connection, task_id)
    chosen = [failures.c.task_id == row.id, sa.true() if in_doubt else ~failures.c.in_doubt]
    count = connection.execute(sa.select(sa.func.count()).where(*chosen)).scalar_one()
    if not count and (row.status == TaskStatus.DONE or row.is_job):
        return 0
    if row.task_key is not None:
        other = connection.scalar(sa.select(tasks.c.id).where(tasks.c.open_key == row.task_key))
        if other is not None:
            raise ConfigError(f"Task {other} has the key of task {row.id}. Let it finish first.")
    if not row.is_job:
        _keep_only_items_to_run(connection, row, returned, chosen)
    connection.execute(failures.delete().where(*chosen))
    fresh: dict[str, Any] = {
        **dict.fromkeys(("next_item", "crashes", "failed_tries", "run_at", "wake_at"), 0),
        **dict.fromkeys(("started_items", "returned_items", "memo", "wait_reason", "ended_at")),
    }
    fresh.update(fail=row.fail - count, open_key=row.task_key)
    rows.set_status(connection, row, TaskStatus.PENDING, **fresh)
    return count


def _check_can_retry(row: Any) -> None:
    if row.tallied == Tallied.PRUNED:
        raise ConfigError(f"Task {row.id} is being pruned. Submit it again.")
    if row.status not in CHANGES["retry"][0]:
        raise ConfigError(f"Task {row.id} is {row.status}. Retry a task that is done or failed.")
    if row.held:
        raise ConfigError(f"Task {row.id} still has running items. Retry it when they have ended.")


def _settle(connection: sa.Connection, row: Any, idempotent: bool) -> set[int]:
    """Take the task out of the totals, and account for the items that a crash left started.

    Returns the numbers of the other items that the row names, which are yet to run.
    """
    try:
        started, returned = read_numbers(row.started_items), read_numbers(row.returned_items)
    except ValueError:
        raise ConfigError(
            f"Task {row.id}'s record of running items is damaged, so a retry could repeat one. "
            "Submit a new task for the items that are left."
        ) from None
    if row.tallied:
        totals.add(connection, [row], -1)
        rows.update(connection, row.id, tallied=Tallied.NO.value)
    if idempotent or not started:
        return returned | started
    rows.add_failures(connection, row.id, [(number, rows.CUT_OFF, True) for number in started])
    rows.update(connection, row.id, fail=row.fail + len(started), started_items=None)
    mine = retries.c.task_id == row.id
    connection.execute(retries.delete().where(mine, retries.c.number.in_(started)))
    return returned


def _keep_only_items_to_run(
    connection: sa.Connection, row: Any, returned: set[int], chosen: list[Any]
) -> None:
    """The task then starts again at its lowest number."""
    mine = retries.c.task_id == row.id
    is_waiting = sa.exists().where(mine, retries.c.number == items.c.number)
    has_run = [items.c.number < row.next_item, items.c.number.not_in(returned), ~is_waiting]
    connection.execute(items.delete().where(items.c.task_id == row.id, *has_run))
    connection.execute(retries.delete().where(mine))
    columns = [column.name for column in items.c]
    again = sa.select(*(failures.c[name] for name in columns)).where(*chosen)
    connection.execute(items.insert().from_select(columns, again))
