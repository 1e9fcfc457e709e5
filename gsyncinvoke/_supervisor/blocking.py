"""Summing the web workers' reports of lines that block them."""

import contextlib
import os
import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

import psutil

from .._os.control_socket import Inbox
from .._os.log import log
from .._protocol import blocking
from .._protocol.blocking import REPORT_INTERVAL, BlockingLine, Place, Report
from .spec import Resources

MOST_LINES = 100
_SHORTEST_SILENCE = 1.0
_PUBLISH_INTERVAL = 0.05
_TRACE_LINE = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


@dataclass
class _WebWorker:
    """What is known of one web worker, and of its present hold."""

    process: psutil.Process
    report: Report
    #: Seconds for which it has run and sent nothing.
    silent: float = 0.0
    was_asked_for_stack: bool = False
    #: Its stack, if it had to be asked for.
    stack: Sequence[Place] = ()
    #: The line that the hold is counted against, and the hold's seconds until then and until now.
    line: Place | None = None
    before_line: float = 0.0
    counted: float = 0.0


class BlockingReport:
    """Reads the pipe, logs each new line, and publishes the sums."""

    def __init__(self, resources: Resources, threshold: float) -> None:
        self._resources = resources
        self._threshold = threshold
        # A standby goes on from what its supervisor had published.
        self._lines = {
            (each.file, each.line, each.function): each
            for each in blocking.read_lines(resources.runtime)
        }
        self._logged = set(self._lines)
        self._workers: dict[int, _WebWorker] = {}
        # Stacks do not say whose they are, so one web worker is asked at a time.
        self._asked: _WebWorker | None = None
        self._inbox = Inbox()
        self._checked_at = monotonic()
        self._published_at = 0.0
        self._has_changed = True
        self._pipe = blocking.open_pipe(resources.runtime)
        resources.children.also_wait_for(self._pipe, True)

    def close(self) -> None:
        self._resources.children.also_wait_for(self._pipe, False)
        os.close(self._pipe)

    def step(self) -> float:
        """Do what is due, and return when to call this again."""
        with contextlib.suppress(BlockingIOError):
            self._inbox.feed(os.read(self._pipe, 2**16))
        messages, self._inbox.messages = self._inbox.messages, {}
        for value in messages.values():
            with contextlib.suppress(psutil.Error):
                self._receive(Report.parse(value))
        if (now := monotonic()) - self._checked_at >= REPORT_INTERVAL:
            # If this process was stopped, the web workers may have been too.
            self._check_silent(min(now - self._checked_at, 2 * REPORT_INTERVAL))
            self._checked_at = now
        if self._has_changed:
            if now < self._published_at + _PUBLISH_INTERVAL:
                return self._published_at + _PUBLISH_INTERVAL
            self._publish()
        return self._checked_at + REPORT_INTERVAL

    def _receive(self, report: Report) -> None:
        pid = report.sender.pid
        if (worker := self._workers.get(pid)) is None:
            worker = self._workers[pid] = _WebWorker(psutil.Process(pid), report)
        if report.line is not None:
            self._count(worker, report.line, report.stack, report.seconds)
        if report.is_over:
            self._end_hold(worker)
        worker.report, worker.silent = report, 0.0
        worker.was_asked_for_stack, worker.stack = False, ()

    def _check_silent(self, seconds: float) -> None:
        """While a C call holds the GIL, a web worker's monitor can send nothing."""
        if (asked := self._asked) is not None and asked.was_asked_for_stack:
            asked.stack = _parse_trace(self._inbox.take_trace(), asked.report.sender.hub_thread)
        self._asked = None
        for pid, worker in list(self._workers.items()):
            worker.silent += seconds
            try:
                if worker.silent > 2 * REPORT_INTERVAL:
                    self._follow_silent(worker)
            except (psutil.Error, OSError):
                self._end_hold(self._workers.pop(pid))

    def _follow_silent(self, worker: _WebWorker) -> None:
        status, sender = worker.process.status(), worker.report.sender
        if status == psutil.STATUS_ZOMBIE or not worker.process.is_running():
            raise psutil.NoSuchProcess(sender.pid)
        if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            worker.silent = 0.0
        # The hold may have begun well after the last report.
        if (held := worker.silent - 2 * REPORT_INTERVAL) < max(self._threshold, _SHORTEST_SILENCE):
            return
        if not worker.was_asked_for_stack and self._asked is None:
            self._inbox.take_trace()
            os.kill(sender.signal_to, blocking.STACK_SIGNAL)
            worker.was_asked_for_stack, self._asked = True, worker
        # With no line of the application, it is some other thread that holds the GIL.
        line = blocking.find_own_line(worker.stack, sender.roots)
        if line is not None and not blocking.is_importing(worker.stack):
            earlier = 0.0 if worker.report.is_over else worker.report.seconds
            self._count(worker, line, worker.stack, earlier + held)

    def _count(
        self, worker: _WebWorker, place: Place, stack: Sequence[Place], seconds: float
    ) -> None:
        """It only ever adds, because the sums become Prometheus counters."""
        if place not in self._lines:
            if len(self._lines) >= MOST_LINES:
                del self._lines[min(self._lines, key=lambda at: self._lines[at].total_seconds)]
            self._lines[place] = BlockingLine(*place)
        line = self._lines[place]
        if worker.line != place:
            worker.line, worker.before_line = place, worker.counted
            line.count += 1
        line.total_seconds += max(0.0, seconds - worker.counted)
        worker.counted = max(worker.counted, seconds)
        line.longest_seconds = max(line.longest_seconds, worker.counted - worker.before_line)
        self._has_changed = True
        if place not in self._logged:
            self._logged.add(place)
            frames = traceback.format_list([(*each, None) for each in reversed(stack)])
            log.warning(
                "%s:%d in %s has blocked a web worker (pid %d) for %.2f s, and with it all of its "
                "other requests. `gsyncinvoke status` counts each further time.\n%s",
                *(*place, worker.process.pid, seconds, "".join(frames).rstrip()),
            )

    def _end_hold(self, worker: _WebWorker) -> None:
        self._has_changed = self._has_changed or worker.line is not None
        worker.line, worker.counted = None, 0.0

    def _publish(self) -> None:
        held_by = {worker.line for worker in self._workers.values()}
        for place, line in self._lines.items():
            line.is_blocking = place in held_by
        self._published_at = monotonic()
        # If the disk is full, the next step tries again.
        with contextlib.suppress(OSError):
            blocking.write_lines(self._resources.runtime, list(self._lines.values()))
            self._has_changed = False


def _parse_trace(trace: str, thread: int) -> list[Place]:
    """faulthandler writes the innermost frame first, and escapes all that is not ASCII."""
    trace = trace.partition(f"{thread:016x}")[2].partition("\n\n")[0]
    trace = _ESCAPE.sub(lambda found: chr(int(found[found.lastindex or 0], 16)), trace)
    return [(file, int(line), function) for file, line, function in _TRACE_LINE.findall(trace)]
