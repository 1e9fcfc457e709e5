"""SIGALRM, the second of the three layers of a timeout."""

import traceback

# The `signal` module wraps these in enum conversions that cost more than the system calls.
from _signal import pthread_sigmask, setitimer, signal  # type: ignore[import-not-found]
from collections.abc import Callable, Iterable
from signal import ITIMER_REAL, SIG_UNBLOCK, SIGALRM
from time import monotonic
from types import FrameType
from typing import Any

from .._core.driver import Deadline
from .canceller import Canceller

_ALARM, _UNBLOCK = int(SIGALRM), int(SIG_UNBLOCK)
_ALARMS = (_ALARM,)
_SOONEST = 1e-5
# The timer repeats until its handler has run. A signal that comes just before a sleep begins does
# not end that sleep.
_REPEAT_INTERVAL = 0.02


class DeadlineReached(SystemExit):
    """Not an Exception, so that `except Exception` lets it through.

    A SystemExit, because gevent and asyncio pass those on from their loops to the main code, and
    database libraries take them to mean that a connection is in an unknown state.
    """


class Alarm(Deadline):
    """Raises at most once a call, and only inside `run`, so never in the worker's own work."""

    is_enforced = True

    def __init__(self, kill_after: float, on_moved: Callable[[float], None]) -> None:
        super().__init__()
        # The timeout cut an import short, which can leave a package half built.
        self.broke_an_import = False
        self.canceller = Canceller(self, kill_after, self.move)
        self._on_moved = on_moved
        self._handler = self._on_signal
        self._has_interrupted = False
        self._inside = self._is_set = False

    @property
    def was_interrupted(self) -> bool:
        """The call timed out, and did not end by itself after it was cancelled."""
        return self.timed_out and (self._has_interrupted or not self.canceller.had_callback)

    def set(self, deadline: float) -> None:
        self.at, self._is_set = deadline, True
        if self.timed_out or self.canceller.is_started:
            self.timed_out = self._has_interrupted = False
            self.canceller.has_cancelled = self.canceller.had_callback = False
        # The last call may have replaced the handler or blocked the signal.
        signal(_ALARM, self._handler)
        pthread_sigmask(_UNBLOCK, _ALARMS)
        left = deadline - monotonic()
        setitimer(ITIMER_REAL, left if left > _SOONEST else _SOONEST, _REPEAT_INTERVAL)

    def move(self, deadline: float) -> None:
        """Bring the deadline forward. Any thread may do this while the call runs."""
        self.at = deadline
        self._on_moved(deadline)
        self.canceller.follow_deadline()
        setitimer(ITIMER_REAL, max(deadline - monotonic(), _SOONEST), _REPEAT_INTERVAL)

    def clear(self) -> None:
        """When this returns, no callback of the call is running, and none will run."""
        if self.canceller.is_started:
            self.canceller.clear()
        self._is_set = False
        setitimer(ITIMER_REAL, 0)

    def add_callback(self, fn: Callable[[], object], *, repeat: bool) -> None:
        self.canceller.add(fn, repeat=repeat)

    def remove_callback(self, fn: Callable[[], object]) -> None:
        self.canceller.remove(fn)

    def run(self, fn: Callable[[Any], Any], argument: Any) -> Any:
        """Once the deadline has passed in `fn`, it has timed out, whatever it returns or raises."""
        try:
            try:
                self._inside = True
                if monotonic() >= self.at:
                    self.check()
                value = fn(argument)
            finally:
                self._inside = False
        except DeadlineReached as reached:
            # Under gevent the handler runs in the hub, and does not see the call's own stack.
            self._note_imports(frame for frame, _ in traceback.walk_tb(reached.__traceback__))
            self._wait_for_callbacks()
            raise
        except BaseException:
            self.check()
            raise
        if monotonic() >= self.at:
            self.check()
        return value

    def run_anyway(self, fn: Callable[..., Any], /, *args: Any) -> Any:
        """For code that must run even after the deadline, where only the kill bounds it."""
        if self.timed_out:
            return fn(*args)
        try:
            self._inside = True
            return fn(*args)
        finally:
            self._inside = False

    def check(self) -> None:
        if monotonic() >= self.at:
            self.timed_out = True
            self._wait_for_callbacks()
            raise DeadlineReached

    def _wait_for_callbacks(self) -> None:
        """A callback that is still running would cancel the query of the next hook."""
        if self.canceller.is_started:
            self.canceller.wait()

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        now = monotonic()
        if self._is_set and now < self.at:
            # Somebody else set this timer, and thereby cancelled ours.
            setitimer(ITIMER_REAL, max(self.at - now, _SOONEST), _REPEAT_INTERVAL)
        elif self.timed_out or not self._inside:
            setitimer(ITIMER_REAL, 0)
        elif now >= self.canceller.postpones_alarm_until():
            setitimer(ITIMER_REAL, 0)
            self.timed_out = self._has_interrupted = True
            self._note_imports(_frames_of_call(frame))
            raise DeadlineReached

    def _note_imports(self, frames: Iterable[FrameType]) -> None:
        self.broke_an_import |= any(
            frame.f_code.co_filename.startswith("<frozen importlib")
            or (frame.f_code.co_name == "<module>" and "__file__" in frame.f_globals)
            for frame in frames
        )


def _frames_of_call(frame: FrameType | None) -> Iterable[FrameType]:
    while frame is not None and frame.f_code not in (Alarm.run.__code__, Alarm.run_anyway.__code__):
        yield frame
        frame = frame.f_back
