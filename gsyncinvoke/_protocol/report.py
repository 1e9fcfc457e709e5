"""A reading of a pool's table, for `worker_info`, `status` and metrics."""

import os
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Literal, cast

if TYPE_CHECKING:
    from .table import Table

StateName = Literal["starting", "idle", "busy", "stopping"]


@dataclass(frozen=True)
class WorkerInfo:
    """One worker at one moment. The counters include the workers that it replaced."""

    index: int
    pid: int
    is_available: bool
    state: StateName
    action: str | None
    busy_for: float | None
    calls: int
    errors: int
    timeouts: int
    restarts: int
    busy_seconds: float


def read_workers(table: "Table") -> list[WorkerInfo]:
    # Imported late, so that importing gsyncinvoke loads nothing that gevent patches.
    from .table import State

    workers = []
    for row, state in enumerate(bytes(table.state)):
        if state == State.EMPTY or not table.pid[row]:
            continue
        busy_for = max(0.0, monotonic() - table.since[row]) if state == State.BUSY else None
        workers.append(
            WorkerInfo(
                index=row,
                pid=table.pid[row],
                is_available=state == State.IDLE,
                state=cast(StateName, State(state).name.lower()),
                action=None if busy_for is None else table.action(row) or None,
                busy_for=busy_for,
                calls=table.calls[row],
                errors=table.errors[row] + table.lost[row],
                timeouts=table.timeouts[row],
                restarts=table.restarts[row],
                busy_seconds=table.run_sum[row] + (busy_for or 0.0),
            )
        )
    return workers


def count_waiting(table: "Table") -> int:
    return sum(
        queued
        for seat, queued in enumerate(table.queued)
        if queued and _lives(table.seat_pid[seat])
    )


def _lives(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
