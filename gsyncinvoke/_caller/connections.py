"""A process's kept connections to the workers of one pool."""

import _socket
from typing import Any

from .._core.errors import PoolUnavailable
from .._protocol.frames import Channel
from .._protocol.runtime import TEMP_DIR_REMEDY, Runtime, unix_socket

# A row is free before its reply is read, so a process can have several exchanges open on it.
_SPARES = 4


class Connection(Channel):
    def __init__(self, sock: _socket.socket, directory: str, row: int, pid: int) -> None:
        super().__init__(sock, directory)
        self.row = row
        self.pid = pid
        self.is_spent = False
        self.hub: Any = None
        self.watcher: Any = None

    def unwatch(self) -> None:
        if self.watcher is not None:
            self.watcher.close()
        self.hub = self.watcher = None


class Connections:
    """Each step here is atomic under the GIL, so a finalizer may call `drop`."""

    def __init__(self, runtime: Runtime, number: int) -> None:
        self._runtime = runtime
        self._number = number
        self._spare: dict[int, list[Connection]] = {}
        self._open: set[Connection] = set()
        self._closed = False

    def take(self, row: int, pid: int) -> Connection:
        spare = self._spare.get(row)
        while spare:
            connection = spare.pop()
            if connection.pid == pid:
                return connection
            self.drop(connection)
        self._open.add(connection := self.connect(row, pid))
        return connection

    def connect(self, row: int, pid: int) -> Connection:
        sock = unix_socket(_socket.SOCK_STREAM)
        try:
            sock.connect(self._runtime.worker(self._number, row))
            return Connection(sock, self._runtime.path, row, pid)
        except BaseException:
            sock.close()
            raise

    def keep(self, connection: Connection) -> None:
        spare = self._spare.setdefault(connection.row, [])
        if self._closed or connection.is_spent or len(spare) >= _SPARES:
            self.drop(connection)
        else:
            spare.append(connection)

    def drop(self, connection: Connection) -> None:
        self._open.discard(connection)
        connection.unwatch()
        connection.close()

    def close(self, *, in_use_too: bool) -> None:
        self._closed = True
        spares, self._spare = self._spare, {}
        unused = [connection for spare in spares.values() for connection in spare]
        for connection in list(self._open) if in_use_too else unused:
            self.drop(connection)


def unreachable(name: str, directory: str, error: OSError) -> PoolUnavailable:
    if isinstance(error, FileNotFoundError):
        return PoolUnavailable(
            f"Pool {name!r} is not running: it has stopped, or something cleaned {directory}. "
            f"Restart or reload the server. {TEMP_DIR_REMEDY}"
        )
    return PoolUnavailable(f"Pool {name!r} cannot be reached in {directory}: {error}.")
