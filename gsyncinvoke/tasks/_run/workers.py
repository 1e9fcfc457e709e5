"""The pool of workers that serves one task."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from time import monotonic
from typing import Any

from ..._caller.caller import Caller
from ..._caller.client import Client
from ..._core.settings import Settings
from ..._launcher.generation import Generation
from ..._supervisor.spec import Spec
from .._model import Options
from .driver import task_spec_path

# Longer than a replacement's start_timeout.
_QUEUE_TIMEOUT = 90.0
_LONGEST_STOP = 15.0


class WorkersFailed(Exception):
    """The task's workers have failed it, and new ones may not."""


class TaskWorkers:
    def __init__(self, client: Client, settings: Settings) -> None:
        self._client = client
        self._caller = Caller(client, settings)

    def renew(self) -> None:
        for worker in self._client.worker_info():
            self._client.retire(worker.index)

    def call(self, action: str, args: tuple[Any, ...], timeout: float) -> Any:
        return self._caller.call((action, None, args, {}), timeout, monotonic(), _QUEUE_TIMEOUT)


@contextlib.contextmanager
def start_task_workers(
    url: str, row: Any, options: Options, spec: Spec, temp_dir: str | None
) -> Iterator[TaskWorkers]:
    settings = Settings(f"{row.name}#{row.id}", workers=options.concurrency)
    factory = "gsyncinvoke.tasks._run.driver:make_factory"
    generation = Generation(
        replace(spec, private_pool=settings, private_factory=factory, watch=False), temp_dir
    )
    try:
        with open(task_spec_path(generation.runtime), "w", encoding="utf-8") as file:
            task_spec = {name: getattr(row, name) for name in ("id", "name", "params", "owner")}
            json.dump({"url": url, **task_spec}, file)
        generation.start()
        with contextlib.closing(Client(generation.binding, settings.name, 0, None)) as client:
            yield TaskWorkers(client, settings)
    finally:
        generation.stop(_LONGEST_STOP)
