"""A pool's shared table: a row for each worker, and a seat for each calling process.

A row carries a *ticket*, which changes each time the row becomes free. To claim a row is to copy
its ticket to ``claimed``, under a lock on a byte that belongs to that one ticket. The worker runs a
call only if it bears the current ticket, and turns any other away unstarted. So a claim can always
be taken back by changing the ticket, and a process that dies or freezes at any point, even inside
the lock, holds nothing that the next ticket needs.

Every cell is one aligned word, written in one store, so that readers need no lock.
"""

import enum
import errno
import mmap
import os
from bisect import bisect_left
from collections.abc import Iterator
from fcntl import LOCK_EX, LOCK_NB, LOCK_UN, lockf
from typing import Any, NamedTuple

from .._core.errors import PoolUnavailable
from .._core.settings import MAX_WORKERS as ROWS
from .._os import native

SEATS = 1024
# Upper bounds in seconds, from 100 µs to 50 s.
BUCKETS = tuple(float(f"{step}e{power}") for power in range(-4, 2) for step in (1, 2.5, 5))
_BINS = len(BUCKETS) + 1
_ACTION_BYTES = 128
_OBITUARIES = 512
_MAGIC = int.from_bytes(b"gsyinv01", "little")
_TRY_LOCK = LOCK_EX | LOCK_NB


class State(enum.IntEnum):
    EMPTY = 0
    STARTING = 1
    IDLE = 2
    BUSY = 3
    STOPPING = 4


IDLE, BUSY = int(State.IDLE), int(State.BUSY)
_IDLE_BYTE = bytes([IDLE])

# `state` and `waiting` come first, at known offsets, so that mmap.find can search them.
_COLUMNS = (
    ("state", "B", ROWS),
    ("waiting", "B", SEATS),
    ("retire", "B", ROWS),
    ("_action", "B", ROWS * _ACTION_BYTES),
    *((name, "q", 1) for name in ("_magic", "size", "supervisor", "_deaths")),
    *((name, "q", ROWS) for name in ("pid", "ticket", "claimed", "started", "_action_length")),
    *((name, "q", ROWS) for name in ("calls", "ok", "errors", "timeouts", "lost", "restarts")),
    *((name, "d", ROWS) for name in ("since", "due", "writing_until", "wait_sum", "run_sum")),
    *((name, "q", ROWS * _BINS) for name in ("_wait_bins", "_run_bins")),
    *((name, "q", SEATS) for name in ("seat_pid", "queued", "refused")),
    ("oldest", "d", SEATS),
    *((name, "q", _OBITUARIES) for name in ("_dead_pid", "_dead_code", "_dead_started")),
)
_WIDTH = {"B": 1, "q": 8, "d": 8}
_SIZE = sum(_WIDTH[code] * count for _, code, count in _COLUMNS)


class ExitRecord(NamedTuple):
    exit_code: int
    last_started: int


class Table:
    # Of the pool, in cell 0: the wanted number of workers, and the supervisor's pid.
    size: memoryview
    supervisor: memoryview
    # Of each row.
    state: memoryview
    pid: memoryview
    retire: memoryview  # set by the supervisor: take no further call
    ticket: memoryview
    claimed: memoryview
    started: memoryview  # the highest ticket that began to run
    since: "memoryview[float]"
    due: "memoryview[float]"  # when the supervisor kills the worker, or 0
    writing_until: "memoryview[float]"  # the claimant is copying a large call
    calls: memoryview
    ok: memoryview
    errors: memoryview
    timeouts: memoryview
    lost: memoryview
    restarts: memoryview
    wait_sum: "memoryview[float]"
    run_sum: "memoryview[float]"
    # Of each seat.
    seat_pid: memoryview
    waiting: memoryview  # 1: other processes give way to this one's oldest caller
    oldest: "memoryview[float]"
    queued: memoryview
    refused: memoryview

    _magic: memoryview
    _action: memoryview
    _action_length: memoryview
    _wait_bins: memoryview
    _run_bins: memoryview
    _deaths: memoryview
    _dead_pid: memoryview
    _dead_code: memoryview
    _dead_started: memoryview
    _fd = -1

    def __init__(self, path: str, *, writable: bool = True, create: bool = False) -> None:
        flags = (os.O_RDWR if writable else os.O_RDONLY) | (os.O_CREAT if create else 0)
        self._fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        fresh = create and os.fstat(self._fd).st_size == 0
        # Real zeros: a store into a sparse file on a full disk would be a SIGBUS.
        if fresh and os.write(self._fd, bytes(_SIZE)) < _SIZE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
        if os.fstat(self._fd).st_size == _SIZE:
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            self._map = mmap.mmap(self._fd, _SIZE, access=access)
            whole: Any = memoryview(self._map)
            offset = 0
            for name, code, count in _COLUMNS:
                end = offset + _WIDTH[code] * count
                setattr(self, name, whole[offset:end].cast(code))
                offset = end
            if fresh:
                self._magic[0] = _MAGIC
            if self._magic[0] == _MAGIC:
                return
        raise PoolUnavailable(
            f"{path} was written by another version of gsyncinvoke. Restart the server."
        )

    def __del__(self, close: Any = native.close) -> None:
        if self._fd >= 0:
            close(self._fd)

    # Callers

    def find_free(self, start: int = 0, end: int = ROWS) -> int:
        """The first idle row in that range that nobody has claimed, or -1."""
        row = self._map.find(_IDLE_BYTE, start, end)
        while row >= 0 and self.claimed[row] == self.ticket[row]:
            row = self._map.find(_IDLE_BYTE, row + 1, end)
        return row

    def claim(self, start: int) -> tuple[int, int] | None:
        """Claim the first free row from `start` on, wrapping round: (row, ticket).

        The lock belongs to the process, so threads must take turns at this.
        """
        for low, high in ((start, ROWS), (0, start)):
            while (row := self.find_free(low, high)) >= 0:
                low = row + 1
                ticket = self.ticket[row]
                byte = ticket * ROWS + row
                try:
                    lockf(self._fd, _TRY_LOCK, 1, byte)
                except (BlockingIOError, PermissionError):
                    continue
                try:
                    if self.state[row] == IDLE and self.claimed[row] != ticket == self.ticket[row]:
                        self.claimed[row] = ticket
                        return row, ticket
                finally:
                    lockf(self._fd, LOCK_UN, 1, byte)
        return None

    def revoke(self, row: int) -> None:
        self.ticket[row] += 1

    def idle_tickets(self) -> set[tuple[int, int]]:
        return {(row, self.ticket[row]) for row in self._search(_IDLE_BYTE, 0, ROWS)}

    def has_live_worker(self) -> bool:
        states = bytes(self.state)
        return IDLE in states or BUSY in states

    def anyone_waiting(self) -> bool:
        return self._map.find(b"\1", ROWS, ROWS + SEATS) >= 0

    def waiting_seats(self) -> Iterator[int]:
        return self._search(b"\1", ROWS, SEATS)

    def first_in_line(self) -> int:
        """The seat with the oldest waiting caller, or -1."""
        find, oldest = self._map.find, self.oldest
        first = at = find(b"\1", ROWS, ROWS + SEATS)
        if first < 0:
            return -1
        while (at := find(b"\1", at + 1, ROWS + SEATS)) >= 0:
            if oldest[at - ROWS] < oldest[first - ROWS]:
                first = at
        return first - ROWS

    def _search(self, byte: bytes, offset: int, count: int) -> Iterator[int]:
        at = offset - 1
        while (at := self._map.find(byte, at + 1, offset + count)) >= 0:
            yield at - offset

    # Workers

    def hold(self, row: int, state: State, now: float, due: float) -> None:
        """Keep callers off a row while its worker starts or stops."""
        self.due[row] = due
        self.since[row] = now
        self.state[row] = state

    def free(self, row: int) -> int:
        """Returns the new ticket."""
        self.due[row] = 0.0
        ticket = self.ticket[row] = self.ticket[row] + 1
        self.state[row] = IDLE
        return ticket

    def begin(self, row: int, ticket: int, now: float, due: float) -> bool:
        """Start the call that bears `ticket`, unless its claim was taken back."""
        if ticket != self.ticket[row]:
            return False
        self._action_length[row] = 0
        self.since[row] = now
        self.due[row] = due
        self.state[row] = BUSY
        if ticket > self.started[row]:
            self.started[row] = ticket
        self.calls[row] += 1
        return True

    def set_action(self, row: int, action: str) -> None:
        name = action.encode(errors="replace")[:_ACTION_BYTES]
        self._action[row * _ACTION_BYTES : row * _ACTION_BYTES + len(name)] = name
        self._action_length[row] = len(name)

    def record_times(self, row: int, waited: float, ran: float) -> None:
        self.wait_sum[row] += waited
        self.run_sum[row] += ran
        self._wait_bins[row * _BINS + bisect_left(BUCKETS, waited)] += 1
        self._run_bins[row * _BINS + bisect_left(BUCKETS, ran)] += 1

    # The supervisor

    def bury(self, row: int, exit_code: int) -> None:
        self.state[row] = State.EMPTY
        self.due[row] = 0.0
        self.revoke(row)
        at = self._deaths[0] % _OBITUARIES
        self._dead_pid[at] = 0
        self._dead_code[at] = exit_code
        self._dead_started[at] = self.started[row]
        self._dead_pid[at] = self.pid[row]
        self._deaths[0] += 1

    # Readers

    def obituary(self, pid: int) -> ExitRecord | None:
        deaths = self._deaths[0]
        for number in reversed(range(max(0, deaths - _OBITUARIES), deaths)):
            at = number % _OBITUARIES
            found = ExitRecord(self._dead_code[at], self._dead_started[at])
            if self._dead_pid[at] == pid:
                return found
        return None

    def action(self, row: int) -> str:
        name = self._action[row * _ACTION_BYTES :][: self._action_length[row]]
        return bytes(name).decode(errors="replace")

    def histograms(self) -> tuple[list[int], list[int]]:
        """Calls in each of BUCKETS and beyond the last: by wait time, and by run time."""
        waits, runs = (
            [sum(bins[at::_BINS]) for at in range(_BINS)]
            for bins in (self._wait_bins, self._run_bins)
        )
        return waits, runs
