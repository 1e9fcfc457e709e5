"""The standby: a sleeping copy of the supervisor, which takes over when the supervisor dies."""

import math
import os
import signal
from time import monotonic

from .._os.children import Child, Children

# Keeps a supervisor that cannot run from being replaced in a tight loop.
_FORK_INTERVAL = 0.2


class BecameStandby(BaseException):
    """Unwinds the stack of a new standby. `fd` reaches its end when the supervisor dies."""

    def __init__(self, fd: int) -> None:
        self.fd = fd


class Standby:
    """The supervisor's handle on its standby."""

    def __init__(self, children: Children) -> None:
        self._children = children
        self._process: Child | None = None
        self._not_before = 0.0

    def delay(self) -> None:
        self._not_before = monotonic() + _FORK_INTERVAL

    def ensure(self) -> float:
        """Fork a standby if there is none, and return when to call this again."""
        if self._process and self._process.exit_code is None:
            return math.inf
        if monotonic() >= self._not_before:
            self.delay()
            theirs, ours = os.pipe()
            try:
                pid = os.fork()
            except OSError:
                os.close(ours)
            else:
                if pid == 0:
                    os.close(ours)
                    self._children.disown()
                    raise BecameStandby(theirs)
                self._process = self._children.adopt(Child(pid, parent_death_pipe=ours))
            os.close(theirs)
        return self._not_before

    def kill(self) -> None:
        if self._process is not None:
            self._process.signal(signal.SIGKILL)
