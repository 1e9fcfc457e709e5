"""Driver: the user's code in a worker, and what it is told."""

from dataclasses import dataclass
from time import monotonic
from typing import Any

from .errors import ActionNotFound, InvokeError


@dataclass(frozen=True)
class Worker:
    """The process that a driver lives in."""

    index: int
    pid: int


class Request:
    """The call that a driver is serving."""

    __slots__ = ("_deadline", "action", "args", "kwargs")

    def __init__(
        self, action: str, args: tuple[Any, ...], kwargs: dict[str, Any], deadline: float
    ) -> None:
        self.action = action
        self.args = args
        self.kwargs = kwargs
        self._deadline = deadline

    def remaining(self) -> float:
        """Seconds left of the budget, never below 0."""
        return max(0.0, self._deadline - monotonic())


class Driver:
    """Subclass it. Its public methods are what callers can invoke."""

    #: The current call, from ``on_request`` to ``after_request``.
    request: Request

    def on_worker_start(self, worker: Worker) -> None:
        """Open connections here. The worker takes no call until it returns."""

    def on_worker_stop(self) -> None:
        """Close connections here. It does not run in a worker that is killed."""

    def on_request(self) -> None:
        """Runs before each call. Raise to refuse the call."""

    def after_request(self) -> None:
        """Runs after each call, however it ended."""

    def action_not_found(self) -> Any:
        """Runs in place of a method that does not exist. What it returns is the reply."""
        raise ActionNotFound(
            f"{type(self).__name__} has no public method {self.request.action!r}. Only methods "
            "can be called: no hook, attribute or property, and no name that starts with '_'."
        )

    def on_exception(self, error: InvokeError) -> Any:
        """Runs when a call has raised or timed out. What it returns is the reply."""
        raise error
