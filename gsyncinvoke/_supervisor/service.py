"""Keeping alive a process that is not a worker, such as the tasks' dispatcher."""

import math
import os
import signal
from typing import Any

from .._core import context, discovery
from .._core.text import describe_exit
from .._os.children import Child, Children
from .._os.control_socket import ControlSocket
from .._os.log import LogFile, log
from .._protocol.runtime import Runtime
from .policy import Backoff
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
        self._children = children
        self._log_file = log_file
        self._backoff = Backoff()
        self._not_before = 0.0
        self._gone_by = math.inf
        self._stop_signal: int | None = None
        self.child: Child | None = None

    def step(self, now: float) -> float:
        name = self.definition["name"]
        if (child := self.child) is not None and child.exit_code is not None:
            self.child = None
            if child.exit_code and self._stop_signal is None:
                how = describe_exit(child.exit_code)
                log.error("The %s (pid %d) %s%s", name, child.pid, how, child.crash_output())
            started = "ready" in child.inbox.messages
            lived = now - child.born
            self._not_before = now + self._backoff.after_death(
                started=started, worked=False, lived=lived
            )
        if (child := self.child) is not None:
            if now >= min(self._gone_by, (child.frozen_since or math.inf) + _LONGEST_FREEZE):
                child.kill()
            elif self._stop_signal is not None:
                # Repeated, since a process that has just been forked has no handler for it yet.
                child.signal(self._stop_signal)
                return now + (0.5 if "ready" in child.inbox.messages else 0.02)
        elif self._stop_signal is None:
            if now < self._not_before:
                return self._not_before
            try:
                self.child = self._children.fork(f"gsyncinvoke: {name}", self._main)
            except OSError as error:
                log.error("The %s cannot be forked: %s", name, error)
                self._not_before = now + self._backoff.after_death(
                    started=False, worked=False, lived=0
                )
        return math.inf

    def close(self, now: float, *, hurry: bool) -> None:
        self._stop_signal = signal.SIGQUIT if hurry else self._stop_signal or signal.SIGTERM
        self._gone_by = min(self._gone_by, now + (_HURRIED if hurry else _LONGEST_DRAIN))

    def _main(self, link: ControlSocket) -> None:
        os.environ[context.RUNTIME_VARIABLE] = self._runtime.path
        entry = discovery.resolve(self.definition["entry"])
        temp_dir = os.path.dirname(self._runtime.path)
        entry(self.definition["argument"], self._spec, temp_dir, self._log_file, link)
