"""The supervisor's side of a template: the process from which a preloaded pool's workers fork."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from .._core.text import describe_exit
from .._os import template_main
from .._os.child_main import few_collections
from .._os.children import Child, Children, Launch
from .._os.control_socket import ControlSocket
from .._os.log import log
from .._os.supervised import SupervisedChild
from .._worker.config import WorkerConfig
from .._worker.lifecycle import load
from .._worker.serve import serve
from . import fork_hazards

# The supervisor does nothing else while it waits for a fork.
_LONGEST_FORK = 5.0
_LONGEST_FREEZE = 1.0
_LONGEST_STOP = 5.0


class Template:
    """Keeps one pool's template running, and forks workers from it."""

    _config: WorkerConfig

    def __init__(self, children: Children, make_config: Callable[[], WorkerConfig]) -> None:
        self._child = SupervisedChild(children, _LONGEST_FREEZE)
        self._make_config = make_config
        self._is_stopping = False
        #: Why the last template could not start.
        self.failure: str | None = None

    @property
    def is_running(self) -> bool:
        return self._child.process is not None

    @property
    def can_fork(self) -> bool:
        if (process := self._child.process) is None or self._is_stopping or process.killed:
            return False
        return self._child.is_ready and process.frozen_since is None

    def step(self, now: float, *, wanted: bool, quiet: bool) -> float:
        """Do what is due, and return when to call this again."""
        child = self._child
        was_ready = child.is_ready
        if (ended := child.collect(now, worked=self._is_stopping)) and not self._is_stopping:
            self._report_exit(ended, was_ready, quiet)
        if child.process is None and wanted and now >= child.not_before:
            self._start(now)
        if (process := child.process) is None:
            return child.not_before if wanted else math.inf
        if not wanted:
            self.stop(now)
        if child.is_ready:
            self.failure = None
        if child.is_ready or process.killed:
            return child.enforce(now)
        if now < (start_by := process.born + self._config.settings.start_timeout):
            return min(start_by, child.enforce(now))
        if process.has_given_stack(now):
            process.kill()
            return math.inf
        return process.stack_by

    def stop(self, now: float) -> None:
        """If it is still wanted, `step` starts another, which imports the code anew."""
        if (process := self._child.process) is not None:
            if not self._child.is_ready:
                process.kill()
            elif not self._is_stopping:
                process.nudge()
            self._is_stopping = True
            self._child.stop(now + _LONGEST_STOP)
        self._child.reset_backoff()

    def forker(self, title: str, config: WorkerConfig) -> Launch:
        def run(control: int, parent_death_pipe: int) -> int:
            process = self._child.process
            assert process is not None
            changes = {"slot": config.slot, "max_calls": config.max_calls}
            try:
                return template_main.request_fork(
                    process.control, title, changes, _LONGEST_FORK, control, parent_death_pipe
                )
            except TimeoutError:
                process.kill()
                raise

        return Launch(title, run)

    def _start(self, now: float) -> None:
        config = self._config = self._make_config()
        self._is_stopping = False
        try:
            template_main.become_subreaper()
            title = f"gsyncinvoke: template {config.settings.name}"
            self._child.start(title, partial(_main, config), now)
        except OSError as error:
            self.failure = f"The template of pool {config.settings.name!r} cannot start: {error}"
            log.error("%s", self.failure)

    def _report_exit(self, process: Child, was_ready: bool, quiet: bool) -> None:
        label = f"The template of pool {self._config.settings.name!r} (pid {process.pid})"
        if was_ready:
            log.error(
                "%s %s. The next one imports the code that is on disk now%s",
                *(label, describe_exit(process.exit_code), process.crash_output()),
            )
            return
        how, output = process.describe_failed_start()
        if process.was_asked_for_stack:
            how = f"has not started after {self._config.settings.start_timeout:g} s (start_timeout)"
        is_repeat = output and (self.failure or "").endswith(output)
        self.failure = f"{label} {how}:{output}".rstrip(":")
        if not quiet:
            log.error("%s", f"{label} {how}, as before" if is_repeat else self.failure)


def _main(config: WorkerConfig, control: ControlSocket) -> None:
    with few_collections():
        loaded = load(config)
    config.log_file.install()
    our_fds = {control.fd, config.log_file.fd}
    for hazard in fork_hazards.prepare_for_forks(config.modules, our_fds):
        log.warning(
            "Pool %r has preload=True, and its import leaves %s. Make that in on_worker_start.",
            config.settings.name,
            hazard,
        )

    def run_worker(changes: dict[str, Any], own_control: ControlSocket) -> None:
        serve(replace(config, **changes), own_control, loaded)

    template_main.serve_forks(run_worker, control, [*fork_hazards.find_connections(our_fds)])
