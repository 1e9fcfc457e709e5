"""A calling process's entry in the table, and the socket by which others wake it."""

import _socket
import contextlib
import os
from fcntl import LOCK_EX, LOCK_NB, lockf

from .._core.errors import PoolUnavailable
from .._os import native
from .._protocol import slots
from .._protocol.runtime import Runtime, unix_socket, wake
from .._protocol.table import ENTRIES, Table


class CallerEntry:
    """Held by a lock, which the kernel gives up when the process dies."""

    def __init__(self, runtime: Runtime, number: int, table: Table) -> None:
        self._runtime = runtime
        self._number = number
        # A file apart from the table: closing any descriptor of a file drops its locks.
        self._lock = os.open(runtime.entries(number), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            self.index = self._lock_one()
            address = runtime.caller_wakeup(number, self.index)
            self.wakeup_socket = unix_socket(_socket.SOCK_DGRAM, address)
        except BaseException:
            native.close(self._lock)
            raise
        slots.take_entry(table, self.index, os.getpid())

    def _lock_one(self) -> int:
        for index in range(ENTRIES):
            with contextlib.suppress(BlockingIOError, PermissionError):
                lockf(self._lock, LOCK_EX | LOCK_NB, 1, index)
                return index
        raise PoolUnavailable(f"{ENTRIES} processes call this pool already. Run fewer web workers.")

    def wake_caller(self, entry: int) -> None:
        wake(self.wakeup_socket, self._runtime.caller_wakeup(self._number, entry))

    def wake_worker(self, slot: int) -> None:
        wake(self.wakeup_socket, self._runtime.worker_wakeup(self._number, slot))

    def release(self) -> None:
        """Never late: closing the file would also drop the lock of this process's next entry."""
        if self._lock >= 0:
            native.close(self._lock)
            self._lock = -1

    def close(self) -> None:
        self.wakeup_socket.close()
        self.release()
