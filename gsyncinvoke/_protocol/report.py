"""Reading a pool's table, for `worker_info`, `status` and metrics."""

import os
from dataclasses import dataclass
from time import monotonic
from typing import cast

from .._core.worker_info import StateName, WorkerInfo
from .counters import OTHER_ACTIONS
from .table import ACTIONS, BINS, NAME_BYTES, State, Table


@dataclass
class ActionTotals:
    """The calls of one action that have ended. A call whose worker died counts as an error."""

    calls: int = 0
    errors: int = 0
    timeouts: int = 0
    seconds: float = 0.0


def read_workers(table: Table) -> list[WorkerInfo]:
    workers = []
    for slot, state in enumerate(bytes(table.state)):
        if state == State.EMPTY or not table.pid[slot]:
            continue
        # A slot that is being freed has lost its time already.
        since = table.since[slot] or monotonic()
        busy_for = max(0.0, monotonic() - since) if state == State.BUSY else None
        workers.append(
            WorkerInfo(
                index=slot,
                pid=table.pid[slot],
                is_available=state == State.IDLE,
                state=cast(StateName, State(state).name.lower()),
                action=None if busy_for is None else current_action(table, slot) or None,
                busy_for=busy_for,
                calls=table.calls[slot],
                errors=table.errors[slot] + table.lost[slot],
                timeouts=table.timeouts[slot],
                restarts=table.restarts[slot],
                busy_seconds=table.run_sum[slot] + (busy_for or 0.0),
            )
        )
    return workers


def current_action(table: Table, slot: int) -> str:
    return _name(table.action_name, table.action_length, slot)


def read_actions(table: Table) -> dict[str, ActionTotals]:
    """By name. All that came after the first 63 names are together under "<other>"."""
    actions: dict[str, ActionTotals] = {}
    for number in range(ACTIONS):
        errors = sum(table.action_errors[number::ACTIONS])
        timeouts = sum(table.action_timeouts[number::ACTIONS])
        if calls := sum(table.action_ok[number::ACTIONS]) + errors + timeouts:
            name = _name(table.known_name, table.known_length, number)
            totals = actions.setdefault(
                "<other>" if number == OTHER_ACTIONS else name, ActionTotals()
            )
            totals.calls += calls
            totals.errors += errors
            totals.timeouts += timeouts
            totals.seconds += sum(table.action_seconds[number::ACTIONS])
    return actions


def read_histograms(table: Table) -> tuple[list[int], list[int]]:
    """Calls in each of BUCKETS and beyond the last: by wait time, and by run time."""
    waits, runs = (
        [sum(bins[at::BINS]) for at in range(BINS)] for bins in (table.wait_bins, table.run_bins)
    )
    return waits, runs


def count_waiting(table: Table) -> int:
    return sum(
        queued
        for entry, queued in enumerate(table.queued)
        if queued and _is_alive(table.entry_pid[entry])
    )


def _name(names: memoryview, lengths: memoryview, number: int) -> str:
    return bytes(names[number * NAME_BYTES :][: lengths[number]]).decode(errors="replace")


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
