"""A worker's driver, from the import of the user's code to the stop hook."""

import contextlib
import gc
import os
from collections.abc import Callable
from time import monotonic
from typing import Any

import psutil

from .._core import discovery
from .._core.driver import Worker
from .._core.errors import ConfigError
from .._os import native, process_tree
from .._os.log import log
from .._protocol.table import State, Table
from .alarm import Alarm
from .call_runner import CallRunner
from .config import WorkerConfig

STOP_TIMEOUT = 5.0


class DriverLifecycle:
    engine: CallRunner

    def __init__(self, post: WorkerConfig, table: Table, alarm: Alarm) -> None:
        self._process = psutil.Process()
        self._post = post
        self._table = table
        self._alarm = alarm
        self.label = post.label(os.getpid())
        self._factory = _find_factory(post)
        post.log_file.install()
        post.log_file.adopt_root()

    def start(self) -> None:
        self.engine = CallRunner(self._factory, Worker(self._post.row, os.getpid()), self._alarm)

    def withdraw(self) -> None:
        self._hold(State.STOPPING, min(self._post.settings.start_timeout, STOP_TIMEOUT))

    def stop(self) -> None:
        try:
            self.engine.driver.on_worker_stop()
        except Exception:
            log.exception("%s: on_worker_stop raised", self.label)

    def reset(self, call_began: float) -> None:
        """Replace the driver, and end what its interrupted call had started."""
        self.withdraw()
        self.stop()
        self.kill_younger_than(call_began)
        del self.engine
        # The old driver's connections, and their locks, must go before new ones are opened.
        gc.collect()
        self._hold(State.STARTING, self._post.settings.start_timeout)
        self.start()

    def resident_bytes(self) -> int:
        return self._process.memory_info().rss

    def _hold(self, state: State, seconds: float) -> None:
        now = monotonic()
        self._table.hold(self._post.row, state, now, now + seconds)

    def kill_younger_than(self, moment: float) -> None:
        young = process_tree.relatives_since(os.getpid(), moment)
        process_tree.kill(young)
        for relative in young:
            with contextlib.suppress(ChildProcessError):
                native.waitpid(relative.pid, 0)


def _find_factory(post: WorkerConfig) -> Callable[[], Any]:
    if post.factory is not None:
        return discovery.resolve(post.factory)(post.runtime, post.modules)  # type: ignore[no-any-return]
    for found in discovery.discover(post.modules):
        if (
            isinstance(found, discovery.PoolDefinition)
            and found.settings.name == post.settings.name
        ):
            return found.factory
    raise ConfigError(
        f"Importing {', '.join(post.modules)} no longer makes the pool {post.settings.name!r}. "
        "If the code has changed, reload the server."
    )
