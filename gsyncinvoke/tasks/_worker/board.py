"""What a worker and its runner show each other in the middle of a call, and `current_job`."""

import functools
import mmap
import os
from dataclasses import dataclass, field
from typing import Protocol

from ..._core.errors import ConfigError
from ..._worker import leftovers

_POSITION, _LENGTH, _REPORTER, _DONE, _TOTAL, _CANCELLED = range(6)
_CELLS = 6 * 8
_SIZE = 2**16


class Board:
    """One slot's part of a file that both map."""

    def __init__(self, memory: memoryview) -> None:
        self._cells = memory[:_CELLS].cast("q")
        self._results = memory[_CELLS:_SIZE]

    # For the worker.

    def begin(self, position: int) -> None:
        self._cells[_POSITION] = position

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

    def clear(self) -> None:
        self._cells[_POSITION] = self._cells[_LENGTH] = self._cells[_REPORTER] = 0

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


def create_boards(path: str, count: int) -> list[Board]:
    with open(path, "wb") as file:
        # Real zeros: a store into a sparse file on a full disk would be a SIGBUS.
        file.write(bytes(count * _SIZE))
    return open_boards(path)


@functools.lru_cache(maxsize=1)
def open_boards(path: str) -> list[Board]:
    # The mapping keeps a descriptor, which must not make a worker unclean after a timeout.
    leftovers.own_paths.append(path)
    with open(path, "r+b") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0))
    return [Board(memory[at:]) for at in range(0, os.path.getsize(path), _SIZE)]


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
