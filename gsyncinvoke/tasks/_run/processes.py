"""A dispatcher's children: a runner for each of its tasks, and one for each named queue."""

import contextlib
import math
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic

from ..._core.text import describe_exit
from ..._os import native
from ..._os.child_main import exit_now
from ..._os.children import Children, SupervisedChild
from ..._os.control_socket import ControlSocket
from ..._os.log import log
from ..._protocol.runtime import Runtime
from .._config import DEFAULT_QUEUE
from .._db.leases import Declined, new_holder
from .._model import TaskNotFound
from .._store.database import Database
from .feeder import WorkersFailed
from .job_runner import JobRunner, label_of
from .runner import Runner
from .task_runner import TaskRunner
from .workers import Launcher

_WHILE_WORKERS_DIE = 0.01


@dataclass
class Run:
    """One runner. A job runner has the task id 0, and a named queue."""

    task_id: int
    label: str
    child: SupervisedChild
    queue: str = ""
    holder: str = ""


class RunnerProcesses:
    """Starts and stops the runners. They outlive a dispatcher that dies, to finish their items."""

    def __init__(self, launcher: Launcher, children: Children) -> None:
        self._launcher = launcher
        self._children = children
        self._runs: list[Run] = []
        self._job_runs: list[Run] = []
        self._stop_signal: int | None = None
        # The holders that have crashed, each with its pool's directory, until that pool has gone.
        self._dying: dict[str, str | None] = {}
        #: From then on, until the dispatcher has ended their leases.
        self.dead_holders: list[str] = []
        for queue in launcher.config.job_workers if launcher.config.has_jobs else ():
            # Its jobs go to others after a lease, and then only a new one can run more here.
            child = SupervisedChild(children, longest_freeze=launcher.config.lease)
            self._job_runs.append(Run(0, label_of(queue), child, queue))

    @property
    def is_stopping(self) -> bool:
        return self._stop_signal is not None

    def stop(self, number: int) -> None:
        """Safe in a signal handler. The signal is passed on at once, and again by `supervise`."""
        if self._stop_signal != signal.SIGQUIT:
            self._stop_signal = number
        for run in self._all():
            if process := run.child.process:
                # It may have been reaped a moment ago.
                with contextlib.suppress(ProcessLookupError):
                    process.signal(self._stop_signal or number)
                    process.signal(signal.SIGCONT)

    def any_left(self) -> bool:
        return any(run.child.process for run in self._all())

    def count(self) -> int:
        """How many of `processes` are in use."""
        return sum(bool(r.child.process and not r.child.process.frozen_since) for r in self._runs)

    def task_ids(self) -> set[int]:
        """The tasks for which no further runner may start."""
        frozen = self.frozen_for(0)
        return {run.task_id for run in self._runs if run not in frozen}

    def frozen_for(self, seconds: float) -> list[Run]:
        since = monotonic() - seconds
        return [
            run
            for run in self._runs
            if run.child.process and (run.child.process.frozen_since or math.inf) <= since
        ]

    def supervise(self) -> float:
        """Returns when to call it again."""
        now, wake_at = monotonic(), math.inf
        for run in self._all():
            child = run.child
            if (ended := child.collect(now)) and ended.exit_code:
                self._dying[run.holder] = ended.inbox.messages.get("pool")
                how = f"{describe_exit(ended.exit_code)}{ended.crash_output()}"
                log.error("%s: its process %s", run.label, how)
            if self._stop_signal is not None:
                child.stop(signal_number=self._stop_signal)
            if child.process is not None:
                wake_at = min(wake_at, child.enforce(now))
            elif run.task_id and (now >= child.not_before or (ended and not ended.exit_code)):
                self._runs.remove(run)
            elif now < child.not_before:
                wake_at = min(wake_at, child.not_before)
            else:
                title = "gsyncinvoke: job runner" + f" {run.queue}" * (run.queue != DEFAULT_QUEUE)
                self._start(run, title, partial(self._run_jobs, run.queue))
        # While a worker lives, its job may still run, and the next with that lock must not start.
        for holder, directory in list(self._dying.items()):
            if directory is None or not Runtime(directory).is_supervised():
                self.dead_holders.append(holder)
                del self._dying[holder]
        return min(wake_at, now + _WHILE_WORKERS_DIE) if self._dying else wake_at

    def start_task(self, task_id: int, name: str) -> None:
        run = Run(task_id, f"Task {name} {task_id}", SupervisedChild(self._children))
        self._runs.append(run)
        main = partial(self._run_task, task_id)
        self._start(run, f"gsyncinvoke: task {name} {task_id}", main)

    def _all(self) -> list[Run]:
        return [*self._runs, *self._job_runs]

    def _start(self, run: Run, title: str, main: Callable[[str, ControlSocket], None]) -> None:
        if self.is_stopping:
            return
        run.holder = new_holder()
        try:
            run.child.start(title, partial(main, run.holder), monotonic(), dies_with_parent=False)
        except OSError as error:
            log.error("%s cannot be forked: %s", run.label, error)

    def _run_task(self, task_id: int, holder: str, control: ControlSocket) -> None:
        database, launcher = self._equip(control)
        runner: TaskRunner = TaskRunner(
            database, launcher, task_id, lambda: _check_parent(runner, control), gives_way=True
        )
        self._obey_signals(runner)
        control.send("ready")
        try:
            runner.run(holder)
        except (Declined, TaskNotFound) as reason:
            log.debug("%s", reason)
        database.close()
        exit_now()

    def _run_jobs(self, queue: str, holder: str, control: ControlSocket) -> None:
        database, launcher = self._equip(control)
        runner: JobRunner = JobRunner(
            database, launcher, queue, lambda: _check_parent(runner, control)
        )
        self._obey_signals(runner)
        workers = runner.label.replace("runner", "workers", 1)

        def on_ready() -> None:
            _tell(control, "ready", True)
            log.info("%s are ready", workers)

        try:
            runner.serve(holder, on_ready, control.fd)
        except WorkersFailed as failure:
            log.error("%s will be started again: %s", workers, failure)
        database.close()
        exit_now()

    def _equip(self, control: ControlSocket) -> tuple[Database, Launcher]:
        launcher = replace(self._launcher, on_start=partial(_tell, control, "pool"))
        return Database(launcher.config, retries=True), launcher

    def _obey_signals(self, runner: Runner) -> None:
        signal.signal(signal.SIGTERM, lambda *_: runner.drain())
        signal.signal(signal.SIGQUIT, lambda *_: runner.stop_now())
        # The dispatcher may have been told to stop while it was forking.
        if self.is_stopping:
            runner.drain()


def _tell(control: ControlSocket, kind: str, value: object) -> None:
    with contextlib.suppress(ConnectionError):
        control.send(kind, value)


def _check_parent(runner: Runner, control: ControlSocket) -> None:
    """The dispatcher writes nothing, so the socket is readable only when it has died."""
    if native.wait_readable(control.fd, 0):
        runner.drain()
