"""Writing a slot's statistics. Its worker does so, or the supervisor once the worker is dead."""

import contextlib
from bisect import bisect_left
from typing import Literal

from .table import ACTIONS, BINS, BUCKETS, LOCKED, NAME_BYTES, Table

Outcome = Literal["ok", "error", "timeout", "lost"]

OTHER_ACTIONS = ACTIONS - 1
_REMEMBERED_NAMES = 1024


class Counters:
    """The statistics of one slot."""

    def __init__(self, table: Table, slot: int) -> None:
        self._table = table
        self._slot = slot
        self._outcomes = {
            "ok": table.ok,
            "error": table.errors,
            "timeout": table.timeouts,
            "lost": table.lost,
        }
        self._shown: bytes | None = None
        self._action: bytes | None = None
        self._numbers: dict[bytes, int] = {}

    def begin_call(self, action: bytes) -> None:
        self._table.calls[self._slot] += 1
        if action != self._action:
            self._table.action_number[self._slot] = self._number(action)
            self._action = action
        if action != self._shown:
            self.show(action)

    def show(self, action: bytes) -> None:
        """Name what the worker is doing now."""
        table, start = self._table, self._slot * NAME_BYTES
        table.action_length[self._slot] = 0
        table.action_name[start : start + len(action)] = action
        table.action_length[self._slot] = len(action)
        self._shown = action

    def end_call(self, outcome: Outcome, ran: float) -> None:
        table, slot = self._table, self._slot
        self._outcomes[outcome][slot] += 1
        at = slot * ACTIONS + table.action_number[slot]
        table.action_seconds[at] += ran
        # One cell for each outcome. A difference of two cells could be seen to fall.
        if outcome == "ok":
            table.action_ok[at] += 1
        else:
            (table.action_timeouts if outcome == "timeout" else table.action_errors)[at] += 1

    def end_batch(self, outcomes: list[Outcome], ran: float) -> None:
        """Each caller's call counts, and the run's time is shared among them."""
        self._table.calls[self._slot] += len(outcomes) - 1
        for outcome in outcomes:
            self.end_call(outcome, ran / len(outcomes))

    def record_times(self, waited: float, ran: float) -> None:
        table, slot = self._table, self._slot
        table.wait_sum[slot] += waited
        table.run_sum[slot] += ran
        table.wait_bins[slot * BINS + bisect_left(BUCKETS, waited)] += 1
        table.run_bins[slot * BINS + bisect_left(BUCKETS, ran)] += 1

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
