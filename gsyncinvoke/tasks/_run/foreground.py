"""Running one task or job in this process, with no dispatcher."""

import contextlib
import gc
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._core.errors import ConfigError
from ..._supervisor.spec import Spec
from .._config import QueueConfig
from .._db import leases, rows, states, sweep
from .._db.leases import Declined
from .._store.database import Database
from .feeder import WorkersFailed
from .job_runner import JobRunner
from .recovery import Recovery
from .runner import Runner
from .task_items import TaskItems
from .task_runner import TaskRunner, declined
from .workers import TICK_INTERVAL, Launcher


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
        self._runner: Runner | None = None
        self._is_draining = False

    @property
    def progress(self) -> TaskItems | None:
        return self._runner.items if isinstance(self._runner, TaskRunner) else None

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
                if row.status == "pending" and row.wait_reason and row.wake_at > row.now:
                    self._on_tick()
                    time.sleep(TICK_INTERVAL)
                    continue
                self._run_once(row)
                # A pool's mapped files stay open until its objects are collected.
                gc.collect()
                if (row := self._fetch()).status != "pending" or row.held:
                    return

    def _fetch(self) -> Any:
        return self._database.run(partial(rows.fetch, task_id=self._task_id))

    def _recover(self) -> None:
        """End its leases, if they are silent."""
        recovery, row = Recovery(self._database), self._fetch()
        while True:
            found = self._database.run(leases.find_all)
            mine = [each for each in found if row.id == each.task_id or row.holder == each.holder]
            if (wait := recovery.step(mine)) == math.inf:
                return
            time.sleep(max(wait, 0))

    def _run_once(self, row: Any) -> None:
        config = self._launcher.config
        if config.options_for(row) is None:
            raise Declined(
                f"Task {row.id} needs {row.name!r} at version {row.version} or later, which this "
                "code does not have. Name the module that registers it with -A."
            )
        if other := self._database.write(partial(sweep.start_now, task_id=row.id)):
            raise Declined(f"Task {row.id} waits for task {other}, which has the same lock.")
        if row.is_job and not states.allows(row := self._fetch(), "take"):
            raise self._database.run(partial(declined, task=row))
        with contextlib.closing(Database(config, retries=True)) as database:
            if row.is_job:
                self._runner = jobs = JobRunner(database, self._launcher, row.queue, self._on_tick)
                run = partial(jobs.run_one, job=row)
            else:
                self._runner = task = TaskRunner(database, self._launcher, row.id, self._on_tick)
                run = partial(task.run)
            try:
                if not self._is_draining:
                    run(leases.new_holder())
            except WorkersFailed as failure:
                raise ConfigError(str(failure)) from None
