"""A dispatcher's children: a runner for each of its tasks, and one for the jobs."""

import contextlib
import math
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic

from ..._core.text import describe_exit
from ..._os import native
from ..._os.child_main import exit_now
from ..._os.children import Children
from ..._os.control_socket import ControlSocket
from ..._os.log import log
from ..._os.supervised import SupervisedChild
from .._db.lease import Declined, new_holder
from .._model import TaskNotFound
from .holder import Holder
from .job_runner import JobRunner
from .runner import Runner
from .workers import Launcher, WorkersFailed


@dataclass
class Run:
    """One runner. The job runner has the task id 0."""

    task_id: int
    label: str
    child: SupervisedChild
    holder: str = ""


class RunnerProcesses:
    """Starts and stops the runners. They outlive a dispatcher that dies, to finish their items."""

    def __init__(self, launcher: Launcher, children: Children) -> None:
        self._launcher = launcher
        self._children = children
        self._runs: list[Run] = []
        self._jobs: Run | None = None
        self._stop_signal: int | None = None
        #: The holders that have crashed, until the dispatcher has ended their leases.
        self.dead_holders: list[str] = []
        if any(options.is_job for options in launcher.config.options.values()):
            # Its jobs go to others after a lease, and then only a new one can run more here.
            child = SupervisedChild(children, longest_freeze=launcher.config.lease)
            self._jobs = Run(0, "The job runner", child)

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
                self.dead_holders.append(run.holder)
                how = f"{describe_exit(ended.exit_code)}{ended.crash_output()}"
                log.error("%s: its process %s", run.label, how)
            if self._stop_signal is not None:
                child.stop(signal_number=self._stop_signal)
            if child.process is not None:
                wake_at = min(wake_at, child.enforce(now))
            elif run is not self._jobs and (
                now >= child.not_before or (ended and not ended.exit_code)
            ):
                self._runs.remove(run)
            elif now < child.not_before:
                wake_at = min(wake_at, child.not_before)
            else:
                self._start(run, "gsyncinvoke: job runner", self._run_jobs)
        return wake_at

    def start_task(self, task_id: int, name: str, *, suspect: bool) -> None:
        run = Run(task_id, f"Task {name} {task_id}", SupervisedChild(self._children))
        self._runs.append(run)
        main = partial(self._run_task, task_id, suspect)
        self._start(run, f"gsyncinvoke: task {name} {task_id}", main)

    def _all(self) -> list[Run]:
        return [*self._runs, *filter(None, [self._jobs])]

    def _start(self, run: Run, title: str, main: Callable[[str, ControlSocket], None]) -> None:
        if self.is_stopping:
            return
        run.holder = new_holder()
        try:
            run.child.start(title, partial(main, run.holder), monotonic(), dies_with_parent=False)
        except OSError as error:
            log.error("%s cannot be forked: %s", run.label, error)

    def _run_task(self, task_id: int, suspect: bool, holder: str, control: ControlSocket) -> None:
        runner: Runner = Runner(self._launcher, task_id, lambda: _check_parent(runner, control))
        self._obey_signals(runner)
        control.send("ready")
        try:
            runner.run(holder, suspect=suspect)
        except (Declined, TaskNotFound) as reason:
            log.debug("%s", reason)
        exit_now()

    def _run_jobs(self, holder: str, control: ControlSocket) -> None:
        runner: JobRunner = JobRunner(
            self._launcher, holder, lambda: _check_parent(runner, control)
        )
        self._obey_signals(runner)

        def on_ready() -> None:
            with contextlib.suppress(ConnectionError):
                control.send("ready")
            log.info("The job workers are ready")

        try:
            runner.serve(on_ready, control.fd)
        except WorkersFailed as failure:
            log.error("The job workers will be started again: %s", failure)
        exit_now()

    def _obey_signals(self, runner: Holder) -> None:
        signal.signal(signal.SIGTERM, lambda *_: runner.drain())
        signal.signal(signal.SIGQUIT, lambda *_: runner.stop_now())
        # The dispatcher may have been told to stop while it was forking.
        if self.is_stopping:
            runner.drain()


def _check_parent(runner: Holder, control: ControlSocket) -> None:
    """The dispatcher writes nothing, so the socket is readable only when it has died."""
    if native.wait_readable(control.fd, 0):
        runner.drain()
