"""The dispatcher: it submits scheduled tasks, and starts a runner for each task that is due."""

import hashlib
import math
import os
import signal
from functools import partial
from time import monotonic
from typing import Any

import sqlalchemy as sa

from ..._core.context import RUNTIME_VARIABLE
from ..._core.errors import ConfigError
from ..._core.text import printable
from ..._os.child_main import exit_now
from ..._os.children import Children
from ..._os.control_socket import ControlSocket
from ..._os.log import LogFile, log
from ..._supervisor.spec import Spec
from .._config import QueueConfig
from .._db import polling, rows, schedules, sweep
from .._db.database import Database, T, Work
from .._db.errors import describe, is_lock_error
from .._db.wakeup import Channel, Listener
from .._model import TaskNotFound, TaskStatus
from .processes import RunnerProcesses
from .recovery import Recovery
from .workers import Launcher

_SHORTEST_POLL_INTERVAL = 0.005
_BETWEEN_TRIES = 0.2
_SWEEP_AGAIN_MS = 50
_ANNOUNCE_INTERVAL = 5.0
_ANNOUNCED_FOR = 15.0
_ERRORS = (sa.exc.SQLAlchemyError, ConfigError, OSError, TaskNotFound)


def dispatch(
    argument: dict[str, Any], spec: Spec, temp_dir: str, log_file: LogFile, control: ControlSocket
) -> None:
    if spec.log.path and not os.access(spec.log.path, os.W_OK):
        # The tasks' workers cannot open the log either, and fall back on standard error.
        os.dup2(log_file.fd, 2)
    launcher = Launcher(QueueConfig.parse(argument), spec, temp_dir)
    dispatcher = _Dispatcher(launcher, Children(log_file.fd))
    control.send("ready")
    dispatcher.run()
    # Python's own exit would reset the signal handlers while TERM is still being repeated.
    exit_now()


class _Dispatcher:
    """The loop that polls the database. It imports and runs none of the user's code."""

    def __init__(self, launcher: Launcher, children: Children) -> None:
        self._config = launcher.config
        self._children = children
        self._database = Database(self._config, retries=True)
        self._listener = Listener(self._database, Channel.TASKS)
        self._recovery = Recovery(self._database)
        self._processes = RunnerProcesses(launcher, children)
        # A dispatcher that replaces one that has crashed takes over its row.
        place = f"{os.uname().nodename} {os.environ[RUNTIME_VARIABLE]}"
        self._key = hashlib.sha256(os.fsencode(place)).hexdigest()[:32]
        self._announced_at = -math.inf
        self._ticker = schedules.Ticker(self._config)
        self._trouble: str | None = None
        for number in (signal.SIGTERM, signal.SIGQUIT):
            signal.signal(number, lambda number, _: self._processes.stop(number))

    def run(self) -> None:
        processes = self._processes
        processes.supervise()
        self._attempt(self._announce)
        log.info("The dispatcher started, on %s", self._database.url)
        while not processes.is_stopping:
            processes.supervise()
            polled_at = monotonic()
            self._listener.clear()
            wait = self._attempt(self._poll)
            self._sleep(min(wait, processes.supervise() - monotonic()), polled_at)
        self._listener.close()
        self._database.on_session = None
        processes.supervise()
        log.info("The dispatcher is stopping, after its tasks' running items")
        if self._trouble is None:
            self._attempt(lambda: self._run(partial(polling.withdraw, key=self._key)))
        while True:
            wake_at = processes.supervise()
            self._attempt(self._look_after_runners)
            if not processes.any_left():
                break
            self._children.wait(min(wake_at - monotonic(), _BETWEEN_TRIES))
        self._database.close()

    def _attempt(self, work: Any) -> float:
        """Returns what `work` does, or else the seconds until the next try."""
        try:
            wait = work()
        except _ERRORS as error:
            if self._trouble != (trouble := describe(error)):
                log.error("The dispatcher keeps trying: %s", trouble)
            self._trouble = trouble
            self._recovery.restart_challenges()
            return _BETWEEN_TRIES
        self._trouble = None
        return wait or 0.0

    def _sleep(self, seconds: float, polled_at: float) -> None:
        if self._processes.is_stopping:
            return
        descriptors = self._listener.descriptors()
        for fd in descriptors:
            self._children.also_wait_for(fd, True)
        self._children.wait(min(seconds, self._listener.longest_wait()))
        for fd in descriptors:
            self._children.also_wait_for(fd, False)
        # Many messages in a row are answered by one poll.
        if (left := polled_at + _SHORTEST_POLL_INTERVAL - monotonic()) > 0:
            self._children.wait(left)

    def _run(self, work: Work[T], *, transaction: bool = False) -> T:
        return self._database.run(work, 1.0, transaction=transaction)

    def _poll(self) -> float:
        """Returns the seconds until something is due."""
        self._look_after_runners()
        self._announce()
        seen = self._run(polling.glance)
        due_at = math.inf if seen.wake_at is None else seen.wake_at
        if due_at <= seen.now or seen.untallied:
            if self._run(sweep.sweep, transaction=True):
                due_at = seen.now
            elif due_at <= seen.now:
                # Another dispatcher is sweeping, and may leave something behind.
                due_at = seen.now + _SWEEP_AGAIN_MS
        if seen.held or seen.ready:
            self._start_tasks(self._run(polling.leases) if seen.held else [], bool(seen.ready))
        if not self._processes.is_stopping:
            due_at = min(
                due_at, self._ticker.advance(partial(self._run, transaction=True), seen.now)
            )
        return float(due_at - seen.now) / 1000

    def _announce(self) -> None:
        if (now := monotonic()) - self._announced_at >= _ANNOUNCE_INTERVAL:
            self._run(lambda c: polling.announce(c, self._key, self._config, _ANNOUNCED_FOR))
            self._announced_at = now

    def _look_after_runners(self) -> None:
        for run in self._processes.frozen_for(self._config.lease):
            # A process that is stopped in the middle of a write holds SQLite's only write lock.
            try:
                self._run(partial(rows.touch, task_id=run.task_id))
            except sa.exc.DBAPIError as error:
                if not is_lock_error(error):
                    raise
                log.error("%s is frozen with the database locked", run.label)
                run.child.stop(by=0)
        while dead := self._processes.dead_holders:
            self._run(partial(polling.expire, holder=dead[-1]))
            dead.pop()

    def _start_tasks(self, leases: list[Any], any_ready: bool) -> None:
        silent = self._recovery.step(leases)
        taken = self._processes.task_ids()
        if (room := self._config.processes - self._processes.count()) <= 0:
            return
        limit = room + len(taken)
        ready = (
            self._run(lambda c: polling.ready_tasks(c, self._config, limit)) if any_ready else []
        )
        spread = [lease for lease in leases if self._can_join(lease)]
        # At equal priority, a task that nobody runs comes before one that others already run.
        others = sorted(ready + spread, key=lambda row: (-row.priority, row in spread, row.id))
        for row in silent + others:
            if room and row.id not in taken:
                self._processes.start_task(row.id, printable(row.name), suspect=row in silent)
                taken.add(row.id)
                room -= 1

    def _can_join(self, lease: Any) -> bool:
        options = self._config.options_for(lease)
        is_shared = lease.share_id is not None and lease.status == TaskStatus.RUNNING
        has_items = lease.next_item < lease.total and lease.wake_at <= lease.now
        return bool(is_shared and has_items and options and options.spread)
