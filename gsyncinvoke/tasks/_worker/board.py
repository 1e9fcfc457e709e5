"""What a worker and its runner show each other in the middle of a call, and `current_job`."""

import contextlib
import functools
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import Protocol

from ..._core.errors import ConfigError
from ..._os import native
from ..._worker import leftovers

# Of a call's items: how many have ended, how many may start, and how many may have started. Then
# whether more may be marked, and which of those that the call carries was marked last.
_POSITION, _MARKED, _STARTED, _IS_OPEN, _CHOSEN = range(5)
_LENGTH, _REPORTER, _DONE, _TOTAL, _CANCELLED = range(5, 10)
_CELLS = 10 * 8
_SIZE = 2**16


class Board:
    """One slot's part of a file that both map. A byte on a pipe tells the other side to look."""

    def __init__(self, memory: memoryview, to_runner: int, to_worker: int) -> None:
        self._cells = memory[:_CELLS].cast("q")
        self._results = memory[_CELLS:_SIZE]
        #: All of a pool's boards share this pipe.
        self.to_runner = to_runner
        self._to_worker = to_worker

    # For the worker.

    def begin(self, position: int, until: float) -> int | None:
        """Which of the call's items to start, after so many. A mark is awaited until that time."""
        cells = self._cells
        cells[_POSITION] = position
        if position == cells[_MARKED] and cells[_IS_OPEN]:
            _wake(self.to_runner)
        # In this order, because the runner marks the last item before it closes the group.
        while cells[_IS_OPEN] and position == cells[_MARKED]:
            if not await_byte(self._to_worker, until - monotonic()):
                break
        if position == cells[_MARKED]:
            return None
        # Before the clock is read. So after `until`, no item past the one shown can start.
        cells[_STARTED] = position + 1
        if not position:
            return 0
        return (cells[_CHOSEN] or position) if monotonic() <= until else None

    def add_result(self, result: str) -> bool:
        """Returns False if there is no room."""
        line, start = f"{result}\n".encode(), self._cells[_LENGTH]
        if (end := start + len(line)) > len(self._results):
            return False
        self._results[start:end], self._cells[_LENGTH] = line, end
        return True

    def report(self, job_id: int, done: int, total: int) -> None:
        self._cells[_DONE], self._cells[_TOTAL], self._cells[_REPORTER] = done, total, job_id

    def is_cancelled(self, job_id: int) -> bool:
        return self._cells[_CANCELLED] == job_id

    # For the runner.

    def clear(self, marked: int, is_open: bool) -> None:
        """For a new call, whose first so many items may start."""
        cells = self._cells
        cells[_POSITION] = cells[_CHOSEN] = cells[_LENGTH] = cells[_REPORTER] = 0
        cells[_MARKED], cells[_STARTED], cells[_IS_OPEN] = marked, 1, is_open

    def awaits_mark(self) -> bool:
        cells = self._cells
        return bool(cells[_IS_OPEN]) and cells[_POSITION] == cells[_MARKED]

    def allow(self, chosen: int) -> None:
        self._cells[_CHOSEN] = chosen
        self._cells[_MARKED] += 1
        _wake(self._to_worker)

    def close_group(self) -> None:
        """No further item of this call will be marked."""
        self._cells[_IS_OPEN] = 0
        _wake(self._to_worker)

    def started(self) -> int:
        return self._cells[_STARTED]

    def results(self) -> list[str]:
        """Of a group's items before the one that the worker is at."""
        position = self._cells[_POSITION]
        return str(self._results[: self._cells[_LENGTH]], "ascii").split("\n")[:position]

    def progress(self) -> tuple[int, tuple[int, int]] | None:
        """The id of the job that has reported in this call, and what it reported."""
        job_id = self._cells[_REPORTER]
        return (job_id, (self._cells[_DONE], self._cells[_TOTAL])) if job_id else None

    def cancel(self, job_id: int) -> None:
        self._cells[_CANCELLED] = job_id


def _wake(pipe: int) -> None:
    with contextlib.suppress(BlockingIOError):
        os.write(pipe, b"!")


def await_byte(pipe: int, seconds: float) -> bool:
    """Returns whether any came. It empties the pipe, of which this process is the only reader."""
    return native.wait_readable(pipe, seconds) and bool(os.read(pipe, 4096))


@contextlib.contextmanager
def create_boards(path: str, count: int) -> Iterator[list[Board]]:
    with open(path, "wb") as file:
        # Real zeros: a store into a sparse file on a full disk would be a SIGBUS.
        file.write(bytes(count * _SIZE))
    with contextlib.ExitStack() as stack:

        def create_pipe(name: object) -> int:
            os.mkfifo(f"{path}.{name}")
            stack.callback(os.close, fd := _open_pipe(f"{path}.{name}"))
            return fd

        memory, to_runner = _map(path), create_pipe("runner")
        yield [Board(memory[n * _SIZE :], to_runner, create_pipe(n)) for n in range(count)]


@functools.lru_cache(maxsize=1)
def open_board(path: str, slot: int) -> Board:
    pipes = f"{path}.runner", f"{path}.{slot}"
    # Its descriptors must not make a worker unclean after a timeout.
    leftovers.own_paths.extend((path, *pipes))
    return Board(_map(path)[slot * _SIZE :], *map(_open_pipe, pipes))


def _map(path: str) -> memoryview:
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0))


def _open_pipe(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


class JobLink(Protocol):
    """A job's way to its row."""

    def report(self, job_id: int, done: int, total: int) -> None: ...
    def is_cancelled(self, job_id: int) -> bool: ...


@dataclass(slots=True)
class CurrentJob:
    """The job that is running. ``try_number`` counts from 1."""

    id: int
    name: str
    owner: str | None
    try_number: int
    is_last_try: bool
    _link: JobLink = field(repr=False)

    def progress(self, done: int, total: int) -> None:
        """Show how far the job has come, in ``TaskInfo.progress``, within a second."""
        try:
            numbers = int(done), int(total)
            if not 0 <= min(numbers) <= max(numbers) < 2**63:
                raise ValueError
        except (OverflowError, TypeError, ValueError):
            raise ConfigError(
                f"progress() got {done!r:.40} and {total!r:.40}. Pass two numbers of 0 or more."
            ) from None
        self._link.report(self.id, *numbers)

    def is_cancelled(self) -> bool:
        """True within a second after the job has been cancelled."""
        return self._link.is_cancelled(self.id)


# Not a context variable, so that the job's own threads and greenlets see it too.
running: list[CurrentJob] = []


def current_job() -> CurrentJob | None:
    """The job that this process is running, or None."""
    return running[-1] if running else None
