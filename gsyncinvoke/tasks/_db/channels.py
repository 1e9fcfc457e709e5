"""Whom a change wakes. PostgreSQL's NOTIFY tells all hosts, and `_store.wakeup` tells this one."""

import functools
import hashlib
import math
from time import monotonic

import sqlalchemy as sa

from .._config import DEFAULT_QUEUE

#: Submits within so many seconds share one notification.
BURST = 0.005
#: In a connection's `info`, the channels to wake on this host once it has committed.
WOKEN = "woken"


class WakeupChannel:
    """Whom a message is for: the dispatchers, or the job runners of one named queue."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._notified_at = -math.inf

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of_queue(queue: str) -> "WakeupChannel":
        suffix = "" if queue == DEFAULT_QUEUE else hashlib.sha256(queue.encode()).hexdigest()[:16]
        return WakeupChannel(f"gsyncinvoke_jobs{suffix}")

    def is_time_to_notify(self) -> bool:
        """For a submit that commits at once. Commits that notify take turns on one lock, so only
        the first of a burst does. A listener looks again afterwards, and finds the others."""
        if (now := monotonic()) - self._notified_at < BURST:
            return False
        self._notified_at = now
        return True

    def notify(self, connection: sa.Connection) -> None:
        """To the listeners on all hosts, when the connection commits."""
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql(f"NOTIFY {self.name}")

    def wake(self, connection: sa.Connection, *, has_notified: bool = False) -> None:
        """Those on this host too. For a connection of a `Database`."""
        woken = connection.info.setdefault(WOKEN, set())
        if not (has_notified or self in woken):
            self.notify(connection)
        woken.add(self)


DISPATCHERS = WakeupChannel("gsyncinvoke_tasks")
