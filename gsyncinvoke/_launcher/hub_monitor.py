"""In a web worker: noticing that a greenlet holds the hub, and finding the line that does it.

Each greenlet switch stores the time. A thread looks at that time, and samples the stack of a
greenlet that has run for long. gevent's own monitor knows neither how long a hold lasted, nor
whether the process was only stopped.
"""

import contextlib
import faulthandler
import itertools
import os
import resource
import signal
import sys
from _thread import get_native_id
from collections import deque
from select import PIPE_BUF
from time import monotonic, process_time
from typing import Any

import greenlet
from gevent import get_hub

from .._core import own_code
from .._os import native
from .._os.control_socket import encode_message
from .._protocol import blocking
from .._protocol.blocking import Place, Report, Sender
from .._protocol.runtime import Runtime

_LOOKS_PER_THRESHOLD = 3
# A hold that goes on is reported from this many seconds, when enough samples agree on its line.
_SHORTEST_OPEN_REPORT = 0.5
_USAGE_OF = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class _Hold:
    """One greenlet's run between two switches. Each sample stands for the time since the last."""

    def __init__(self, since: float, sender: Sender) -> None:
        self.since = self._sampled_at = since
        self._sender = sender
        self._seconds: dict[Place, float] = {}
        self._stacks: dict[Place, list[Place]] = {}
        self._leader: Place | None = None
        self.last_stack: list[Place] = []

    @property
    def seconds(self) -> float:
        return sum(self._seconds.values())

    def skip(self, seconds: float) -> None:
        self._sampled_at += seconds

    def add(self, stack: list[Place], now: float) -> None:
        seconds, self._sampled_at, self.last_stack = now - self._sampled_at, now, stack
        if seconds > 0 and not blocking.is_importing(stack):
            # A library may block after the view has returned, as Flask does to make JSON.
            line = blocking.find_own_line(stack, self._sender.roots) or stack[0]
            self._seconds[line] = self._seconds.get(line, 0.0) + seconds
            self._stacks[line] = stack

    def report(self, *, is_over: bool) -> Report:
        """Once a line is reported, only a clear leader replaces it: a loop has several lines."""
        first = max(self._seconds, key=self._seconds.__getitem__)
        if self._leader is None or self._seconds[first] > 2 * self._seconds[self._leader]:
            self._leader = first
        return Report(self._sender, self._leader, self._stacks[self._leader], self.seconds, is_over)


class _StopDetector:
    """Tells why this thread woke late: the process was stopped, or a C call held the GIL.

    A thread that waits for the GIL wakes once in each switch interval, and the kernel counts that.
    """

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._last = self._read()

    def seconds_stopped(self) -> float:
        """Since the last call."""
        before, self._last = self._last, self._read()
        elapsed, cpu, wakeups = (new - old for new, old in zip(self._last, before, strict=True))
        late = elapsed - self._interval
        # Two wakeups are not waits for the GIL: one ends the sleep, and one the stop.
        running = max((wakeups - 2) * sys.getswitchinterval(), cpu - self._interval)
        return late if late > self._interval and running < late / 4 else 0.0

    @staticmethod
    def _read() -> tuple[float, float, float]:
        return monotonic(), process_time(), resource.getrusage(_USAGE_OF).ru_nvcsw


class HubMonitor:
    """Reports to the supervisor each time that the hub is held for over `threshold` seconds."""

    def __init__(self, runtime: Runtime, threshold: float, modules: list[str]) -> None:
        self._pipe = blocking.open_pipe(runtime)
        self._threshold = threshold
        self._interval = min(threshold / _LOOKS_PER_THRESHOLD, blocking.REPORT_INTERVAL / 2)
        pid = os.getpid()
        self._sender = Sender(pid, own_code.find_roots(modules), native.get_ident(), pid)
        # When the running greenlet was switched to. 0 while the hub or the main greenlet runs.
        self._since = [0.0]
        # The start and end of each hold that was long enough.
        self._ended: deque[tuple[float, float]] = deque(maxlen=16)
        self._hold: _Hold | None = None
        self._numbers = itertools.count()
        self._reported_at = 0.0

    def start(self) -> None:
        """Call it in the main greenlet."""
        hub, main, earlier = get_hub(), greenlet.getcurrent(), greenlet.gettrace()
        since, ended, threshold = self._since, self._ended, self._threshold

        def on_switch(event: Any, pair: Any) -> None:
            now = monotonic()
            if since[0] and now - since[0] > threshold:
                ended.append((since[0], now))
            since[0] = 0.0 if pair[1] is hub or pair[1] is main else now
            if earlier is not None:
                earlier(event, pair)

        greenlet.settrace(on_switch)
        faulthandler.register(blocking.STACK_SIGNAL, self._pipe)
        native.start_new_thread(self._watch, ())

    def _watch(self) -> None:
        """The thread. It must use nothing that gevent patches, and import nothing."""
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {blocking.STACK_SIGNAL})
        if sys.platform == "linux":
            self._sender = self._sender._replace(signal_to=get_native_id())
        stops = _StopDetector(self._interval)
        while True:
            if (report := self._look(stops)) is None:
                native.sleep(self._interval)
            else:
                # Look again at once: the write releases the GIL, and a new hold may then begin.
                self._send(report)

    def _look(self, stops: _StopDetector) -> Report | None:
        since, stack = self._since[0], []
        if since and monotonic() - since >= self._interval:
            stack = _read_stack(self._sender.hub_thread)
        now, is_same_hold = monotonic(), self._since[0] == since
        stopped, hold, report = stops.seconds_stopped(), self._hold, None
        if hold is not None and hold.since != since:
            hold.skip(stopped)
            report, self._hold = self._finish(hold), None
        if stack and is_same_hold:
            self._hold = self._hold or _Hold(since, self._sender)
        if (hold := self._hold) is not None:
            hold.skip(stopped)
            if stack and is_same_hold:
                hold.add(stack, now)
        if report is None and now - self._reported_at >= blocking.REPORT_INTERVAL:
            if hold is not None and hold.seconds > max(self._threshold, _SHORTEST_OPEN_REPORT):
                return hold.report(is_over=False)
            return Report(self._sender)
        return report

    def _finish(self, hold: _Hold) -> Report | None:
        while self._ended:
            since, end = self._ended.popleft()
            if since == hold.since:
                hold.add(hold.last_stack, end)
                break
        return hold.report(is_over=True) if hold.seconds > self._threshold else None

    def _send(self, report: Report) -> None:
        """A pipe keeps a write whole up to PIPE_BUF. If it is full, the report is lost."""
        self._reported_at = monotonic()
        kind, stack = f"{os.getpid()} {next(self._numbers)}", list(report.stack)
        at = stack.index(report.line) if report.line in stack else 0
        inner, outer = stack[:at], stack[at:]
        while True:
            data = encode_message(kind, report._replace(stack=inner + outer))
            if len(data) <= PIPE_BUF or not outer:
                break
            # Keep the innermost frames, and those just outside the reported line.
            (inner if len(inner) >= len(outer) else outer).pop()
        with contextlib.suppress(OSError):
            os.write(self._pipe, data)


def _read_stack(thread: int) -> list[Place]:
    """Innermost first. It keeps no frame, and so no argument or local value."""
    frame, stack = sys._current_frames().get(thread), []
    while frame is not None:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack
