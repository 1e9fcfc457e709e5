"""Starting the workers of one task, or those that run a queue's jobs."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..._core.errors import ConfigError, PoolBusy, PoolUnavailable
from ..._core.settings import Settings
from ..._launcher.private_pool import PrivatePool, start_pool
from ..._supervisor.spec import Spec
from .._config import Options, QueueConfig

# A call waits for a worker that is being replaced, and for this much longer.
_SPARE_QUEUE_TIME = 30.0


class WorkersFailed(Exception):
    """The workers did not start, or took no item. New ones may do better."""


class Workers:
    """A pool that runs the user's code."""

    def __init__(self, pool: PrivatePool, start_timeout: float) -> None:
        self.pool = pool
        self._queue_timeout = start_timeout + _SPARE_QUEUE_TIME

    def call(
        self, action: str, args: tuple[Any, ...], timeout: float, slot: int | None = None
    ) -> Any:
        """Raises WorkersFailed only if the call has certainly not started."""
        try:
            return self.pool.call(action, args, timeout, self._queue_timeout, slot)
        except (PoolBusy, PoolUnavailable):
            raise WorkersFailed("No worker took an item in time. The log says why.") from None


@dataclass(frozen=True)
class Launcher:
    """All that is needed to start workers for a queue."""

    config: QueueConfig
    spec: Spec
    temp_dir: str | None

    def task_workers(
        self, row: Any, options: Options
    ) -> contextlib.AbstractContextManager[Workers]:
        settings = Settings(
            f"{row.name}#{row.id}",
            workers=options.concurrency,
            start_timeout=options.start_timeout,
            # A new driver would not stop the old one's threads.
            after_timeout="reset" if options.threads == 1 else "restart",
        )
        task = {name: getattr(row, name) for name in ("id", "name", "params", "owner")}
        needs = {row.name: row.version}
        return self._start(settings, {"task": task, "threads": options.threads, "needs": needs})

    def job_workers(self, count: int) -> contextlib.AbstractContextManager[Workers]:
        everything = self.config.options
        # Jobs have no start hook, and their workers import the same modules as any task's.
        timeout = max(options.start_timeout for options in everything.values())
        needs = {name: options.version for name, options in everything.items() if options.is_job}
        return self._start(Settings("jobs", workers=count, start_timeout=timeout), {"needs": needs})

    @contextlib.contextmanager
    def _start(self, settings: Settings, argument: dict[str, Any]) -> Iterator[Workers]:
        argument = {**argument, "queue": self.config.identity, "modules": self.spec.modules}
        factory = "gsyncinvoke.tasks._run.factory:make_factory"
        with contextlib.ExitStack() as stack:
            try:
                pool = stack.enter_context(
                    start_pool(settings, factory, argument, self.spec, self.temp_dir)
                )
            except (ConfigError, OSError) as error:
                raise WorkersFailed(str(error)) from None
            yield Workers(pool, settings.start_timeout)
