"""Running one task or job in this process, with no dispatcher."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._core.errors import ConfigError
from ..._supervisor.spec import Spec
from .._config import QueueConfig
from .._db import lease, polling, rows, sweep
from .._db.database import Database
from .._db.lease import CHALLENGE_TIME, Declined, Wait, new_holder
from .._model import TaskStatus
from .holder import TICK_INTERVAL, Holder
from .job_runner import JobRunner
from .progress import TaskProgress
from .recovery import Recovery
from .runner import Runner
from .workers import Launcher, WorkersFailed


class ForegroundRun:
    """Does for one task what a dispatcher would, but does not wait for its run_at."""

    def __init__(
        self,
        config: QueueConfig,
        task_id: int,
        spec: Spec,
        temp_dir: str | None,
        on_tick: Callable[[], None],
    ) -> None:
        """`on_tick` is called several times a second, and never in the middle of a write."""
        self._launcher = Launcher(config, spec, temp_dir)
        self._database = Database(config)
        self._task_id = task_id
        self._on_tick = on_tick
        self._runner: Holder | None = None
        self._is_draining = False

    @property
    def progress(self) -> TaskProgress | None:
        return self._runner.progress if isinstance(self._runner, Runner) else None

    def drain(self) -> None:
        """Let the running items finish, and hand the task back. Safe in a signal handler."""
        self._is_draining = True
        if self._runner is not None:
            self._runner.drain()

    def stop_now(self) -> None:
        self._is_draining = True
        if self._runner is not None:
            self._runner.stop_now()

    def run(self) -> None:
        """Returns when the task is no longer pending, or after `drain`. Raises Declined."""
        with contextlib.closing(self._database):
            self._recover()
            while not self._is_draining:
                row = self._fetch()
                is_waiting = row.wake_at != row.run_at and Wait.of(row).until > time.monotonic()
                if row.status == TaskStatus.PENDING and is_waiting:
                    self._on_tick()
                    time.sleep(TICK_INTERVAL)
                    continue
                self._run_once(row)
                if (row := self._fetch()).status != TaskStatus.PENDING or row.held:
                    return

    def _fetch(self) -> Any:
        return self._database.run(partial(rows.fetch, task_id=self._task_id))

    def _recover(self) -> None:
        """End its silent leases, if it is a job or is spread."""
        recovery = Recovery(self._database)
        for pause in (CHALLENGE_TIME, 0):
            leases = [
                each for each in self._database.run(polling.leases) if each.id == self._task_id
            ]
            if not any(each.lease_until < each.now for each in leases) or recovery.step(leases):
                return
            time.sleep(pause)

    def _run_once(self, row: Any) -> None:
        if self._launcher.config.options_for(row) is None:
            raise Declined(
                f"Task {row.id} needs {row.name!r} at version {row.version} or later, which this "
                "code does not have. Name the module that registers it with -A."
            )
        if other := self._database.write(partial(sweep.start_now, task_id=row.id)):
            raise Declined(f"Task {row.id} waits for task {other}, which has the same lock.")
        if not row.is_job:
            self._runner = Runner(self._launcher, row.id, self._on_tick)
            if not self._is_draining:
                self._runner.run(new_holder())
            return
        if row.status != TaskStatus.PENDING or row.held:
            raise lease.taken(row)
        self._runner = JobRunner(self._launcher, new_holder(), self._on_tick)
        try:
            if not self._is_draining:
                self._runner.run_one(row.id, row.name)
        except WorkersFailed as failure:
            raise ConfigError(str(failure)) from None
