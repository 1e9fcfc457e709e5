"""Keeping alive a process that is not a worker, such as the tasks' dispatcher."""

import math
import os
import signal
from typing import Any

from .._core import context, discovery
from .._core.text import describe_exit
from .._os.children import Children
from .._os.control_socket import ControlSocket
from .._os.log import LogFile, log
from .._os.supervised import SupervisedChild
from .._protocol.runtime import Runtime
from .spec import Spec

_LONGEST_DRAIN = 3600.0
_HURRIED = 3.0
_LONGEST_FREEZE = 60.0


class Service:
    """TERM asks the process to finish what it has begun, and QUIT to stop at once."""

    def __init__(
        self,
        definition: dict[str, Any],
        runtime: Runtime,
        spec: Spec,
        children: Children,
        log_file: LogFile,
    ) -> None:
        self.definition = definition
        self._runtime = runtime
        self._spec = spec
        self._log_file = log_file
        self._stop_signal: int | None = None
        self.child = SupervisedChild(children, _LONGEST_FREEZE)

    @property
    def has_stopped(self) -> bool:
        return self._stop_signal is not None and self.child.process is None

    def step(self, now: float) -> float:
        name, child = self.definition["name"], self.child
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

    def close(self, now: float, *, hurry: bool) -> None:
        self._stop_signal = signal.SIGQUIT if hurry else self._stop_signal or signal.SIGTERM
        self.child.stop(now + (_HURRIED if hurry else _LONGEST_DRAIN), self._stop_signal)

    def describe(self) -> dict[str, Any]:
        """For `status`."""
        process = self.child.process
        state = "running" if self.child.is_ready else "starting"
        return {
            "name": self.definition["name"],
            "pid": process and process.pid,
            "state": state if self._stop_signal is None else "stopping",
        }

    def _main(self, link: ControlSocket) -> None:
        os.environ[context.RUNTIME_VARIABLE] = self._runtime.path
        entry = discovery.resolve(self.definition["entry"])
        temp_dir = os.path.dirname(self._runtime.path)
        entry(self.definition["argument"], self._spec, temp_dir, self._log_file, link)
