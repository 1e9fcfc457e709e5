"""What a task's runner and the job runner have in common."""

import math
from collections.abc import Callable
from time import monotonic

from ..._os.log import log
from .._db.database import Database
from .._db.retrying import RetryingDatabase
from .workers import Launcher, Workers

TICK_INTERVAL = 0.1
_LONGEST_RENEWAL_INTERVAL = 0.5
_LOCKED_BEFORE_NEW_WORKERS = 3.0
# After `stop_now`, running items still have this long.
_LAST_CHANCE = 1.0


class Holder:
    """A process that holds leases while its workers run the user's code."""

    def __init__(self, launcher: Launcher, label: str, on_tick: Callable[[], None]) -> None:
        """`on_tick` is called several times a second, and never in the middle of a write."""
        self._launcher = launcher
        self._config = launcher.config
        self._label = label
        self._on_tick = on_tick
        self._connection = Database(self._config, retries=True)
        self._database = RetryingDatabase(self._connection, label, self._gives_up)
        self._lease_ms = math.ceil(self._config.lease * 1000)
        self._renewal_interval = min(self._config.lease / 4, _LONGEST_RENEWAL_INTERVAL)
        self._workers: Workers | None = None
        # Replacing the workers cuts off any items in their threads, which get this long to end.
        self._time_for_threads = 0.0
        self._has_new_workers = False
        self._is_draining = False
        self._cut_off_at = math.inf

    def drain(self) -> None:
        """Let the running items finish, and start no more. Safe in a signal handler."""
        self._is_draining = True

    def stop_now(self) -> None:
        self._cut_off_at = min(self._cut_off_at, monotonic() + _LAST_CHANCE)
        self.drain()

    def _gives_up(self, waited: float) -> bool:
        """Asked again and again while the database refuses a write."""
        self._on_tick()
        self._has_new_workers &= waited > 0
        is_stalled = waited > _LOCKED_BEFORE_NEW_WORKERS + self._time_for_threads
        if (
            is_stalled
            and self._connection.is_sqlite
            and self._workers
            and not self._has_new_workers
        ):
            self._has_new_workers = True
            log.warning(
                "%s: replacing its workers, in case one holds SQLite's write lock between items. "
                "Code that writes to the same file must commit or roll back: `with db:`.",
                self._label,
            )
            self._workers.pool.renew()
        return monotonic() > self._cut_off_at or (self._is_draining and waited > self._config.lease)
