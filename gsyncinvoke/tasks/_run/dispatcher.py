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
from .._db import dispatchers, leases, rows, schedules, sweep
from .._db.backlog import Backlog
from .._db.channels import DISPATCHERS
from .._db.errors import describe, is_lock_error
from .._db.schema import Held
from .._model import TaskNotFound
from .._store.database import Database, T, Work
from .._store.wakeup import Listener
from .processes import RunnerProcesses
from .recovery import Recovery
from .workers import Launcher

# SQLite has no queue for its lock, so others get it only between two polls.
_BETWEEN_POLLS = 0.003
_BETWEEN_TRIES = 0.2
_SWEEP_AGAIN_MS = 50
_ANNOUNCE_INTERVAL = 5.0
_ANNOUNCED_FOR = 15.0
_PRUNE_INTERVAL = 10.0
_ERRORS = (sa.exc.SQLAlchemyError, ConfigError, OSError, TaskNotFound)


def dispatch(
    argument: dict[str, Any], spec: Spec, temp_dir: str, log_file: LogFile, control: ControlSocket
) -> None:
    if spec.log.path and not os.access(spec.log.path, os.W_OK):
        # The tasks' workers cannot open the log either, and fall back on standard error.
        os.dup2(log_file.fd, 2)
    config = QueueConfig.parse(argument)
    if spec.queues is not None:
        config = config.serving_only(spec.queues)
    launcher = Launcher(config, spec, temp_dir)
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
        self._listener = Listener(self._database, DISPATCHERS)
        self._database.on_session = self._listener.listen
        self._backlog = Backlog(self._run, self._config, None)
        self._recovery = Recovery(self._database)
        self._processes = RunnerProcesses(launcher, children)
        # A dispatcher that replaces one that has crashed takes over its row.
        place = f"{os.uname().nodename} {os.environ[RUNTIME_VARIABLE]}"
        self._key = hashlib.sha256(os.fsencode(place)).hexdigest()[:32]
        self._announced_at = -math.inf
        self._prune_at = self._warn_at = 0.0
        # The last sweep has left more to do.
        self._is_behind = False
        # What pending tasks wait for in vain. The log has had each once.
        self._stranded: set[tuple[str, str]] = set()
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
            self._listener.clear()
            wait = self._attempt(self._poll)
            self._sleep(min(wait, processes.supervise() - monotonic()))
        self._listener.close()
        self._database.on_session = None
        processes.supervise()
        log.info("The dispatcher is stopping, after its tasks' running items")
        if self._trouble is None:
            self._attempt(lambda: self._run(partial(dispatchers.withdraw, key=self._key)))
        while True:
            wake_at = processes.supervise()
            self._attempt(self._recover)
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

    def _sleep(self, seconds: float) -> None:
        if self._processes.is_stopping:
            return
        began = monotonic()
        descriptors = self._listener.descriptors()
        for fd in descriptors:
            self._children.also_wait_for(fd, True)
        self._children.wait(min(seconds, self._listener.longest_wait()))
        for fd in descriptors:
            self._children.also_wait_for(fd, False)
        # Many messages in a row are answered by one poll.
        if (left := began + _BETWEEN_POLLS - monotonic()) > 0:
            self._children.wait(left)

    def _run(self, work: Work[T], *, transaction: bool = False) -> T:
        return self._database.run(work, 1.0, transaction=transaction)

    def _poll(self) -> float:
        """Returns the seconds until something is due."""
        found = self._look_after_runners()
        challenge_ends = self._recovery.step(found)
        self._announce()
        seen = self._run(sweep.look)
        due_at = math.inf if seen.wake_at is None else seen.wake_at
        if due_at <= seen.now or seen.unswept:
            write = self._database.write_step if self._is_behind else self._database.write
            self._is_behind = write(sweep.sweep, 1.0)
            if self._is_behind:
                due_at = seen.now
            elif due_at <= seen.now:
                # If it is still due, another dispatcher is sweeping and may leave it behind.
                later = self._run(sweep.look).wake_at
                due_at = math.inf if later is None else later
                due_at = due_at if due_at > seen.now else seen.now + _SWEEP_AGAIN_MS
        self._start_tasks(found)
        if monotonic() >= self._warn_at or (seen.unswept and due_at > seen.now):
            self._warn_of_stranded()
        if self._config.keep and monotonic() >= self._prune_at and self._prune(seen.now):
            due_at = seen.now
        if not self._processes.is_stopping:
            submit = partial(self._run, transaction=True)
            due_at = min(due_at, self._ticker.advance(submit, seen.now))
        return min(float(due_at - seen.now) / 1000, challenge_ends)

    def _announce(self) -> None:
        if (now := monotonic()) - self._announced_at >= _ANNOUNCE_INTERVAL:
            self._run(lambda c: dispatchers.announce(c, self._key, self._config, _ANNOUNCED_FOR))
            self._announced_at = now

    def _recover(self) -> None:
        if self._processes.dead_holders or self._processes.frozen_for(self._config.lease):
            self._recovery.step(self._look_after_runners())

    def _look_after_runners(self) -> list[Any]:
        """Returns all leases."""
        for run in self._processes.frozen_for(self._config.lease):
            # A process that is stopped in the middle of a write holds SQLite's only write lock.
            try:
                self._run(partial(rows.fetch, task_id=run.task_id, lock=True), transaction=True)
            except sa.exc.DBAPIError as error:
                if not is_lock_error(error):
                    raise
                log.error("%s is frozen with the database locked", run.label)
                run.child.stop(by=0)
        while dead := self._processes.dead_holders:
            self._run(partial(leases.expire, holder=dead[-1]))
            dead.pop()
        return self._run(leases.find_all)

    def _start_tasks(self, found: list[Any]) -> None:
        if (room := self._config.processes - self._processes.count()) <= 0:
            return
        taken, ready = self._processes.task_ids(), list[tuple[Any, ...]]()
        self._backlog.scan(taken)
        while len(ready) < room and (row := self._backlog.peek()) is not None:
            ready.append((-row.priority, False, len(ready), row.id, row.name))
            self._backlog.pop()
        # At equal priority, a task that nobody runs comes before one that others already run.
        spread = {
            (-lease.priority, True, lease.task_id, lease.task_id, lease.name)
            for lease in found
            if lease.task_id not in taken and self._can_join(lease)
        }
        for *_, task_id, name in sorted([*ready, *spread])[:room]:
            self._processes.start_task(task_id, printable(name))

    def _can_join(self, lease: Any) -> bool:
        if lease.status != "running" or lease.held != Held.LEASES or lease.waits:
            return False
        options = self._config.options_for(lease)
        return bool(options and options.spread and lease.next_item < lease.total)

    def _warn_of_stranded(self) -> None:
        stranded = {(row.name, reason) for reason, row in self._run(dispatchers.stranded)}
        for name, reason in stranded - self._stranded:
            log.warning("%s stays pending. It waits for %s", printable(name), printable(reason))
        # With no change to a task, only the end of another dispatcher can strand one.
        self._stranded, self._warn_at = stranded, monotonic() + _ANNOUNCED_FOR

    def _prune(self, now: int) -> bool:
        """One step. Returns whether there is more to do."""
        ended_by = {status: now - int(age * 1000) for status, age in self._config.keep.items()}
        if self._database.write_step(partial(sweep.prune, ended_by=ended_by), 1.0) is None:
            self._prune_at = monotonic() + _PRUNE_INTERVAL
        return monotonic() >= self._prune_at
