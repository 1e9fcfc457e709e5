"""Telling dispatchers at once that there is work. They also poll, so a lost message only delays.

A message goes to the dispatchers on this host by a datagram, and to all by PostgreSQL's NOTIFY.
"""

import _socket
import contextlib
import functools
import hashlib
import os
import sys
from collections import deque
from time import monotonic
from typing import Any, Protocol

import sqlalchemy as sa

from .._db.channels import BURST, WakeupChannel

# Linux has socket names that need no file, and that end with their process.
_HAS_NAMES = sys.platform == "linux"
_LISTENERS = 8
# After the second, work may appear for a moment with no further message.
_COMMITTED, _COMMITTING = b"!", b"?"
_POLL_INTERVAL = 1.0
_POLL_INTERVAL_UNANNOUNCED = 0.2


class _Database(Protocol):
    url: sa.URL

    def idle_connection(self) -> sa.Connection | None: ...


def send(channel: WakeupChannel, url: sa.URL, message: bytes = _COMMITTED) -> None:
    """To the listeners on this host."""
    with contextlib.suppress(OSError), contextlib.closing(_datagram_socket()) as sender:
        for address in _addresses(url, channel):
            try:
                sender.sendto(message, address)
            except OSError:
                continue


class Waker:
    """For commits that have happened. Most of a burst's need no message of their own."""

    def __init__(self, url: sa.URL) -> None:
        self._url = url
        # When each channel had its last message, and whether that announced a burst.
        self._last: dict[WakeupChannel, tuple[float, bool]] = {}

    def send(self, channel: WakeupChannel) -> None:
        now, (sent_at, is_announced) = monotonic(), self._last.get(channel, (-BURST, False))
        if not ((is_burst := now - sent_at < BURST) and is_announced):
            self._last[channel] = now, is_burst
            send(channel, self._url, _COMMITTING if is_burst else _COMMITTED)


def wake_on_commit(channel: WakeupChannel, connection: sa.Connection, url: sa.URL) -> None:
    """For a user's connection. SQLAlchemy reports a commit only before it happens."""
    # PostgreSQL cannot prepare a transaction that has notified.
    if not isinstance(connection.get_transaction(), sa.TwoPhaseTransaction):
        channel.notify(connection)
    if not sa.event.contains(connection, "commit", _on_commit):
        sa.event.listen(connection, "commit", _on_commit)
    connection.info.setdefault(_on_commit, set()).add((channel, url))
    # Its statements may commit by themselves.
    send(channel, url)


def _on_commit(connection: sa.Connection) -> None:
    for channel, url in connection.info.pop(_on_commit, ()):
        send(channel, url, _COMMITTING)


class Listener:
    """The receiving end of a channel."""

    def __init__(self, database: _Database, channel: WakeupChannel) -> None:
        self._database = database
        self._channel = channel
        self._socket = _bind(_addresses(database.url, channel))
        self._notifications: deque[object] = deque(maxlen=1)
        self._committing_since = self._notified_at = 0.0

    def descriptors(self) -> list[int]:
        """When one of these is readable, it is time to poll."""
        found = [] if self._socket is None else [self._socket.fileno()]
        connection = self._database.idle_connection()
        if connection is not None and connection.info.get("listens"):
            found.append(connection.connection.fileno())
        return found

    def longest_wait(self) -> float:
        if self._notifications:
            return 0.0
        # A commit that may be under way is looked for often at first, and then less and less often.
        now = monotonic()
        return min(
            _POLL_INTERVAL if self._socket else _POLL_INTERVAL_UNANNOUNCED,
            max(0.001, (now - self._committing_since) / 2),
            max(2 * BURST, (now - self._notified_at) * 3),
        )

    def clear(self) -> bool:
        """Whether a message has come. Each query makes the driver read any notification."""
        if has_come := bool(self._notifications):
            self._notifications.clear()
            self._notified_at = monotonic()
        with contextlib.suppress(BlockingIOError):
            for _ in range(1000 if self._socket else 0):
                if self._socket and self._socket.recv(1) == _COMMITTING:
                    self._committing_since = monotonic()
                has_come = True
        return has_come

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def listen(self, connection: sa.Connection) -> None:
        """For `Database.on_session`."""
        raw: Any = connection.connection.dbapi_connection
        if connection.dialect.driver == "psycopg2":
            raw.notifies = self._notifications
        else:
            raw.add_notify_handler(self._notifications.append)
        connection.exec_driver_sql(f"LISTEN {self._channel.name}")
        connection.info["listens"] = True


@functools.lru_cache(maxsize=64)
def _addresses(url: sa.URL, channel: WakeupChannel) -> list[bytes]:
    if not _HAS_NAMES:
        return []
    name = os.path.realpath(url.database or "") if url.get_backend_name() == "sqlite" else None
    place = url.host, url.port, url.query.get("host"), url.query.get("unix_socket")
    digest = hashlib.sha256(repr((*place, name or url.database)).encode()).hexdigest()[:24]
    return [f"\0{channel.name}.{digest}.{number}".encode() for number in range(_LISTENERS)]


def _datagram_socket() -> _socket.socket:
    made = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    made.setblocking(False)
    return made


def _bind(addresses: list[bytes]) -> _socket.socket | None:
    listener = _datagram_socket()
    for address in addresses:
        with contextlib.suppress(OSError):
            listener.bind(address)
            return listener
    listener.close()
    return None
