"""One call, as a state machine with no I/O and no clock of its own.

The client tells it what has happened, and reads from it what to wait for and until when.
"""

import enum
from typing import Any, Protocol

from .._core.batching import Batching
from .._core.errors import InvokeTimeout, WorkerLost, quote
from .._core.settings import Settings
from .._core.text import describe_exit
from .._core.worker_info import WorkerInfo
from .._protocol.codec import Packed, Payload
from .._protocol.frames import EXPIRED, PINNED, STALE, Reply, ReplyHeader
from .._protocol.slots import ExitRecord
from .connections import Connection
from .waiters import Steps, Waiter

# How long past the deadline a worker's own answer, such as on_exception's value, is awaited.
MARGIN = 0.07
# How long the supervisor may take to record how a worker died, and how often to look for that.
_EXIT_RECORD_TIMEOUT = 1.0
_EXIT_RECORD_INTERVAL = 0.002


class CallStage(enum.Enum):
    """Where a call is."""

    UNSENT = "No worker has it. It waits for one"
    SENT = "It waits for a worker's reply"
    DISCONNECTED = "Its worker has gone. It waits to learn whether it had started"
    HELD = "It has a reply, and its worker waits for the next step of its stream or session"
    ANSWERED = "It has its last reply"
    TOO_LATE = "Its time ran out before it started"
    FAILED = "It has an error in place of a reply"
    CLOSED = "Its caller has no more use for it"


UNSENT, SENT, DISCONNECTED, HELD, ANSWERED, TOO_LATE, FAILED, CLOSED = CallStage


class Call:
    """A call goes back to UNSENT only on proof that it has not started."""

    # Only in a call to a batched method.
    batching: Batching | None = None
    batch: Any = None  # the Batch that it is in
    answer: tuple[int, Packed]
    # Set when it is sent. The ticket stays if it comes back unstarted.
    ticket = 0
    pid: int
    reply: ReplyHeader
    error: Exception
    was_held = False

    def __init__(
        self,
        settings: Settings,
        action: str,
        is_method: bool,
        payload: Payload,
        waiter: Waiter,
        arrival: float,
        budget: float,
        queue_timeout: float | None = None,
        slot: int | None = None,
    ) -> None:
        """If `queue_timeout` is set, time in the queue does not count against `budget`.

        If `slot` is set, only that slot's worker will do.
        """
        self.settings = settings
        self.action = action
        self.is_method = is_method
        self.payload = payload
        self.waiter = waiter
        self.arrival = arrival
        self.budget = budget
        self.queue_timeout = queue_timeout
        self.slot = slot
        self.deadline = self.wake_at = arrival + (
            budget if queue_timeout is None else queue_timeout
        )
        self.connection: Connection | None = None
        self.stage = UNSENT

    @property
    def pool(self) -> str:
        return self.settings.name

    def copy_for(self, slot: int | None) -> "Call":
        """The copy joins no batch."""
        fields = self.payload, self.waiter, self.arrival, self.budget
        return Call(self.settings, self.action, False, *fields, slot=slot)

    def sent(self, ticket: int, pid: int, deadline: float) -> None:
        self.ticket, self.pid, self.deadline = ticket, pid, deadline
        self.wake_at = deadline + MARGIN
        # Last, because another thread may be reading this call.
        self.stage = SENT

    def resumed(self, action: str) -> None:
        """The next step of a stream or a session has been sent."""
        self.action = action
        self.stage = SENT

    def refused(self, error: Exception) -> None:
        self.error = error
        self.stage = FAILED

    def received(self, header: ReplyHeader) -> None:
        _, _, kind, ticket, flags, _ = self.reply = header
        if ticket != self.ticket:
            self._lose(f"answered another call in place of {self.action!r}", None)
        elif kind == STALE:
            self.reopen()
        elif kind == EXPIRED:
            self.stage = TOO_LATE
        elif flags & PINNED:
            self.was_held, self.stage = True, HELD
        else:
            self.stage = ANSWERED

    def answered_in_batch(self, answer: tuple[int, Packed]) -> None:
        self.answer = answer
        self.stage = ANSWERED

    def disconnected(self, now: float, last_started: int) -> None:
        """`last_started` is the highest ticket that the slot has begun."""
        if last_started < self.ticket:
            self.reopen()
        elif now >= self.deadline:
            self.refused(self.timeout_error())
        else:
            self._give_up_at = min(self.deadline, now + _EXIT_RECORD_TIMEOUT)
            self.wake_at = now
            self.stage = DISCONNECTED

    def exit_recorded(self, record: ExitRecord) -> None:
        """The record must be that of the incarnation that the call was sent to."""
        if record.last_started < self.ticket:
            self.reopen()
        else:
            self._lose_worker(record.exit_code)

    def time_passed(self, now: float) -> None:
        """Nothing else has happened until `now`. An unsent call must have left the queue."""
        if now < self.wake_at:
            return
        if self.stage is UNSENT:
            self.stage = TOO_LATE
        elif self.stage is SENT:
            self.refused(self.timeout_error())
        elif self.stage is DISCONNECTED:
            self.wake_at = now + _EXIT_RECORD_INTERVAL
            if now >= self._give_up_at:
                self._lose_worker(None)

    def close(self) -> None:
        if self.stage is FAILED:
            # Its traceback holds this call, and so the arguments, in a cycle.
            del self.error
        self.stage = CLOSED

    def reopen(self) -> None:
        """It is known not to have started, and is to wait for a worker again."""
        if self.queue_timeout is not None:
            self.deadline = self.arrival + self.queue_timeout
        self.wake_at = self.deadline
        self.stage = UNSENT

    def timeout_error(self) -> InvokeTimeout:
        return InvokeTimeout(
            f"{quote(self.action)} in pool {self.pool!r} did not answer within "
            f"{self.budget:g} s. It may have had its effect, or may yet."
        )

    def _lose_worker(self, exit_code: int | None) -> None:
        self._lose(f"{describe_exit(exit_code)} in {self.action!r}", exit_code)

    def _lose(self, what: str, exit_code: int | None) -> None:
        self.refused(
            WorkerLost(
                f"Worker {self.pid} of pool {self.pool!r} {what}, which may have had its effect. "
                "The server's error log has more.",
                pid=self.pid,
                exit_code=exit_code,
            )
        )


class Transport(Protocol):
    """What carries a pool's calls: a client of real workers, or `inline`.

    A call whose stage is HELD after a step takes further steps, or must be abandoned.
    """

    @property
    def is_closed(self) -> bool: ...

    def perform(self, call: Call) -> Steps[Reply]: ...

    def perform_everywhere(self, call: Call) -> Steps[list[Reply]]:
        """Run a copy of the call on each worker."""

    def resume(self, call: Call, kind: int, action: str, payload: Payload) -> Steps[Reply]: ...

    def abandon(self, call: Call) -> None: ...

    def worker_info(self) -> list[WorkerInfo]: ...
