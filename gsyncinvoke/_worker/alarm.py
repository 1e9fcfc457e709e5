"""SIGALRM, the second of the three layers of a timeout."""

# The `signal` module wraps these in enum conversions that cost more than the system calls.
from _signal import pthread_sigmask, setitimer, signal  # type: ignore[import-not-found]
from collections.abc import Callable
from signal import ITIMER_REAL, SIG_UNBLOCK, SIGALRM
from time import monotonic
from typing import Any

_ALARM = (int(SIGALRM),)
_SOONEST = 1e-5


class DeadlineReached(SystemExit):
    """Not an Exception, so that `except Exception` lets it through.

    A SystemExit, because gevent and asyncio pass those on from their loops to the main code, and
    database libraries take them to mean that a connection is in an unknown state.
    """


class Alarm:
    """Raises at most once a call, and only inside `run`, so never in the worker's own work."""

    def __init__(self) -> None:
        self.deadline = 0.0
        self.fired = False
        self._inside = False

    def set(self, deadline: float) -> None:
        self.deadline = deadline
        self.fired = False
        # The last call may have replaced the handler or blocked the signal.
        signal(_ALARM[0], self._ring)
        pthread_sigmask(SIG_UNBLOCK, _ALARM)
        setitimer(ITIMER_REAL, max(deadline - monotonic(), _SOONEST))

    def clear(self) -> None:
        setitimer(ITIMER_REAL, 0)

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Once the deadline has passed in `fn`, it has timed out, whatever it returns or raises."""
        try:
            try:
                self._inside = True
                self.check()
                value = fn(*args, **kwargs)
            finally:
                self._inside = False
        except DeadlineReached:
            raise
        except BaseException:
            self.check()
            raise
        self.check()
        return value

    def run_anyway(self, fn: Callable[..., Any], /, *args: Any) -> Any:
        """For hooks that must run even after the deadline, where only the kill bounds them."""
        if self.fired:
            return fn(*args)
        try:
            self._inside = True
            return fn(*args)
        finally:
            self._inside = False

    def check(self) -> None:
        if monotonic() >= self.deadline:
            self.fired = True
            raise DeadlineReached

    def _ring(self, *_: object) -> None:
        if self._inside and not self.fired:
            self.check()
            # Early, so somebody else set this timer, and thereby cancelled ours.
            setitimer(ITIMER_REAL, max(self.deadline - monotonic(), _SOONEST))


class NoAlarm(Alarm):
    """For calls in the caller's own process, where a breakpoint may take any time."""

    def set(self, deadline: float) -> None:
        self.deadline = deadline

    def clear(self) -> None:
        pass

    def check(self) -> None:
        pass
