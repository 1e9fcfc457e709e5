"""A worker's driver, from the import of the user's code to the stop hook."""

import atexit
import contextlib
import gc
import os
from collections.abc import Iterable
from contextvars import copy_context
from dataclasses import dataclass
from time import monotonic
from typing import Any, cast

from .._core import context, discovery, integration
from .._core.driver import Worker
from .._core.errors import ConfigError
from .._integrations.frameworks import discover
from .._os import child_main, native, process_tree
from .._os.log import log
from .._protocol.slots import WorkerSlot
from .alarm import Alarm
from .config import WorkerConfig
from .hosted_driver import HostedDriver
from .leftovers import Baseline, FileIdentity, find_lockable, open_files, user_threads

STOP_TIMEOUT = 5.0


@dataclass(frozen=True)
class Loaded:
    """The user's code, imported. A process may be forked in this state."""

    definition: discovery.PoolDefinition
    imported_files: set[FileIdentity]  # those that the import left open
    lockable: list[Any]  # in a template: what the check for a clean worker must look at


def load(config: WorkerConfig) -> Loaded:
    context.worker_of = config.settings.name
    before = open_files()
    definition = _find_definition(config)
    lockable = []
    if config.settings.preload:
        # The list would keep garbage alive, such as a held lock that nobody will use again.
        gc.collect()
        lockable = find_lockable()
    return Loaded(definition, open_files() - before, lockable)


def _find_definition(config: WorkerConfig) -> discovery.PoolDefinition:
    if config.factory is not None:
        factory = discovery.resolve(config.factory)(config.argument)
        return discovery.PoolDefinition(config.settings, factory)
    name = config.settings.name

    def is_wanted(found: discovery.Definition) -> bool:
        return isinstance(found, discovery.PoolDefinition) and found.settings.name == name

    for found in discover(config.modules, is_wanted=is_wanted):
        if is_wanted(found):
            return cast(discovery.PoolDefinition, found)
    raise ConfigError(
        f"Importing {', '.join(config.modules)} no longer makes the pool {name!r}. "
        "If the code has changed, reload the server."
    )


class DriverLifecycle:
    """Builds, stops and rebuilds the driver, and keeps the slot's state in step with that."""

    hosted: HostedDriver

    def __init__(
        self, config: WorkerConfig, loaded: Loaded, slot: WorkerSlot, alarm: Alarm
    ) -> None:
        self._config = config
        self._definition = loaded.definition
        self._baseline = Baseline(open_files() - loaded.imported_files, loaded.lockable)
        self._slot = slot
        self._alarm = alarm
        self._label = config.label(os.getpid())
        self._context = copy_context()
        self.has_driver = False
        # Work of an interrupted call may still be running, so the exit must not wait for threads.
        self._must_exit_now = False
        self._baseline.record()
        self._build()
        self._baseline.record()

    def stop(self) -> None:
        """For a driver that no timeout has interrupted."""
        self._stop(monotonic() + self._stop_timeout())

    def stop_interrupted(self, call_began: float) -> bool:
        """Stop the driver and what its call started. Returns whether that killed a process."""
        due = monotonic() + self._stop_timeout()
        if user_threads() or process_tree.relatives_since(os.getpid(), call_began):
            # They may be doing the call's work, which must end by kill_after.
            due = min(due, self._alarm.at + self._config.settings.kill_after)
        self._stop(due)
        self._must_exit_now = bool(user_threads())
        young = process_tree.relatives_since(os.getpid(), call_began)
        process_tree.kill(young)
        for relative in young:
            with contextlib.suppress(ChildProcessError):
                native.waitpid(relative.pid, 0)
        if not self._must_exit_now:
            self._slot.move_due(monotonic() + self._stop_timeout())
        return bool(young)

    def find_leftover(self, own_descriptors: Iterable[int]) -> str | None:
        try:
            return self._baseline.find_leftover(own_descriptors)
        except OSError as error:
            return f"the process cannot be checked ({error})"

    def rebuild(self) -> None:
        now = monotonic()
        self._slot.begin_rebuild(now, now + self._config.settings.start_timeout)
        self._build()

    def exit_if_work_remains(self) -> None:
        """A normal exit would first let an executor's threads finish the call's queued jobs."""
        if self._must_exit_now:
            atexit._run_exitfuncs()
            child_main.exit_now()

    def _stop_timeout(self) -> float:
        return min(self._config.settings.start_timeout, STOP_TIMEOUT)

    def _build(self) -> None:
        worker = Worker(self._config.slot, os.getpid())
        driver_context = self._context.copy()
        driver_context.run(integration.prepare, self._definition.integrations)
        self.hosted = HostedDriver(self._definition, worker, self._alarm, driver_context)
        self.has_driver = True

    def _stop(self, due: float) -> None:
        self._slot.begin_stop(monotonic(), due)
        try:
            self.hosted.stop()
        except Exception:
            log.exception("%s: on_worker_stop raised", self._label)
        # The collector may close a file before its buffer is written.
        child_main.flush_files()
        del self.hosted
        self.has_driver = False
        # The old driver's connections, and their locks, must go before new ones are opened.
        gc.collect()
