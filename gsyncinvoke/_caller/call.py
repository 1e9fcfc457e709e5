"""One call, from its arrival to its reply."""

from .._protocol.codec import Payload
from .connections import Connection
from .sleeping import make_sleeper


class Call:
    __slots__ = (
        "action",
        "arrival",
        "budget",
        "connection",
        "deadline",
        "payload",
        "refusal",
        "sleeper",
        "ticket",
        "waits_free",
    )

    def __init__(
        self, action: str, payload: Payload, arrival: float, budget: float, patience: float | None
    ) -> None:
        self.action = action
        self.payload = payload
        self.arrival = arrival
        self.budget = budget
        # With a patience of its own for the wait, the budget starts when the call is sent.
        self.waits_free = patience is not None
        self.deadline = arrival + (budget if patience is None else patience)
        self.sleeper = make_sleeper()
        # Leaving the line sets one of these two, perhaps from another greenlet or thread.
        self.connection: Connection | None = None
        self.refusal: Exception | None = None
        self.ticket = 0
