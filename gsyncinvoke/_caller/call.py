"""One call, as a state machine with no I/O and no clock of its own.

The client tells it what has happened, and reads from it what to wait for and until when.
"""

import enum
import math
from typing import TYPE_CHECKING, Any

from .._core.batching import Batching
from .._core.errors import InvokeTimeout, WorkerLost
from .._core.text import describe_exit
from .._protocol.codec import Payload
from .._protocol.frames import EXPIRED, PINNED, STALE, Frame
from .._protocol.slots import ExitRecord

if TYPE_CHECKING:
    from .connections import Connection
    from .waiters import Waiter

# How long past the deadline a worker's own answer, such as on_exception's value, is awaited.
MARGIN = 0.07
# How long the supervisor may take to record how a worker died, and how often to look for that.
_EXIT_RECORD_TIMEOUT = 1.0
_EXIT_RECORD_INTERVAL = 0.002


class Stage(enum.Enum):
    """Where a call is."""

    UNSENT = "No worker has it. It waits for one"
    SENT = "It waits for a worker's reply"
    DISCONNECTED = "Its worker has gone. It waits to learn whether it had started"
    HELD = "It has a reply, and its worker waits for the next step of its stream or session"
    ANSWERED = "It has its last reply"
    TOO_LATE = "Its time ran out before it started"
    FAILED = "It has an error in place of a reply"
    CLOSED = "Its caller has no more use for it"


UNSENT, SENT, DISCONNECTED, HELD, ANSWERED, TOO_LATE, FAILED, CLOSED = Stage


class Call:
    """A call goes back to UNSENT only on proof that it has not started."""

    __slots__ = (
        "_give_up_at",
        "action",
        "arrival",
        "batch",
        "batching",
        "budget",
        "connection",
        "deadline",
        "error",
        "has_queue_timeout",
        "outcome",
        "payload",
        "pid",
        "pool",
        "reply",
        "size_limit",
        "slot",
        "stage",
        "ticket",
        "waiter",
        "wake_at",
        "was_held",
    )

    # The client's own, which the state machine never looks at.
    connection: "Connection | None"
    waiter: "Waiter"
    # Above 0 in a call that may join a batch: a method's, for any worker.
    size_limit: int
    # Only in a call to a batched method.
    batching: Batching | None
    batch: Any  # the Batch that it is in, or None
    outcome: tuple[int, bytes]

    reply: Frame
    error: Exception

    def __init__(
        self,
        pool: str,
        action: str,
        payload: Payload,
        arrival: float,
        budget: float,
        queue_timeout: float | None = None,
        slot: int | None = None,
    ) -> None:
        """If `queue_timeout` is set, time in the queue does not count against `budget`.

        If `slot` is set, only that slot's worker will do.
        """
        self.pool = pool
        self.action = action
        self.payload = payload
        self.arrival = arrival
        self.budget = budget
        self.slot = slot
        self.has_queue_timeout = queue_timeout is not None
        self.deadline = self.wake_at = arrival + (
            budget if queue_timeout is None else queue_timeout
        )
        self.stage = UNSENT
        self.connection = self.batching = self.batch = None
        self.ticket = self.pid = self.size_limit = 0
        self.was_held = False
        self._give_up_at = math.inf

    def copy_for(self, slot: int | None) -> "Call":
        copy = Call(self.pool, self.action, self.payload, self.arrival, self.budget, None, slot)
        copy.waiter = self.waiter
        return copy

    def deadline_if_sent(self, now: float) -> float:
        return now + self.budget if self.has_queue_timeout else self.deadline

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

    def received(self, frame: Frame) -> None:
        if frame.ticket != self.ticket:
            self._lose(f"answered another call in place of {self.action!r}", None)
        elif frame.kind == STALE:
            self._unsend()
        elif frame.kind == EXPIRED:
            self.stage = TOO_LATE
        elif frame.flags & PINNED:
            self.reply, self.was_held, self.stage = frame, True, HELD
        else:
            self.reply, self.stage = frame, ANSWERED

    def answered_in_batch(self, outcome: tuple[int, bytes]) -> None:
        self.outcome = outcome
        self.stage = ANSWERED

    def disconnected(self, now: float, last_started: int) -> None:
        """`last_started` is the highest ticket that the slot has begun."""
        if last_started < self.ticket:
            self._unsend()
        elif now >= self.deadline:
            self.refused(self.timeout_error())
        else:
            self._give_up_at = min(self.deadline, now + _EXIT_RECORD_TIMEOUT)
            self.wake_at = now
            self.stage = DISCONNECTED

    def exit_recorded(self, record: ExitRecord) -> None:
        """The record must be that of the incarnation that the call was sent to."""
        if record.last_started < self.ticket:
            self._unsend()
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
        self._unsend()

    def timeout_error(self) -> InvokeTimeout:
        return InvokeTimeout(
            f"{self.action!r} in pool {self.pool!r} did not answer within {self.budget:g} s. "
            "It may have had its effect, or may yet."
        )

    def _unsend(self) -> None:
        self.wake_at = self.deadline
        self.stage = UNSENT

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
