"""A calling process's seat in the table, and the bell by which others wake it."""

import _socket
import contextlib
import os
from fcntl import LOCK_EX, LOCK_NB, lockf

from .._core.errors import PoolUnavailable
from .._os import native
from .._protocol.runtime import Runtime, ring, unix_socket
from .._protocol.table import SEATS, Table


class CallerEntry:
    def __init__(self, runtime: Runtime, number: int, table: Table) -> None:
        self._runtime = runtime
        self._number = number
        self._table = table
        # A file apart from the table: closing any descriptor of a file drops its locks.
        self._lock = os.open(runtime.seats(number), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            self.index = self._lock_one()
            self.bell = unix_socket(_socket.SOCK_DGRAM, runtime.bell(number, self.index))
        except BaseException:
            native.close(self._lock)
            raise
        self.publish(0, 0.0)
        table.seat_pid[self.index] = os.getpid()

    def _lock_one(self) -> int:
        for index in range(SEATS):
            with contextlib.suppress(BlockingIOError, PermissionError):
                lockf(self._lock, LOCK_EX | LOCK_NB, 1, index)
                return index
        raise PoolUnavailable(f"{SEATS} processes call this pool already. Run fewer web workers.")

    def publish(self, queued: int, oldest: float) -> None:
        table, index = self._table, self.index
        if queued:
            table.oldest[index] = oldest
        table.queued[index] = queued
        table.waiting[index] = queued > 0

    def ring(self, seat: int) -> None:
        ring(self.bell, self._runtime.bell(self._number, seat))

    def silence(self) -> None:
        try:
            while True:
                self.bell.recv(1)
        except OSError:
            pass

    def close(self) -> None:
        if self.bell.fileno() >= 0:
            self.bell.close()
            native.close(self._lock)
