"""Keeping a live worker in one row of a table: the third layer of a timeout."""

import math
from collections.abc import Callable
from functools import partial

from .._core.text import describe_exit
from .._os.children import Child, Children
from .._os.log import log
from .._protocol import slots
from .._protocol.counters import Counters, Outcome
from .._protocol.report import current_action
from .._protocol.table import State, Table
from .._worker.config import WorkerConfig
from .._worker.serve import serve
from .policy import ENDLESS, Backoff, Grace

# A debugger or a profiler stops a process for a moment.
_SHORTEST_FREEZE = 1.0


class Slot:
    _post: WorkerConfig

    def __init__(
        self,
        table: Table,
        row: int,
        children: Children,
        make_post: Callable[[int, bool], WorkerConfig],
    ) -> None:
        self._table = table
        self._row = row
        self._cells = slots.SupervisorSlot(table, row)
        self._counters = Counters(table, row)
        # The ticket of a claim that has not become a call, and when it was first seen.
        self._stalled = (0, math.inf)
        self._children = children
        self._make_post = make_post
        self._backoff = Backoff()
        self._not_before = 0.0
        self._is_first = True
        self._calls_at_start = 0
        self._ready = False
        # The time in the table that the worker has missed.
        self._condemned: float | None = None
        self._gone_by = math.inf
        self._verdict: str | None = None
        self.child: Child | None = None
        # Why the last worker could not start.
        self.failure: str | None = None

    @property
    def is_starting(self) -> bool:
        return self.child is not None and not self._ready

    @property
    def is_ready(self) -> bool:
        return self.child is not None and self._ready

    def step(self, now: float, *, wanted: bool, may_start: bool, quiet: bool) -> float:
        """Do what is due, and return when to look again."""
        if self.child is not None:
            self._note_ready(self.child)
            if self.child.exit_code is not None:
                self._bury(self.child, self.child.exit_code, now, quiet)
        if self.child is None:
            if not wanted:
                self._is_first = True
            if not (wanted and may_start):
                return math.inf
            if now >= self._not_before:
                self._start(now)
        if self.child is None:
            return self._not_before
        if not wanted:
            self.retire(now)
        return self._enforce(self.child, now)

    def retire(self, now: float, grace: Grace = ENDLESS) -> None:
        """Have the worker leave after its call."""
        if (child := self.child) is None:
            return
        if not self._table.retire[self._row]:
            slots.ask_to_retire(self._table, self._row)
            child.nudge()
        state = self._table.state[self._row]
        if state == State.STARTING and (grace != ENDLESS or not self._ready):
            self._gone_by = now
        else:
            seconds = grace.for_call if state == State.BUSY else grace.for_hook
            self._gone_by = min(self._gone_by, now + seconds)

    def forgive(self) -> None:
        """The code has changed, so the last failure says nothing of the next start."""
        self._backoff, self._not_before = Backoff(), 0.0

    def _start(self, now: float) -> None:
        table, row = self._table, self._row
        post = self._post = self._make_post(row, self._is_first)
        self._cells.begin_start(now, now + post.settings.start_timeout)
        self._ready, self._condemned, self._verdict, self._gone_by = False, None, None, math.inf
        self._calls_at_start = table.calls[row]
        title = f"gsyncinvoke: worker {post.settings.name} {row}"
        try:
            self.child = self._children.fork(title, partial(serve, post))
        except OSError as error:
            self._cells.record_exit(1)
            self.failure = f"Pool {post.settings.name!r} worker {row} cannot be forked: {error}"
            self._not_before = now + self._backoff.after_death(started=False, worked=False, lived=0)
            log.error("%s", self.failure)
            return
        self._cells.set_pid(self.child.pid)
        if not self._is_first:
            self._counters.count_restart()
        self._is_first = False

    def _note_ready(self, child: Child) -> None:
        if not self._ready and self._verdict is None and "ready" in child.inbox.messages:
            self._ready, self.failure = True, None
            level = log.debug if self._post.factory else log.info
            level("%s started", self._post.label(child.pid))

    def _enforce(self, child: Child, now: float) -> float:
        if child.killed:
            return math.inf
        table, row = self._table, self._row
        due = table.due[row] or self._answer_by(child, now)
        thaw_by = math.inf
        if child.frozen_since is not None and not table.due[row]:
            thaw_by = child.frozen_since + max(self._post.settings.kill_after, _SHORTEST_FREEZE)
        if now >= thaw_by:
            self._kill(child, "is stopped by a signal")
        elif now >= self._gone_by:
            if table.state[row] == State.STARTING:
                child.kill()
            else:
                self._kill(child, f"is still in {self._whereabouts()}, and must stop")
        elif now < due:
            self._condemned = None
            return min(due, thaw_by, self._gone_by)
        elif self._condemned != due:
            # From here on it takes no other call, so the kill cannot hit an innocent one.
            slots.ask_to_retire(table, row)
            child.nudge()
            if not self._ready and table.state[row] == State.STARTING:
                # This start has failed, even if it ends before the kill.
                self._verdict = f"{self._post.label(child.pid)} {self._overrun(now)}"
            child.ask_for_stack()
            self._condemned = due
            return now
        elif now < child.stack_by:
            return min(child.stack_by, self._gone_by)
        else:
            self._kill(child, self._overrun(now))
        return math.inf

    def _answer_by(self, child: Child, now: float) -> float:
        """When an idle worker must have begun its claimant's call, or taken the claim back."""
        ticket = slots.stalled_claim(self._table, self._row, now)
        if not ticket or ticket != self._stalled[0]:
            self._stalled = (ticket, math.inf)
        elif self._stalled[1] == math.inf:
            # The claimant may be the one that has stalled. A live worker then frees the slot.
            child.nudge()
            self._stalled = (ticket, now + max(self._post.settings.kill_after, _SHORTEST_FREEZE))
        return self._stalled[1]

    def _whereabouts(self) -> str:
        if self._table.state[self._row] == State.BUSY:
            return repr(current_action(self._table, self._row))
        return "its stop hook"

    def _overrun(self, now: float) -> str:
        seconds = now - self._table.since[self._row]
        if self._table.state[self._row] == State.STARTING:
            return f"has not started after {seconds:.1f} s (start_timeout)"
        if self._table.state[self._row] == State.IDLE:
            return "is stuck between calls"
        return f"is stuck in {self._whereabouts()} after {seconds:.1f} s"

    def _kill(self, child: Child, verdict: str) -> None:
        self._verdict = f"{self._post.label(child.pid)} {verdict}; killing it{child.crash_output()}"
        if self._ready:
            log.error("%s", self._verdict)
        child.kill()

    def _bury(self, child: Child, code: int, now: float, quiet: bool) -> None:
        table, row = self._table, self._row
        state, action = table.state[row], current_action(table, row)
        if state == State.BUSY:
            outcome: Outcome = "timeout" if self._condemned else "lost"
            self._counters.end_call(outcome, now - (table.since[row] or now))
        self._cells.record_exit(code)
        self.child = None
        label, messages = self._post.label(child.pid), child.inbox.messages
        dismissed = child.killed and self._verdict is None
        started = self._ready and state != State.STARTING
        pause = self._backoff.after_death(
            started=started or dismissed,
            worked=dismissed or "leaving" in messages or table.calls[row] > self._calls_at_start,
            lived=now - child.born,
        )
        self._not_before = now + pause
        if dismissed or (self._ready and child.killed):
            return
        if not started:
            how = (
                "could not start" if "failed" in messages else f"{describe_exit(code)} at its start"
            )
            words, earlier = child.crash_output(), self.failure or ""
            self.failure = self._verdict or f"{label} {how}:{words}".rstrip(":")
            if not quiet:
                text = (
                    f"{label} {how}, as before"
                    if words and earlier.endswith(words)
                    else self.failure
                )
                log.error("%s\nThe next try is in %.1f s", text, pause)
        elif "leaving" not in messages or code:
            where = f" in {action!r}" if state == State.BUSY else ""
            log.error("%s %s%s%s", label, describe_exit(code), where, child.crash_output())
        elif messages["leaving"]:
            log.info("%s is replaced: %s", label, messages["leaving"])
