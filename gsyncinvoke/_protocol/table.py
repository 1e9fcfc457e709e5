"""The layout of a pool's shared table: a slot for each worker, an entry for each calling process.

Every cell is one aligned word, written in one store, so that readers need no lock. `slots` has
the rules for writing a slot's cells, and `counters` those for its statistics.
"""

import enum
import errno
import mmap
import os
from collections.abc import Callable
from fcntl import LOCK_EX, LOCK_NB, LOCK_UN, lockf
from functools import partial
from typing import Any

from .._core.errors import PoolUnavailable
from .._core.settings import MAX_WORKERS
from .._os import native

SLOTS = MAX_WORKERS
ENTRIES = 1024
EXIT_RECORDS = 512
# Actions that have counters of their own. The last place is for all the others together.
ACTIONS = 64
NAME_BYTES = 128
# Upper bounds in seconds, from 100 µs to 50 s.
BUCKETS = tuple(float(f"{step}e{power}") for power in range(-4, 2) for step in (1, 2.5, 5))
BINS = len(BUCKETS) + 1
_MAGIC = int.from_bytes(b"gsyinv03", "little")
LOCKED = (BlockingIOError, PermissionError)


class State(enum.IntEnum):
    """What a slot's worker is doing."""

    EMPTY = 0
    STARTING = 1
    IDLE = 2
    BUSY = 3
    STOPPING = 4


_IDLE = bytes([State.IDLE])
_WAITING_END = SLOTS + ENTRIES


# Each group has a type, a number of records, and the fields of one record. A call then touches few
# cache lines. `state` and `waiting` come first, so that mmap.find can search them.
_GROUPS = (
    ("B", SLOTS, "state"),
    ("B", ENTRIES, "waiting"),
    *(("B", SLOTS, name) for name in ("retire", "action_length", "action_number")),
    ("B", SLOTS * NAME_BYTES, "action_name"),
    ("B", ACTIONS * NAME_BYTES, "known_name"),
    ("B", ACTIONS, "known_length"),
    ("q", SLOTS, "ticket claimed started pid incarnation writing_until since due"),
    ("q", SLOTS, "calls ok errors timeouts lost restarts wait_sum run_sum"),
    ("q", SLOTS * BINS, "wait_bins run_bins"),
    ("q", SLOTS * ACTIONS, "action_ok action_errors action_timeouts action_seconds"),
    ("q", ENTRIES, "entry_pid queued refused oldest"),
    ("q", EXIT_RECORDS, "exit_incarnation exit_code exit_started"),
    ("q", 1, "magic size grown exits refused_at"),
)
_FLOATS = {"writing_until", "since", "due", "oldest", "refused_at"}
_FLOATS |= {"wait_sum", "run_sum", "action_seconds"}
_FIELDS = [name for _, _, names in _GROUPS for name in names.split()]
_WIDTH = {"B": 1, "q": 8}
_SIZE = sum(_WIDTH[code] * count * len(names.split()) for code, count, names in _GROUPS)


class Table:
    """One process's mapping of the table. Each field is an attribute, indexed by record."""

    # Of the pool, in cell 0.
    magic: memoryview
    size: memoryview  # the wanted number of workers
    grown: memoryview  # the number that the supervisor has grown it to, if that is more
    exits: memoryview  # how many exit records have been written
    refused_at: "memoryview[float]"  # when a caller last got PoolBusy, or 0
    # Of each slot.
    state: memoryview
    pid: memoryview
    incarnation: memoryview  # names one worker of this pool for ever, as a pid does not
    retire: memoryview  # 1: the worker must take no further call
    ticket: memoryview
    claimed: memoryview
    started: memoryview  # the highest ticket that began to run
    since: "memoryview[float]"
    due: "memoryview[float]"  # when the supervisor kills the worker, or 0
    writing_until: "memoryview[float]"  # the claimant is copying a large call
    action_name: memoryview
    action_length: memoryview
    action_number: memoryview
    calls: memoryview
    ok: memoryview
    errors: memoryview
    timeouts: memoryview
    lost: memoryview
    restarts: memoryview
    wait_sum: "memoryview[float]"
    run_sum: "memoryview[float]"
    wait_bins: memoryview
    run_bins: memoryview
    # Of each action, and of each action in each slot.
    known_name: memoryview
    known_length: memoryview
    action_ok: memoryview
    action_errors: memoryview
    action_timeouts: memoryview
    action_seconds: "memoryview[float]"
    # Of each entry.
    entry_pid: memoryview
    waiting: memoryview  # 1: other processes give way to this one's oldest caller
    oldest: "memoryview[float]"
    queued: memoryview
    refused: memoryview
    # Of each exit record.
    exit_incarnation: memoryview
    exit_code: memoryview
    exit_started: memoryview

    # The first idle slot from one number up to another, or -1.
    find_idle: Callable[[int, int], int]
    # Above -1 if any process has a caller that waits.
    find_waiting: Callable[[], int]
    # On one byte's number. `lock` raises one of LOCKED in place of waiting. A lock belongs to the
    # process, so its threads must take turns.
    lock: Callable[[int], None]
    unlock: Callable[[int], None]

    __slots__ = ("_fd", "_find", "_map", "find_idle", "find_waiting", "lock", "unlock", *_FIELDS)

    def __init__(self, path: str, *, writable: bool = True, create: bool = False) -> None:
        self._fd = -1
        flags = (os.O_RDWR if writable else os.O_RDONLY) | (os.O_CREAT if create else 0)
        self._fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        fresh = create and os.fstat(self._fd).st_size == 0
        # Real zeros: a store into a sparse file on a full disk would be a SIGBUS.
        if fresh and os.write(self._fd, bytes(_SIZE)) < _SIZE:
            os.ftruncate(self._fd, 0)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
        if os.fstat(self._fd).st_size == _SIZE:
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            self._map = mmap.mmap(self._fd, _SIZE, access=access)
            self.find_idle = partial(self._map.find, _IDLE)
            self._find = partial(self._map.find, b"\1")
            self.find_waiting = partial(self._find, SLOTS, _WAITING_END)
            self.lock = partial(lockf, self._fd, LOCK_EX | LOCK_NB, 1)
            self.unlock = partial(lockf, self._fd, LOCK_UN, 1)
            whole: Any = memoryview(self._map)
            offset = 0
            for code, count, names in _GROUPS:
                width = len(fields := names.split())
                end = offset + _WIDTH[code] * count * width
                for at, name in enumerate(fields):
                    cells = whole[offset:end].cast("d" if name in _FLOATS else code)
                    setattr(self, name, cells[at::width])
                offset = end
            if fresh:
                self.magic[0] = _MAGIC
            if self.magic[0] == _MAGIC:
                return
        raise PoolUnavailable(
            f"{path} was written by another version of gsyncinvoke. Restart the server."
        )

    def __del__(self, close: Any = native.close) -> None:
        if self._fd >= 0:
            close(self._fd)

    def current_size(self) -> int:
        return max(self.size[0], self.grown[0])

    def has_live_worker(self) -> bool:
        states = bytes(self.state)
        return State.IDLE in states or State.BUSY in states

    def waiting_entries(self) -> list[int]:
        found, at = [], SLOTS - 1
        while (at := self._find(at + 1, _WAITING_END)) >= 0:
            found.append(at - SLOTS)
        return found

    def first_waiting(self) -> int:
        """The entry with the oldest waiting caller, or -1."""
        if (first := self.find_waiting()) < 0:
            return -1
        oldest, at = self.oldest, first
        while (at := self._find(at + 1, _WAITING_END)) >= 0:
            if oldest[at - SLOTS] < oldest[first - SLOTS]:
                first = at
        return first - SLOTS
