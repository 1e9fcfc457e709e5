"""The states of a task or job, every change between them, and who may make it."""

import enum
import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from .._model import FINISHED
from . import rows
from .channels import DISPATCHERS, WakeupChannel
from .schema import Held, Now, Stage, constant, leases


class TaskState(enum.Enum):
    """A status as users see it, a stage, and whether a lease holds the task."""

    WAITING = "pending", Stage.WAITING, False  # for `wake_at`
    BLOCKED = "pending", Stage.BLOCKED, False  # behind another task with the same lock
    READY = "pending", Stage.READY, False
    RUNNING = "running", Stage.NONE, True
    # In these four, the running items finish and no more start.
    PAUSING = "paused", Stage.NONE, True
    RESUMING = "pending", Stage.NONE, True
    CANCELLING = "cancelled", Stage.NONE, True
    FAILING = "failed", Stage.NONE, True
    PAUSED = "paused", Stage.NONE, False
    DONE = "done", Stage.NONE, False
    FAILED = "failed", Stage.NONE, False
    CANCELLED = "cancelled", Stage.NONE, False
    # It keeps its status while its items are deleted.
    PRUNING = None, Stage.PRUNING, False

    def __init__(self, status: str | None, stage: Stage, is_held: bool) -> None:
        self.status, self.stage, self.is_held = status, stage, is_held


WAITING, BLOCKED, READY, RUNNING, PAUSING, RESUMING, CANCELLING, FAILING = list(TaskState)[:8]
PAUSED, DONE, FAILED, CANCELLED, PRUNING = list(TaskState)[8:]


def _to(target: TaskState, *sources: TaskState) -> dict[TaskState, TaskState]:
    return dict.fromkeys(sources, target)


_PENDING = WAITING, BLOCKED, READY
_UNDECIDED = RUNNING, PAUSING, RESUMING
_DECIDED = {CANCELLING: CANCELLED, FAILING: FAILED}

#: For each change: from which states it can be made, and to which state each of them leads.
TRANSITIONS = {
    # By a user. A runner pauses its task too.
    "pause": _to(PAUSED, *_PENDING) | _to(PAUSING, RUNNING, RESUMING),
    "resume": {PAUSED: WAITING, PAUSING: RESUMING},
    "cancel": _to(CANCELLED, *_PENDING, PAUSED) | _to(CANCELLING, *_UNDECIDED),
    "retry": _to(WAITING, DONE, FAILED),
    # Under the sweep's lock.
    "block": {WAITING: BLOCKED},
    "make ready": _to(READY, *_PENDING),
    "prune": _to(PRUNING, DONE, FAILED, CANCELLED),
    # By a runner, under its lease.
    "take": {READY: RUNNING},
    "give up": _to(FAILING, *_UNDECIDED),
    # By whoever ends the last lease. "put back" is for a job that keeps its place in the order.
    "put back": _to(READY, RUNNING, RESUMING) | {PAUSING: PAUSED} | _DECIDED,
    "hand back": _to(WAITING, RUNNING, RESUMING) | {PAUSING: PAUSED} | _DECIDED,
    "fail": _to(FAILED, *_UNDECIDED) | _DECIDED,
    # Also by `resume`, if every item has ended.
    "finish": _to(DONE, *_UNDECIDED, PAUSED) | _DECIDED,
}

#: For one that is paused before it has started. The next sweep passes its lock on.
GIVING_UP_THE_LOCK = {"open_lock": None, "stage": Stage.UNSWEPT.value}

_BY_COLUMNS = {state.value: state for state in TaskState}


def state_of(row: Any) -> TaskState:
    """An earlier release may have changed the status and left the stage."""
    if row.held:
        return _BY_COLUMNS.get((row.status, Stage.NONE, True), FAILING)
    if row.status in ("pending", "running"):
        return _BY_COLUMNS.get((row.status, row.stage, False), WAITING)
    return PRUNING if row.stage == Stage.PRUNING else _BY_COLUMNS[row.status, Stage.NONE, False]


def allows(row: Any, change: str) -> bool:
    return state_of(row) in TRANSITIONS[change]


def changes_open_to(status: str) -> set[str]:
    """What a user can do to a task that has this status, and is held only if it is running."""
    sources = [
        state for state in (WAITING, RUNNING, PAUSED, DONE, FAILED) if state.status == status
    ]
    verbs = "pause", "resume", "cancel", "retry"
    return {verb for verb in verbs for state in sources if state in TRANSITIONS[verb]}


def values_for(source: TaskState, change: str) -> dict[str, Any]:
    """The columns that a change sets."""
    target = TRANSITIONS[change][source]
    values: dict[str, Any] = {"stage": constant(target.stage)}
    if target.is_held != source.is_held:
        values.update(held=constant(Held.LEASES if target.is_held else Held.NOBODY))
    if source.is_held and not target.is_held:
        values.update(holder=sa.null())
    if target is READY:
        values.update(wait_reason=sa.null())
    if target.status not in (source.status, None):
        values.update(status=constant(str(target.status)), modified_at=Now())
        if target.status in FINISHED:
            values.update(ended_at=Now(), open_key=sa.null())
        elif source.status in FINISHED:
            values.update(ended_at=sa.null(), open_key=sa.column("task_key"))
    return values


def move(connection: sa.Connection, found: Iterable[Any], change: str, **values: Any) -> None:
    """Make a change to these rows, which the transaction has locked, with all that it entails."""
    by_state = defaultdict(list)
    for row in found:
        by_state[state_of(row)].append(row)
    for source, alike in by_state.items():
        target, ids = TRANSITIONS[change][source], [row.id for row in alike]
        rows.update(connection, ids, **(values_for(source, change) | values))
        if source.is_held and target.is_held:
            mark_leases_stale(connection, alike)
        has_ended = target.status in FINISHED and source.status not in FINISHED
        for row in alike:
            if has_ended and row.on_end:
                job = json.loads(row.on_end)
                params = json.dumps({job.pop("argument"): row.id})
                rows.submit(connection, {**job, "is_job": 1, "params": params, "owner": row.owner})
            if target is READY and row.is_job:
                WakeupChannel.of_queue(row.queue).wake(connection)
            elif target in (READY, WAITING) or (row.lock_name is not None and not target.is_held):
                DISPATCHERS.wake(connection)


def mark_leases_stale(connection: sa.Connection, found: list[Any]) -> None:
    """So that no reserved item or job of these rows starts before its runner has read them."""
    stale = leases.update().values(is_stale=1)
    if ids := [row.id for row in found if not row.is_job]:
        connection.execute(stale.where(leases.c.task_id.in_(ids)))
    if holders := {row.holder for row in found if row.is_job}:
        connection.execute(stale.where(leases.c.task_id == 0, leases.c.holder.in_(holders)))
