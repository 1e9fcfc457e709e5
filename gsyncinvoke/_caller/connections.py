"""A process's kept connections to the workers of one pool."""

import _socket
import resource
from collections import defaultdict
from typing import Any

from .._core import context
from .._core.errors import PoolUnavailable
from .._protocol.frames import REPLIES, Channel
from .._protocol.runtime import TEMP_DIR_REMEDY, Runtime, unix_socket
from .._protocol.table import Table

# A slot is free before its reply is read, so a process can have many replies to read from it.
_SPARES = 8
# The connections of all pools together are kept within this share of `ulimit -n`.
_SHARE_OF_DESCRIPTORS = 0.3
# A pool may keep this many whatever the other pools hold.
_ALWAYS_KEPT = 4
# A connection that is unused for one whole interval is closed.
_SWEEP_INTERVAL = 5.0

_all_open: set["Connection"] = set()
# A shared buffer and its mapping take two more descriptors.
_with_buffer: set["Connection"] = set()


class Connection(Channel):
    """A caller's channel to one incarnation of a slot."""

    def __init__(self, sock: _socket.socket, directory: str, slot: int, incarnation: int) -> None:
        super().__init__(sock, directory, REPLIES)
        self.slot = slot
        self.incarnation = incarnation
        self.was_used = True
        # gevent's watcher for it, and the hub that it belongs to.
        self.hub: Any = None
        self.watcher: Any = None

    def watch_in(self, hub: Any) -> None:
        self.unwatch()
        self.hub, self.watcher = hub, hub.loop.io(self.fd, 1)

    def unwatch(self) -> None:
        # A hub has no loop once its thread has destroyed it.
        if self.watcher is not None and self.hub.loop is not None:
            self.watcher.close()
        self.hub = self.watcher = None


class Connections:
    """One process's connections to one pool.

    Only one thread may be in `take` at a time. Every other step is atomic under the GIL, so a
    finalizer may call `drop`.
    """

    def __init__(self, runtime: Runtime, number: int, table: Table) -> None:
        self._runtime = runtime
        self._number = number
        self._table = table
        self._spare: defaultdict[int, list[Connection]] = defaultdict(list)
        self._open: set[Connection] = set()
        self._most_spares = _SPARES
        self._sweep_at = 0.0
        self._exits_at_sweep = 0
        self._descriptor_budget = 0.0

    def take(self, slot: int, now: float) -> Connection:
        """Call it after the claim: the incarnation must not be older than the ticket."""
        if now > self._sweep_at or self._table.exits[0] != self._exits_at_sweep:
            self._sweep(now)
        spare = self._spare[slot]
        while spare:
            connection = spare.pop()
            if connection.incarnation == self._table.incarnation[slot]:
                connection.was_used = True
                return connection
            self.drop(connection)
        return self.connect(slot)

    def connect(self, slot: int) -> Connection:
        incarnation = self._table.incarnation[slot]
        sock = unix_socket(_socket.SOCK_STREAM)
        try:
            sock.connect(self._runtime.worker(self._number, slot))
            connection = Connection(sock, self._runtime.path, slot, incarnation)
        except BaseException:
            sock.close()
            raise
        self._open.add(connection)
        _all_open.add(connection)
        return connection

    def keep(self, connection: Connection) -> None:
        if connection.buffer is not None:
            _with_buffer.add(connection)
        spare = self._spare[connection.slot]
        if len(spare) < self._most_spares and (
            len(self._open) <= _ALWAYS_KEPT
            or len(_all_open) + 2 * len(_with_buffer) <= self._descriptor_budget
        ):
            spare.append(connection)
        else:
            self.drop(connection)

    def drop(self, connection: Connection) -> None:
        for group in (self._open, _all_open, _with_buffer):
            group.discard(connection)
        connection.unwatch()
        connection.close()

    def close(self, *, in_use_too: bool) -> None:
        self._most_spares = 0
        spares, self._spare = self._spare, defaultdict(list)
        unused = [connection for spare in spares.values() for connection in spare]
        for connection in list(self._open) if in_use_too else unused:
            self.drop(connection)

    def _sweep(self, now: float) -> None:
        """Close the connections to workers that have gone, and those that a burst has left."""
        table, is_due = self._table, now > self._sweep_at
        self._exits_at_sweep = table.exits[0]
        if is_due:
            self._sweep_at = now + _SWEEP_INTERVAL
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            self._descriptor_budget = (limit if limit > 0 else 2**20) * _SHARE_OF_DESCRIPTORS
        for slot, spare in list(self._spare.items()):
            for connection in list(spare):
                is_live = table.state[slot] and connection.incarnation == table.incarnation[slot]
                if not is_live or (is_due and not connection.was_used):
                    spare.remove(connection)
                    self.drop(connection)
                elif is_due:
                    connection.was_used = False


def stopped(name: str) -> PoolUnavailable:
    if _is_connected():
        return PoolUnavailable(
            f"Pool {name!r} is not running, because its server is down. Calls will work again "
            "once the server has started."
        )
    return PoolUnavailable(f"Pool {name!r} has stopped. Start its server again.")


def _is_connected() -> bool:
    """Whether this process is inside `connect`."""
    return any(binding.successor is not None for binding in context.bindings())


def unreachable(name: str, directory: str, error: OSError) -> PoolUnavailable:
    if isinstance(error, FileNotFoundError):
        if _is_connected():
            return stopped(name)
        return PoolUnavailable(
            f"Pool {name!r} is not running: it has stopped, or something cleaned {directory}. "
            f"Restart or reload the server. {TEMP_DIR_REMEDY}"
        )
    return PoolUnavailable(f"Pool {name!r} cannot be reached in {directory}: {error}.")
