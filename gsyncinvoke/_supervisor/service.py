"""Keeping alive the processes that are not workers. Today the only kind is the dispatcher."""

import math
import os
import signal
from typing import Any

from .._core import context, discovery
from .._core.text import describe_exit
from .._os.child_main import few_collections
from .._os.children import SupervisedChild
from .._os.control_socket import ControlSocket
from .._os.log import log
from .spec import Resources

_LONGEST_DRAIN = 3600.0
_LONGEST_QUICK_STOP = 3.0
_LONGEST_FREEZE = 60.0


class Service:
    """One such process. TERM asks it to finish what it has begun, and QUIT to stop at once."""

    def __init__(self, definition: dict[str, Any], resources: Resources) -> None:
        self._definition = definition
        self._resources = resources
        self._stop_signal: int | None = None
        self._child = SupervisedChild(resources.children, _LONGEST_FREEZE)

    @property
    def has_stopped(self) -> bool:
        return self._stop_signal is not None and self._child.process is None

    def step(self, now: float) -> float:
        """Do what is due, and return when to call this again."""
        name, child = self._definition["name"], self._child
        if (ended := child.collect(now)) and ended.exit_code and self._stop_signal is None:
            how = describe_exit(ended.exit_code)
            log.error("The %s (pid %d) %s%s", name, ended.pid, how, ended.crash_output())
        if child.process is not None or self._stop_signal is not None:
            return child.enforce(now)
        if now >= child.not_before:
            try:
                child.start(f"gsyncinvoke: {name}", self._main, now)
                return math.inf
            except OSError as error:
                log.error("The %s cannot be forked: %s", name, error)
        return child.not_before

    def close(self, now: float, *, stop_now: bool = False) -> None:
        self._stop_signal = signal.SIGQUIT if stop_now else self._stop_signal or signal.SIGTERM
        seconds = _LONGEST_QUICK_STOP if stop_now else _LONGEST_DRAIN
        self._child.stop(now + seconds, self._stop_signal)

    def describe(self) -> dict[str, Any]:
        """For `status`."""
        process = self._child.process
        state = "running" if self._child.is_ready else "starting"
        if process is not None and process.frozen_since is not None:
            state = "frozen"
        return {
            "name": self._definition["name"],
            "pid": process and process.pid,
            "state": state if self._stop_signal is None else "stopping",
        }

    def _main(self, control: ControlSocket) -> None:
        resources = self._resources
        os.environ[context.RUNTIME_VARIABLE] = resources.runtime.path
        with few_collections():
            entry = discovery.resolve(self._definition["entry"])
        temp_dir = os.path.dirname(resources.runtime.path)
        entry(self._definition["argument"], resources.spec, temp_dir, resources.log_file, control)
