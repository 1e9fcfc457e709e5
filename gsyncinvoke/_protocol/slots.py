"""Every change to a slot, and who may make it.

A slot carries a *ticket*, which changes each time the slot becomes free. To claim a slot is to
copy its ticket to ``claimed``, under a lock on a byte that belongs to that one ticket. The worker
runs a call only if it bears the current ticket, and turns any other away unstarted.

Only the worker changes the ticket, or the supervisor once the worker is dead. So a worker can
always take a claim back, and a caller that dies or freezes at any point, even inside the lock,
holds nothing that the next ticket needs. A worker that hangs keeps its one claim, and so gets no
second call.
"""

from typing import NamedTuple

from .table import EXIT_RECORDS, LOCKED, SLOTS, State, Table

EMPTY, STARTING, IDLE, BUSY, STOPPING = map(int, State)

# For each writer: to which state it may move a slot, and from which.
TRANSITIONS = {
    "supervisor": {
        STARTING: {EMPTY},
        EMPTY: {STARTING, IDLE, BUSY, STOPPING},
    },
    "worker": {
        IDLE: {STARTING, IDLE, BUSY},
        BUSY: {IDLE},
        STOPPING: {IDLE, BUSY},
        STARTING: {STOPPING},
    },
}
_BEFORE_IDLE, _BEFORE_BUSY = TRANSITIONS["worker"][IDLE], TRANSITIONS["worker"][BUSY]


class ExitRecord(NamedTuple):
    """How a worker ended, and the highest ticket that its slot had begun by then."""

    exit_code: int
    last_started: int


# Callers


def find_free(table: Table, start: int = 0, end: int = SLOTS) -> int:
    """The first idle slot in that range that nobody has claimed, or -1."""
    slot = table.find_idle(start, end)
    while slot >= 0 and table.claimed[slot] == table.ticket[slot]:
        slot = table.find_idle(slot + 1, end)
    return slot


def claim(table: Table, slot: int) -> int:
    """Returns the ticket, or 0 if the slot is not free."""
    ticket = table.ticket[slot]
    if table.claimed[slot] == ticket:
        return 0
    try:
        table.lock(byte := ticket * SLOTS + slot)
    except LOCKED:
        return 0
    try:
        if table.state[slot] == IDLE and table.claimed[slot] != ticket == table.ticket[slot]:
            table.claimed[slot] = ticket
            return ticket
        return 0
    finally:
        table.unlock(byte)


def claim_any(table: Table, start: int) -> tuple[int, int] | None:
    """Claim the first free slot from `start` on, wrapping round: (slot, ticket)."""
    for low, high in ((start, SLOTS), (0, start)):
        while (slot := find_free(table, low, high)) >= 0:
            if ticket := claim(table, slot):
                return slot, ticket
            low = slot + 1
    return None


def extend_claim(table: Table, slot: int, until: float) -> None:
    """The claimant has a large call to copy, and is not stalled before that time."""
    table.writing_until[slot] = until


def is_passed_over(table: Table, slot: int, ticket: int) -> bool:
    """Whether the slot has moved on, and the call with this ticket is not the last that began.

    Then that call has had its reply already, or will never run.
    """
    return table.ticket[slot] != ticket and table.started[slot] != ticket


def idle_tickets(table: Table) -> set[tuple[int, int]]:
    found, slot = set(), -1
    while (slot := table.find_idle(slot + 1, SLOTS)) >= 0:
        found.add((slot, table.ticket[slot]))
    return found


def take_entry(table: Table, entry: int, pid: int) -> None:
    publish_nobody_waiting(table, entry)
    table.entry_pid[entry] = pid


def publish_waiting(table: Table, entry: int, count: int, oldest: float) -> None:
    table.oldest[entry] = oldest
    table.queued[entry] = count
    table.waiting[entry] = 1


def publish_nobody_waiting(table: Table, entry: int) -> None:
    table.queued[entry] = table.waiting[entry] = 0


def count_refusal(table: Table, entry: int, now: float) -> None:
    table.refused[entry] += 1
    table.refused_at[0] = now


def find_exit(table: Table, incarnation: int) -> ExitRecord | None:
    exits = table.exits[0]
    for number in reversed(range(max(0, exits - EXIT_RECORDS), exits)):
        at = number % EXIT_RECORDS
        if table.exit_incarnation[at] == incarnation:
            found = ExitRecord(table.exit_code[at], table.exit_started[at])
            # The supervisor may have written over it meanwhile.
            return found if table.exit_incarnation[at] == incarnation else None
    return None


# Anyone


def is_idle_and_due(table: Table, slot: int, now: float) -> bool:
    """Whether the slot is idle, and no claimant is still copying a large call."""
    return table.state[slot] == IDLE and table.writing_until[slot] < now


def stalled_claim(table: Table, slot: int, now: float) -> int:
    """The ticket of a claim whose call should have begun if it has been sent, or 0."""
    ticket = table.ticket[slot]
    return ticket if table.claimed[slot] == ticket and is_idle_and_due(table, slot, now) else 0


def pass_over(table: Table, entry: int) -> None:
    """Let others go first. That process is back in line when it next publishes its callers."""
    table.waiting[entry] = 0


def ask_to_retire(table: Table, slot: int) -> None:
    """The worker leaves after its call. An idle one must be woken to see it."""
    table.retire[slot] = 1


def resize(table: Table, workers: int) -> None:
    table.size[0] = workers


def grow(table: Table, workers: int) -> None:
    """For the supervisor."""
    table.grown[0] = workers


class _Writer:
    """A process that may change one slot's state."""

    def __init__(self, table: Table, slot: int, role: str) -> None:
        self._table = table
        self._slot = slot
        self._allowed = TRANSITIONS[role]

    def set_pid(self, pid: int) -> None:
        """Both do this after the fork, since either may run first."""
        self._table.pid[self._slot] = pid

    def _move(self, state: int, now: float, due: float) -> None:
        table, slot = self._table, self._slot
        assert table.state[slot] in self._allowed[state], (slot, table.state[slot], state)
        table.due[slot] = due
        table.since[slot] = now
        table.state[slot] = state


class WorkerSlot(_Writer):
    """What a worker may do to its own slot."""

    def __init__(self, table: Table, slot: int) -> None:
        super().__init__(table, slot, "worker")

    def free(self, reserved: bool = False) -> int:
        """Void any claim, and return the new ticket. If `reserved`, it is claimed already."""
        table, slot = self._table, self._slot
        assert table.state[slot] in _BEFORE_IDLE
        ticket = table.ticket[slot] + 1
        if reserved:
            table.claimed[slot] = ticket
        table.ticket[slot] = ticket
        table.due[slot] = table.since[slot] = 0.0
        table.state[slot] = IDLE
        return ticket

    def begin(self, ticket: int, now: float, due: float) -> None:
        """Only for the slot's present ticket. A call that bears another must be turned away."""
        table, slot = self._table, self._slot
        assert table.state[slot] in _BEFORE_BUSY
        table.due[slot] = due
        table.since[slot] = now
        table.state[slot] = BUSY
        table.started[slot] = ticket

    def move_due(self, due: float) -> None:
        self._table.due[self._slot] = due

    def begin_stop(self, now: float, due: float) -> None:
        self._move(STOPPING, now, due)

    def begin_rebuild(self, now: float, due: float) -> None:
        self._move(STARTING, now, due)


class SupervisorSlot(_Writer):
    """What the supervisor may do to a slot."""

    def __init__(self, table: Table, slot: int) -> None:
        super().__init__(table, slot, "supervisor")

    def begin_start(self, now: float, due: float) -> None:
        """Before the fork."""
        table, slot = self._table, self._slot
        table.pid[slot] = table.retire[slot] = 0
        table.incarnation[slot] = (table.incarnation[slot] or slot) + SLOTS
        self._move(STARTING, now, due)

    def record_exit(self, exit_code: int) -> None:
        """Only when the worker is dead, or could not be forked."""
        table, slot = self._table, self._slot
        self._move(EMPTY, 0.0, 0.0)
        table.ticket[slot] += 1
        at = table.exits[0] % EXIT_RECORDS
        table.exit_incarnation[at] = 0
        table.exit_code[at] = exit_code
        table.exit_started[at] = table.started[slot]
        table.exit_incarnation[at] = table.incarnation[slot]
        table.exits[0] += 1
