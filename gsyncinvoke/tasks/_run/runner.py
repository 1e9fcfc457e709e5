"""What a task's runner and the job runner have in common: the database, stopping, and the log."""

import math
import time
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

import sqlalchemy as sa

from ..._core.text import printable, printable_lines
from ..._os.log import log
from .._db import failures, statements
from .._db.errors import describe, is_transient
from .._endings import TryError, Verdict
from .._store.database import Database
from .workers import TICK_INTERVAL, Starter, Workers

T = TypeVar("T")

_LONGEST_RENEWAL_INTERVAL = 0.4
_BETWEEN_TRIES = 0.2
_LOCKED_BEFORE_NEW_WORKERS = 3.0
# After `stop_now`, running items still have this long.
_LAST_CHANCE = 1.0
# Of the failures that are alike, the log gets so many lines in so many seconds.
_MOST_ALIKE, _ALIKE_FOR = 10, 60.0


class Stopped(Exception):
    """The runner has been told to stop, and has nothing running that it should wait for."""


class Runner:
    """Holds a lease and writes to the database, while workers run the user's code."""

    def __init__(
        self, database: Database, starter: Starter, label: str, on_tick: Callable[[], None]
    ) -> None:
        """`on_tick` is called several times a second, and never in the middle of a write."""
        self.database = database
        self.config = database.config
        self.label = label
        self.renewal_interval = min(self.config.lease / 4, _LONGEST_RENEWAL_INTERVAL)
        self.is_draining = False
        self._starter = starter
        self._on_tick = on_tick
        self._workers: Workers | None = None
        # Replacing the workers cuts off any items in their threads, which get this long to end.
        self._time_for_threads = 0.0
        self._tick_at = 0.0
        self._cut_off_at = math.inf
        # For each traceback, how many failures have had it since `_alike_since`.
        self._alike: dict[int, tuple[int, str]] = {}
        self._alike_since = monotonic()
        database.on_session = statements.allow_preparing

    @property
    def is_cut_off(self) -> bool:
        return monotonic() > self._cut_off_at

    def drain(self) -> None:
        """Let the running items finish, and start no more. Safe in a signal handler."""
        self.is_draining = True
        if self._workers is not None:
            self._workers.wake()

    def stop_now(self) -> None:
        self._cut_off_at = min(self._cut_off_at, monotonic() + _LAST_CHANCE)
        self.drain()

    def tick(self) -> None:
        if (now := monotonic()) >= self._tick_at:
            self._tick_at = now + TICK_INTERVAL / 2
            self._on_tick()
            if now > self._alike_since + _ALIKE_FOR:
                self._sum_up_failures()

    def repeat(self, work: Callable[[sa.Connection], T], *, transaction: bool = False) -> T:
        """Run it again for as long as the database is away. It must be safe to repeat."""
        began, has_new_workers = None, False
        while True:
            try:
                return self.database.run(work, 1.0, transaction=transaction)
            except sa.exc.DBAPIError as error:
                if not is_transient(error):
                    raise
                if began is None:
                    began = monotonic()
                    log.warning("%s waits for the database: %s", self.label, describe(error))
                self.tick()
                waited = monotonic() - began
                if self.is_draining and not self._has_something_to_save():
                    raise Stopped from None
                if self.is_cut_off or (self.is_draining and waited > self.config.lease):
                    raise
            is_stalled = waited > _LOCKED_BEFORE_NEW_WORKERS + self._time_for_threads
            if is_stalled and self.database.is_sqlite and self._workers and not has_new_workers:
                has_new_workers = True
                log.warning(
                    "%s: replacing its workers, in case one holds SQLite's write lock between "
                    "items. Code that writes to the same file must commit or roll back: "
                    "`with db:`.",
                    self.label,
                )
                self._workers.replace()
            time.sleep(_BETWEEN_TRIES)

    def _has_something_to_save(self) -> bool:
        raise NotImplementedError

    def log_failure(self, name: str, subject: str, error: TryError, verdict: Verdict) -> None:
        """The first of its kind has the traceback, and those after the first few are counted."""
        key, text = failures.traceback_id(name, error), printable(error.text[:500])
        count = self._alike.get(key, (0, ""))[0] + 1
        self._alike[key] = count, f"{printable(name)}: {text}"
        if count <= _MOST_ALIKE:
            log.warning(
                "%s %s%s: %s%s%s",
                subject,
                "is in doubt" if error.in_doubt else "failed",
                "" if verdict.delay is None else f", and runs again in {verdict.delay:.1f} s",
                text,
                error.place and f" (at {printable(error.place)})",
                with_traceback(error) if count == 1 else "",
            )

    def _sum_up_failures(self) -> None:
        for count, last in self._alike.values():
            if count > _MOST_ALIKE:
                log.warning(
                    "%d more tries have failed alike. The last, in %s", count - _MOST_ALIKE, last
                )
        self._alike, self._alike_since = {}, monotonic()


def with_traceback(error: TryError) -> str:
    """For the end of a log record."""
    cut = error._replace(messages=[each[:500] for each in error.messages])
    return error.stack and f"\n{printable_lines(cut.traceback.rstrip())}"
