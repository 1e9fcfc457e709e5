"""The dispatcher: it starts a process for each task that is ready, or has lost its owner."""

import os
import signal
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

import sqlalchemy as sa

from ..._core.errors import ConfigError
from ..._core.text import describe_exit, printable
from ..._os import native
from ..._os.children import Child, Children
from ..._os.control_socket import ControlSocket
from ..._os.log import LogFile, log
from ..._supervisor.spec import Spec
from .._db.database import Database, describe, is_lock_error
from .._db.lease import Declined, new_holder
from .._db.store import Store, touch
from .._model import QueueConfig, TaskNotFound
from .runner import Runner

_POLL = 0.2


@dataclass
class _Run:
    task_id: int
    name: str
    holder: str
    child: Child


def dispatch(
    argument: dict[str, Any], spec: Spec, temp_dir: str, log_file: LogFile, link: ControlSocket
) -> None:
    if spec.log.path and not os.access(spec.log.path, os.W_OK):
        # The tasks' workers cannot open the log either, and fall back on standard error.
        os.dup2(log_file.fd, 2)
    dispatcher = _Dispatcher(QueueConfig.parse(argument), spec, temp_dir, Children(log_file.fd))
    link.send("ready")
    dispatcher.run()


class _Dispatcher:
    def __init__(self, config: QueueConfig, spec: Spec, temp_dir: str, children: Children) -> None:
        self._config = config
        self._spec = spec
        self._temp_dir = temp_dir
        self._children = children
        self._store = Store(Database(config, pinned=True))
        self._runs: list[_Run] = []
        self._crashed: list[_Run] = []
        # For each held task, its step and since when it has been seen there.
        self._seen: dict[int, tuple[int, float]] = {}
        self._trouble: str | None = None
        self._stop_signal: int | None = None
        for number in (signal.SIGTERM, signal.SIGQUIT):
            signal.signal(number, self._stop)

    def run(self) -> None:
        log.info("The dispatcher started, on %s", self._store.database.url)
        announced = False
        while self._stop_signal is None or self._runs:
            self._collect()
            try:
                self._look()
            except (sa.exc.SQLAlchemyError, ConfigError, OSError) as error:
                if self._trouble != (trouble := describe(error)):
                    log.error("The dispatcher keeps trying: %s", trouble)
                self._trouble = trouble
            else:
                self._trouble = None
            if self._stop_signal is not None:
                for run in self._runs:
                    run.child.signal(self._stop_signal)
                    run.child.signal(signal.SIGCONT)
                if not announced:
                    log.info("The dispatcher is stopping, after its tasks' running items")
                announced = True
            if self._stop_signal is None or self._runs:
                self._children.wait(_POLL)
        self._store.database.close()

    def _stop(self, number: int, _: object) -> None:
        if self._stop_signal != signal.SIGQUIT:
            self._stop_signal = number

    def _collect(self) -> None:
        for run in [run for run in self._runs if run.child.exit_code is not None]:
            self._runs.remove(run)
            if run.child.exit_code:
                self._crashed.append(run)
                how = f"{describe_exit(run.child.exit_code)}{run.child.crash_output()}"
                log.error("Task %s %d: its process %s", run.name, run.task_id, how)

    def _look(self) -> None:
        self._store.database.follow_file()
        self._unfreeze()
        while self._crashed:
            self._store.expire(self._crashed[-1].task_id, self._crashed[-1].holder)
            self._crashed.pop()
        if self._stop_signal is not None:
            return
        active = {run.task_id for run in self._runs if run.child.frozen_since is None}
        if (room := self._config.processes - len(active)) <= 0:
            return
        held, ready = self._store.poll(room + len(active))
        candidates = [(row, True) for row in self._silent(held)] + [(row, False) for row in ready]
        for row, suspect in [each for each in candidates if each[0].id not in active][:room]:
            self._start(row.id, printable(row.name), suspect)

    def _silent(self, held: list[Any]) -> list[Any]:
        """By the database's clock, or by this process's own watch: SQLite has only the host's
        clock, which may have been set back."""
        now, seen = monotonic(), self._seen
        self._seen = {
            row.id: seen[row.id] if seen.get(row.id, (None,))[0] == row.step else (row.step, now)
            for row in held
        }
        return [
            row for row in held if row.expired or now - self._seen[row.id][1] > self._config.lease
        ]

    def _unfreeze(self) -> None:
        """A process that is stopped in the middle of a write holds SQLite's only write lock."""
        for run in self._runs:
            since = run.child.frozen_since
            if since is not None and monotonic() - since > self._config.lease:
                try:
                    self._store.database.run(partial(touch, task_id=run.task_id), lock_wait=1.0)
                except sa.exc.DBAPIError as error:
                    if not is_lock_error(error):
                        raise
                    log.error(
                        "Task %s %d is frozen with the database locked", run.name, run.task_id
                    )
                    run.child.signal(signal.SIGKILL)

    def _start(self, task_id: int, name: str, suspect: bool) -> None:
        holder = new_holder()
        # No connection may be open across a fork.
        self._store.database.close()
        main = partial(self._run_task, task_id, holder, suspect)
        child = self._children.fork(f"gsyncinvoke: task {name} {task_id}", main, tethered=False)
        self._runs.append(_Run(task_id, name, holder, child))

    def _run_task(self, task_id: int, holder: str, suspect: bool, link: ControlSocket) -> None:
        def check_dispatcher() -> None:
            if native.wait_readable(link.fd, 0):
                runner.drain()

        runner = Runner(self._config, task_id, self._spec, self._temp_dir, check_dispatcher)
        signal.signal(signal.SIGTERM, lambda *_: runner.drain())
        signal.signal(signal.SIGQUIT, lambda *_: runner.stop_now())
        try:
            runner.run(holder, suspect=suspect)
        except (Declined, TaskNotFound) as reason:
            log.debug("%s", reason)
