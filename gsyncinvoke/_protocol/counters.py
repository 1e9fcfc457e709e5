"""Writing a slot's statistics. Its worker does so, or the supervisor once the worker is dead."""

import contextlib
from bisect import bisect_left
from typing import Literal

from .table import ACTIONS, BINS, BUCKETS, LOCKED, NAME_BYTES, Table

CallOutcome = Literal["ok", "error", "timeout", "lost"]

OTHER_ACTIONS = ACTIONS - 1
_REMEMBERED_NAMES = 1024


class Counters:
    """The statistics of one slot."""

    def __init__(self, table: Table, slot: int) -> None:
        self._table = table
        self._slot = slot
        # The slot's own cells, each at index 0.
        self._calls = table.calls[slot:]
        self._wait_sum, self._run_sum = table.wait_sum[slot:], table.run_sum[slot:]
        self._wait_bins = table.wait_bins[slot * BINS :]
        self._run_bins = table.run_bins[slot * BINS :]
        self._action_number = table.action_number[slot:]
        self._action_seconds = table.action_seconds[slot * ACTIONS :]
        # One cell for each outcome of an action. A difference of two cells could be seen to fall.
        self._outcomes = {
            outcome: (cells[slot:], action_cells[slot * ACTIONS :])
            for outcome, cells, action_cells in (
                ("ok", table.ok, table.action_ok),
                ("error", table.errors, table.action_errors),
                ("timeout", table.timeouts, table.action_timeouts),
                ("lost", table.lost, table.action_errors),
            )
        }
        # The action that the slot shows and counts, or None if those two may differ.
        self._action: bytes | None = None
        self._numbers: dict[bytes, int] = {}

    def begin_call(self, action: bytes) -> None:
        self._calls[0] += 1
        if action != self._action:
            self._action_number[0] = self._number(action)
            self.show(action)
            self._action = action

    def show(self, action: bytes) -> None:
        """Name what the worker is doing now."""
        table, start = self._table, self._slot * NAME_BYTES
        table.action_length[self._slot] = 0
        table.action_name[start : start + len(action)] = action
        table.action_length[self._slot] = len(action)
        self._action = None

    def end_call(self, outcome: CallOutcome, ran: float) -> None:
        cells, action_cells = self._outcomes[outcome]
        cells[0] += 1
        self._action_seconds[number := self._action_number[0]] += ran
        action_cells[number] += 1

    def end_batch(self, outcomes: list[CallOutcome], ran: float) -> None:
        """Each caller's call counts, and the run's time is shared among them."""
        self._calls[0] += len(outcomes) - 1
        for outcome in outcomes:
            self.end_call(outcome, ran / len(outcomes))

    def record_times(self, waited: float, ran: float) -> None:
        self._wait_sum[0] += waited
        self._run_sum[0] += ran
        self._wait_bins[bisect_left(BUCKETS, waited)] += 1
        self._run_bins[bisect_left(BUCKETS, ran)] += 1

    def count_restart(self) -> None:
        self._table.restarts[self._slot] += 1

    def _number(self, action: bytes) -> int:
        if (number := self._numbers.get(action)) is None:
            number = self._register(action)
            if len(self._numbers) < _REMEMBERED_NAMES:
                self._numbers[action] = number
        return number

    def _register(self, action: bytes) -> int:
        """Two workers may register one name at once. Readers add the two places up."""
        table = self._table
        for number in range(OTHER_ACTIONS):
            start = number * NAME_BYTES
            # Tickets start at 1, so no claim locks these bytes.
            if not table.known_length[number]:
                with contextlib.suppress(*LOCKED):
                    table.lock(number)
                    if not table.known_length[number]:
                        table.known_name[start : start + len(action)] = action
                        table.known_length[number] = len(action)
                    table.unlock(number)
            if table.known_name[start : start + table.known_length[number]] == action:
                return number
        return OTHER_ACTIONS
