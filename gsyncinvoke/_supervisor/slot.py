"""Keeping a live worker in one slot, and killing one that is stuck: a timeout's third layer."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .._core.text import describe_exit
from .._os.children import OVERSTAYED, Child, Children, Forker, SupervisedChild
from .._os.log import log
from .._protocol import slots
from .._protocol.counters import Counters
from .._protocol.report import current_action
from .._protocol.table import State, Table
from .._worker.config import WorkerConfig

# A debugger or a profiler stops a process for a moment.
_SHORTEST_FREEZE = 1.0
_LONGEST_IDLE_WHEN_RETIRED = 5.0


class Grace(NamedTuple):
    """Seconds that a retiring worker gets for its call, and in all. Its own bounds apply too."""

    for_call: float = math.inf
    in_all: float = math.inf


FINISH = Grace()
# The server has gone, so nobody waits for a call that still runs.
DRAIN = Grace(for_call=5.0)
ABANDON = Grace(for_call=0.0)
AT_ONCE = Grace(for_call=0.0, in_all=1.0)


class Slot:
    """The supervisor's side of one slot."""

    _config: WorkerConfig

    def __init__(
        self,
        table: Table,
        index: int,
        children: Children,
        prepare: Callable[[int, bool], tuple[WorkerConfig, Forker]],
    ) -> None:
        """`prepare` gets the index, and whether the worker is the slot's first."""
        self._table = table
        self._index = index
        self._cells = slots.SupervisorSlot(table, index)
        self._counters = Counters(table, index)
        self._child = SupervisedChild(children)
        self._prepare = prepare
        self._is_first = True
        #: Why the last worker could not start.
        self.failure: str | None = None
        #: The last worker did not leave as it was asked to, and the next is not ready.
        self.is_lost = False
        self._forget_worker()

    def _forget_worker(self) -> None:
        self.is_ready = False
        self._calls_at_start = self._table.calls[self._index]
        # The ticket of a claim that has not become a call, and when the worker must have acted.
        self._stalled = (0, math.inf)
        self._call_must_end_by = self._must_leave_by = math.inf
        # The time that the worker has missed, and why it is killed.
        self._missed: float | None = None
        self._kill_message: str | None = None
        self._crash_output = ""

    @property
    def is_empty(self) -> bool:
        return self._child.process is None

    @property
    def is_starting(self) -> bool:
        return not self.is_empty and not self.is_ready

    def step(self, now: float, *, wanted: bool, may_start: bool, quiet: bool) -> float:
        """Do what is due, and return when to call this again."""
        child = self._child
        if (process := child.process) is not None:
            self._note_ready(process)
            if process.exit_code is not None:
                self._record_exit(process, process.exit_code, now, quiet)
        if child.process is None:
            if not wanted:
                self._is_first, self.is_lost, self.failure = True, False, None
            if not (wanted and may_start):
                return math.inf
            if now >= child.not_before:
                self._start(now)
        if child.process is None:
            return child.not_before
        if not wanted:
            self.retire(now)
        return self._enforce(child.process, now)

    def retire(self, now: float, grace: Grace = FINISH) -> None:
        """Have the worker leave after its call."""
        if (process := self._child.process) is None:
            return
        if not self._table.retire[self._index]:
            slots.ask_to_retire(self._table, self._index)
            process.nudge()
        if self._state == State.STARTING and (grace != FINISH or not self.is_ready):
            process.kill()
        self._call_must_end_by = min(self._call_must_end_by, now + grace.for_call)
        self._child.stop(now + grace.in_all)

    def reset_backoff(self) -> None:
        self._child.reset_backoff()

    @property
    def _state(self) -> int:
        return self._table.state[self._index]

    def _start(self, now: float) -> None:
        self._config, forker = self._prepare(self._index, self._is_first)
        self._cells.begin_start(now, now + self._config.settings.start_timeout)
        try:
            self._cells.set_pid(self._child.start_with(forker, now).pid)
        except OSError as error:
            self._cells.record_exit(1)
            name = self._config.settings.name
            self.failure = f"Pool {name!r} worker {self._index} cannot be forked: {error}"
            log.error("%s", self.failure)
            return
        if not self._is_first:
            self._counters.count_restart()
        self._is_first = False

    def _note_ready(self, process: Child) -> None:
        if not self.is_ready and self._kill_message is None and self._child.is_ready:
            self.is_ready, self.is_lost, self.failure = True, False, None
            level = log.debug if self._config.factory else log.info
            level("%s started", self._config.label(process.pid))

    def _enforce(self, process: Child, now: float) -> float:
        table, index = self._table, self._index
        # A worker that has a due time is killed at that time, frozen or not.
        self._child.longest_freeze = math.inf if table.due[index] else self._longest_silence
        if self._state == State.BUSY and now >= self._call_must_end_by:
            self._child.stop(now)
        wake = self._child.enforce(now, lambda reason: self._kill(process, reason))
        if process.killed:
            return math.inf
        if now < (due := table.due[index] or self._due_when_idle(process, now)):
            self._missed = None
            return min(due, wake, self._call_must_end_by if self._state == State.BUSY else due)
        if self._missed != due:
            # From here on the worker takes no new call, so the kill cannot hit another call.
            slots.ask_to_retire(table, index)
            process.nudge()
            if not self.is_ready and self._state == State.STARTING:
                # This start has failed, even if it ends before the kill.
                self._kill_message = (
                    f"{self._config.label(process.pid)} {self._overrun(process, now)}"
                )
            process.ask_for_stack(now)
            self._missed = due
            return now
        if now < process.stack_by:
            return min(process.stack_by, wake)
        self._kill(process, self._overrun(process, now))
        return math.inf

    @property
    def _longest_silence(self) -> float:
        return max(self._config.settings.kill_after, _SHORTEST_FREEZE)

    def _due_when_idle(self, process: Child, now: float) -> float:
        """When the worker must have begun its claimant's call, taken the claim back, or left."""
        if self._table.retire[self._index]:
            self._must_leave_by = min(self._must_leave_by, now + _LONGEST_IDLE_WHEN_RETIRED)
        ticket = slots.stalled_claim(self._table, self._index, now)
        if not ticket or ticket != self._stalled[0]:
            self._stalled = (ticket, math.inf)
        elif self._stalled[1] == math.inf:
            # The claimant may be the one that has stalled. A live worker then frees the slot.
            process.nudge()
            self._stalled = (ticket, now + self._longest_silence)
        return min(self._stalled[1], self._must_leave_by)

    def _activity(self, process: Child) -> str:
        if self._state == State.BUSY:
            return f"in {current_action(self._table, self._index)!r}"
        if self._state == State.IDLE:
            return "between calls"
        if self._state == State.STARTING:
            return "in its start"
        if "exiting" in process.inbox.messages:
            return "in its exit (a thread, an executor's job or an atexit function)"
        return "in its stop hook"

    def _overrun(self, process: Child, now: float) -> str:
        seconds = now - self._table.since[self._index]
        if self._state == State.STARTING:
            return f"has not started after {seconds:.1f} s (start_timeout)"
        after = "" if self._state == State.IDLE else f" after {seconds:.1f} s"
        return f"is stuck {self._activity(process)}{after}"

    def _kill(self, process: Child, reason: str) -> None:
        if reason == OVERSTAYED:
            reason = f"is still {self._activity(process)}, and must stop"
        label = self._config.label(process.pid)
        self._crash_output = process.crash_output()
        self._kill_message = f"{label} {reason}; killing it{self._crash_output}"
        if self.is_ready:
            log.error("%s", self._kill_message)
        process.kill()

    def _record_exit(self, process: Child, code: int, now: float, quiet: bool) -> None:
        table, index, messages = self._table, self._index, process.inbox.messages
        state, activity = self._state, self._activity(process)
        if state == State.BUSY:
            ran = now - (table.since[index] or now)
            self._counters.end_call("timeout" if self._missed else "lost", ran)
            self._crash_output = self._crash_output or process.crash_output()
            if self._config.factory:
                # A private pool's caller reads this file as soon as the exit is recorded.
                with contextlib.suppress(OSError):
                    path = Path(self._config.runtime.path, f"stack.{index}")
                    path.write_text(f"{table.incarnation[index]}{self._crash_output}", "utf-8")
        self._cells.record_exit(code)
        # Killed at its start only because it was no longer wanted.
        dismissed = process.killed and self._kill_message is None
        started = self.is_ready and state != State.STARTING
        worked = "leaving" in messages or table.calls[index] > self._calls_at_start
        self._child.collect(now, started=started or dismissed, worked=worked or dismissed)
        label = self._config.label(process.pid)
        if not dismissed:
            self.is_lost = process.killed or not started or "leaving" not in messages
        if dismissed or (self.is_ready and process.killed):
            pass  # The kill has been logged, if it was worth it.
        elif not started:
            text = self._note_failed_start(process, label)
            if not quiet:
                log.error("%s\nThe next try is in %.1f s", text, self._child.not_before - now)
        elif "leaving" not in messages or code:
            where = "" if state == State.IDLE else f" {activity}"
            output = self._crash_output or process.crash_output()
            log.error("%s %s%s%s", label, describe_exit(code), where, output)
        elif messages["leaving"]:
            log.info("%s is replaced: %s", label, messages["leaving"])
        self._forget_worker()

    def _note_failed_start(self, process: Child, label: str) -> str:
        """Returns the text for the log, which does not repeat a traceback."""
        earlier = self.failure or ""
        how, output = process.describe_failed_start()
        self.failure = self._kill_message or f"{label} {how}:{output}".rstrip(":")
        return f"{label} {how}, as before" if output and earlier.endswith(output) else self.failure
