"""Finding the leases whose holders have gone silent."""

from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from ..._core.text import printable
from ..._os.log import log
from .._db import jobs, rows, shares
from .._db.database import Database
from .._db.lease import CHALLENGE_TIME
from .job_runner import cut_off


@dataclass
class _Watch:
    """A lease at one step."""

    since: float
    challenged_at: float | None = None


class Recovery:
    """Ends the silent leases on jobs and shares. A whole task is taken over by a new runner."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._config = database.config
        self._watches: dict[tuple[int, int | None, int], _Watch] = {}

    def step(self, leases: list[Any]) -> list[Any]:
        """Returns the whole tasks that are to be taken over."""
        now, before = monotonic(), self._watches
        self._watches, silent_tasks = {}, []
        for lease in leases:
            key = lease.id, lease.share_id, lease.step
            watch = self._watches[key] = before.get(key) or _Watch(now)
            # Also by this process's own clock, because SQLite's is the host's, and may be set back.
            is_silent = lease.lease_until < lease.now or now - watch.since > self._config.lease
            if not is_silent or self._config.options_for(lease) is None:
                continue
            if lease.is_job or lease.share_id is not None:
                self._challenge(lease, watch)
            else:
                silent_tasks.append(lease)
        return silent_tasks

    def restart_challenges(self) -> None:
        """For when the database has failed, which may have kept a live holder silent too."""
        for watch in self._watches.values():
            watch.challenged_at = None

    def _challenge(self, lease: Any, watch: _Watch) -> None:
        # A lease of 0 has been ended by the dispatcher that saw its holder die.
        if lease.lease_until and watch.challenged_at is None:
            self._database.run(partial(rows.touch, task_id=lease.id), 1.0)
            watch.challenged_at = monotonic()
        if lease.lease_until and monotonic() - (watch.challenged_at or 0) < CHALLENGE_TIME:
            return
        options = self._config.options[lease.name]
        if lease.is_job:
            abandon = partial(jobs.abandon, lease=lease, failure=cut_off(options, lease.crashes))
        else:
            abandon = partial(shares.abandon, lease=lease, idempotent=options.idempotent)
        if self._database.write(abandon, 1.0):
            log.warning(
                "%s %s %d has lost a process. What was running there %s",
                *("Job" if lease.is_job else "Task", printable(lease.name), lease.id),
                "runs again" if options.idempotent else "is in doubt",
            )
