"""Cancelling a call from another thread.

Python's signal handlers do not run inside a C driver, so only a thread can stop its query.
"""

import logging
import math
import signal
from collections.abc import Callable
from time import monotonic, time

from .._core.driver import Deadline
from .._core.text import describe_error
from .._os import native
from .._os.log import log
from .._protocol.frames import Channel

# How long a cancelled call gets to end by itself, before the alarm interrupts it.
_GRACE = 0.25
# A cancel that reaches a database before its statement does is lost, so those are repeated.
_REPEAT_INTERVAL = 0.05
_CALLER_CHECK_INTERVAL = 0.02
_LONGEST_SLEEP = 3600.0

Callback = Callable[[], object]


class Canceller:
    """Runs a call's callbacks at its deadline, and notices a caller that has given up.

    Its thread starts at the first use. Callbacks run under the lock, so whoever has taken the lock
    knows that none is running.
    """

    def __init__(
        self, deadline: Deadline, kill_after: float, expire: Callable[[float], None]
    ) -> None:
        self.is_started = False
        self.has_cancelled = False
        self._deadline = deadline
        self._kill_after = kill_after
        self.had_callback = False
        self._expire = expire
        self._lock = native.RLock()
        self._wakeup = native.make_wakeup_lock()
        self._wake_at = math.inf
        self._cancelled_at = math.inf
        # Each callback, and whether it is repeated.
        self._callbacks: list[tuple[Callback, bool]] = []
        self._caller: Channel | None = None
        self._record = logging.LogRecord(
            log.name, logging.ERROR, __file__, 0, "A callback of on_cancel raised %s", (), None
        )

    def add(self, fn: Callback, *, repeat: bool) -> None:
        with self._lock:
            self._callbacks.append((fn, repeat))
            self.had_callback = True
            self._wake_by(self._deadline.at)

    def remove(self, fn: Callback) -> None:
        with self._lock:
            for at, (each, _) in enumerate(self._callbacks):
                if each is fn:
                    del self._callbacks[at]
                    return

    def watch(self, caller: Channel | None) -> None:
        """If that connection closes, the deadline moves to that moment."""
        with self._lock:
            self._caller = caller
            if caller is not None:
                self._wake_by(monotonic() + _CALLER_CHECK_INTERVAL)

    def follow_deadline(self) -> None:
        with self._lock:
            if self._callbacks:
                self._wake_by(self._deadline.at)

    def wait(self) -> None:
        with self._lock:
            pass

    def clear(self) -> None:
        with self._lock:
            self._callbacks.clear()
            self._caller = None
            self._cancelled_at = math.inf

    def postpones_alarm_until(self) -> float:
        """For the signal handler, which must not wait for the lock."""
        if not (self._callbacks or self.has_cancelled):
            return 0.0
        # The other half is for the hooks that follow the alarm.
        return min(self._cancelled_at + _GRACE, self._deadline.at + self._kill_after / 2)

    def _wake_by(self, moment: float) -> None:
        """Calls follow each other with later and later deadlines, so this seldom wakes anyone."""
        if moment >= self._wake_at:
            return
        self._wake_at = moment
        if not self.is_started:
            self.is_started = True
            native.start_new_thread(self._run, ())
        elif self._wakeup.locked():
            self._wakeup.release()

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM})
        while True:
            with self._lock:
                if monotonic() >= self._wake_at:
                    self._wake_at = self._look(monotonic())
                seconds = min(max(self._wake_at - monotonic(), 0), _LONGEST_SLEEP)
            self._wakeup.acquire(True, seconds)

    def _look(self, now: float) -> float:
        """Do what is due, and return when to look again."""
        if now < self._deadline.at and self._caller is not None:
            if not self._caller.is_closed_by_peer():
                return min(now + _CALLER_CHECK_INTERVAL, self._deadline.at)
            self._expire(now)
        if not self._callbacks:
            return math.inf
        if now < self._deadline.at:
            return self._deadline.at
        if self._deadline.timed_out:
            # The method has ended. A repeat would cancel the statements of the closing hooks.
            self._callbacks = [each for each in self._callbacks if not each[1]]
        self.has_cancelled = True
        due, self._callbacks = self._callbacks, [each for each in self._callbacks if each[1]]
        for fn, _ in due:
            try:
                fn()
            except BaseException as error:
                self._report(error)
        self._cancelled_at = min(self._cancelled_at, monotonic())
        return monotonic() + _REPEAT_INTERVAL if self._callbacks else math.inf

    def _report(self, error: BaseException) -> None:
        """Not `log.exception`, which imports modules and takes locks that gevent has patched."""
        self._record.created, self._record.args = time(), (describe_error(error),)
        for handler in log.handlers:
            handler.emit(self._record)
