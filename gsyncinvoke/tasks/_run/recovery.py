"""Ending the leases whose holders have gone silent."""

import math
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

import sqlalchemy as sa

from ..._core.text import printable
from ..._os.log import log
from .._db import leases
from .._db.errors import describe, is_transient
from .._db.schema import Held
from .._store.database import Database

# After the database has been away, every lease looks expired. A live holder writes within this.
_CHALLENGE_TIME = 1.5


@dataclass
class _Watch:
    """A lease at one step."""

    since: float
    # When its rows were first seen to be writable, since it went silent.
    challenged_at: float = math.inf
    was_refused: bool = False


class Recovery:
    """A lease is ended only if its holder could have written for a while, and has not."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._config = database.config
        self._watches: dict[tuple[int, int | None, int], _Watch] = {}

    def step(self, found: list[Any]) -> float:
        """Takes the rows of `leases.find_all`. Returns the seconds until a challenge ends."""
        now, before = monotonic(), self._watches
        self._watches = {}
        for lease in found:
            key = lease.task_id, lease.id, lease.step
            watch = self._watches[key] = before.get(key) or _Watch(now)
            # Also by this process's own clock, because SQLite's is the host's, and may be set back.
            if lease.lease_until < lease.now or now - watch.since > self._config.lease:
                self._challenge(lease, watch)
        first = min((watch.challenged_at for watch in self._watches.values()), default=math.inf)
        return first + _CHALLENGE_TIME - monotonic()

    def restart_challenges(self) -> None:
        """For when the database has failed, which may have kept a live holder silent too."""
        for watch in self._watches.values():
            watch.challenged_at = math.inf

    def _challenge(self, lease: Any, watch: _Watch) -> None:
        is_old, options = lease.held == Held.EARLIER_RELEASE, None
        if is_old and (options := self._config.options_for(lease)) is None:
            return
        # A lease of 0 has been ended by the dispatcher that saw its holder die.
        if lease.lease_until and monotonic() < watch.challenged_at + _CHALLENGE_TIME:
            is_writable = self._database.write(partial(leases.lock, seen=lease), 1.0)
            watch.challenged_at = min(watch.challenged_at, monotonic()) if is_writable else math.inf
            return
        watch.challenged_at, idempotent = math.inf, bool(options and options.idempotent)
        end = partial(leases.end_silent, seen=lease, idempotent=idempotent)
        try:
            held = self._database.write(end, 1.0)
        except sa.exc.DBAPIError as error:
            if is_transient(error):
                raise
            # It must hold up no other lease, and no other work of the dispatcher.
            if not watch.was_refused:
                log.error("A lost process's work stays running for now: %s", describe(error))
            watch.was_refused = True
            return
        for task in (held or [])[:10]:
            log.warning(
                "%s %s %d has lost a process. What was running there is in doubt, unless it is "
                "idempotent",
                *("Job" if task.is_job else "Task", printable(task.name), task.id),
            )
