"""The rules for a child that its parent looks after: a worker, the dispatcher or a task runner."""

import math
from collections.abc import Callable

from .children import Child, Children, Launch
from .control_socket import ControlSocket
from .log import log

# The reasons for a kill.
FROZEN = "is stopped by a signal"
OVERSTAYED = "has not stopped in time"

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
# A process that did start may have been killed from outside, and is wanted back sooner.
_LONGEST_PAUSE_IF_STARTED = 1.0
_SHORTEST_GOOD_LIFE = 1.0
_SIGNAL_INTERVAL = 0.5
_SIGNAL_INTERVAL_WHILE_STARTING = 0.02


class Backoff:
    """Spaces out the starts of a process that keeps dying before it does any work."""

    def __init__(self) -> None:
        self._pause = 0.0

    def after_death(self, *, started: bool, worked: bool, lived: float) -> float:
        """Seconds until the next start."""
        if started and (worked or lived > _SHORTEST_GOOD_LIFE):
            self._pause = 0.0
        else:
            longest = _LONGEST_PAUSE_IF_STARTED if started else _LONGEST_PAUSE
            self._pause = min(max(self._pause * 2, _FIRST_PAUSE), longest)
        return self._pause


class SupervisedChild:
    """Holds one process at a time: starts it, stops it, kills it, and delays the next start.

    The owner calls `collect` and `enforce` after each `Children.wait`. The process sends "ready"
    on its control socket once it has started and has set its signal handlers.
    """

    def __init__(self, children: Children, longest_freeze: float = math.inf) -> None:
        self._children = children
        self._backoff = Backoff()
        self._stop_signal: int | None = None
        self._stop_by = math.inf
        #: A process that a signal has stopped for this many seconds is killed.
        self.longest_freeze = longest_freeze
        #: The earliest time for the next start.
        self.not_before = 0.0
        self.process: Child | None = None

    @property
    def is_ready(self) -> bool:
        return self.process is not None and "ready" in self.process.inbox.messages

    def start(
        self,
        title: str,
        main: Callable[[ControlSocket], None],
        now: float,
        *,
        dies_with_parent: bool = True,
    ) -> Child:
        """Fork a process that runs `main`. An OSError counts as a failed start."""
        forker = self._children.forker(title, main, dies_with_parent=dies_with_parent)
        return self.launch(forker, now)

    def launch(self, launch: Launch, now: float) -> Child:
        self._stop_signal, self._stop_by = None, math.inf
        try:
            self.process = self._children.start(launch)
        except OSError:
            self.not_before = now + self._backoff.after_death(started=False, worked=False, lived=0)
            raise
        return self.process

    def stop(self, by: float = math.inf, signal_number: int | None = None) -> None:
        """Have `enforce` send that signal until the process ends, and kill it at the time `by`."""
        self._stop_by = min(self._stop_by, by)
        self._stop_signal = signal_number

    def collect(
        self, now: float, *, started: bool | None = None, worked: bool = False
    ) -> Child | None:
        """Return the process if it has ended, once, and set `not_before`."""
        if (process := self.process) is None or process.exit_code is None:
            return None
        self.not_before = now + self._backoff.after_death(
            started=self.is_ready if started is None else started,
            worked=worked,
            lived=now - process.born,
        )
        self.process = None
        return process

    def enforce(self, now: float, kill: Callable[[str], None] | None = None) -> float:
        """Signal or kill the process as is due, and return when to call this again.

        `kill` replaces the plain logged kill. It gets the reason.
        """
        if (process := self.process) is None or process.killed:
            return math.inf
        thaw_by = (process.frozen_since or math.inf) + self.longest_freeze
        if now >= (kill_at := min(thaw_by, self._stop_by)):
            reason = FROZEN if now >= thaw_by else OVERSTAYED
            if kill is None:
                log.error("%r (pid %d) %s; killing it", process.title, process.pid, reason)
                process.kill()
            else:
                kill(reason)
            return math.inf
        if self._stop_signal is None:
            return kill_at
        # Repeated, because a process that has just been forked has no handler for it yet.
        process.signal(self._stop_signal)
        interval = _SIGNAL_INTERVAL if self.is_ready else _SIGNAL_INTERVAL_WHILE_STARTING
        return min(kill_at, now + interval)

    def reset_backoff(self) -> None:
        """For when the code has changed, so that the last failure says nothing of the next."""
        self._backoff, self.not_before = Backoff(), 0.0
