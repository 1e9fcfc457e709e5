"""What carries a pool's calls: a client of real workers, or `inline`."""

from typing import Any, Protocol

from .._core.worker_info import WorkerInfo
from .._protocol.codec import Payload
from .call import Call
from .waiters import Steps

# The kind of a worker's frame, and its value. That of FAILURE is the exception, which is not
# raised here because a generator would turn a StopIteration into a RuntimeError.
Reply = tuple[int, Any]


class Transport(Protocol):
    """A call whose stage is HELD after a step takes further steps, or must be abandoned."""

    is_closed: bool

    def perform(self, call: Call, max_waiting: int | None) -> Steps[Reply]: ...

    def perform_everywhere(self, call: Call) -> Steps[list[Reply]]:
        """Run a copy of the call on each worker."""

    def resume(self, call: Call, kind: int, action: str, payload: Payload) -> Steps[Reply]: ...

    def abandon(self, call: Call) -> None: ...

    def worker_info(self) -> list[WorkerInfo]: ...
