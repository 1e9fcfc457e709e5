"""Driver: the user's code in a worker, and what it is told."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from .errors import ActionNotFound, ConfigError, InvokeError, quote


@dataclass(frozen=True)
class Worker:
    """The process that a driver lives in."""

    index: int
    pid: int


class Deadline:
    """A deadline that nothing enforces, as under `inline`. A worker's Alarm enforces its own."""

    is_enforced = False

    def __init__(self) -> None:
        self.at = 0.0
        self.timed_out = False

    def set(self, deadline: float) -> None:
        self.at = deadline

    def run(self, fn: Callable[[Any], Any], argument: Any) -> Any:
        return fn(argument)

    def run_anyway(self, fn: Callable[..., Any], /, *args: Any) -> Any:
        return fn(*args)

    def check(self) -> None:
        """Raise if the call has timed out."""

    def add_callback(self, fn: Callable[[], object], *, repeat: bool) -> None:
        """Call `fn` from another thread at the deadline. With `repeat`, until it is removed."""

    def remove_callback(self, fn: Callable[[], object]) -> None:
        """When this returns, `fn` is not running, and will not run."""


class Request:
    """The call that a driver is serving."""

    __slots__ = ("_callbacks", "_deadline", "_deadline_at", "action", "args", "kwargs")

    def __init__(
        self, action: str, args: tuple[Any, ...], kwargs: dict[str, Any], deadline: Deadline
    ) -> None:
        self.action = action
        self.args = args
        self.kwargs = kwargs
        # None once the call has ended, when the worker's deadline is that of another call.
        self._deadline: Deadline | None = deadline
        self._deadline_at = deadline.at
        self._callbacks: tuple[Callable[[], object], ...] = ()

    def remaining(self) -> float:
        """Seconds left of the budget, never below 0."""
        deadline = self._deadline
        return max(0.0, (self._deadline_at if deadline is None else deadline.at) - monotonic())

    def on_cancel(self, fn: Callable[[], object]) -> None:
        """Call ``fn()`` from another thread, if this call is still running at its deadline.

        If the call then ends by itself, it was not interrupted, and its worker is kept as it is.
        """
        if not callable(fn):
            raise ConfigError(
                f"on_cancel got {quote(fn)}. Pass the function without calling it: "
                "on_cancel(self.db.cancel)."
            )
        self._add_callback(fn, repeat=False)

    def _add_callback(self, fn: Callable[[], object], *, repeat: bool) -> Callable[[], object]:
        # An object of its own, so that removing it leaves an outer session's use of `fn` alone.
        callback = partial(self._cancel, fn)
        if (deadline := self._deadline) is not None:
            if not repeat:
                self._callbacks += (callback,)
            deadline.add_callback(callback, repeat=repeat)
        return callback

    def _cancel(self, fn: Callable[[], object]) -> None:
        # A thread of the user's may have added it just as the call ended.
        if self._deadline is not None:
            fn()


def close_request(request: Request) -> None:
    deadline, request._deadline = request._deadline, None
    if request._callbacks and deadline is not None:
        for callback in request._callbacks:
            deadline.remove_callback(callback)
        request._callbacks = ()


@dataclass(frozen=True)
class RunningCall:
    """What an integration knows of the call that it surrounds."""

    pool: str
    request: Request
    waited: float  # seconds from the call's arrival to its start

    @contextlib.contextmanager
    def cancelled_by(self, fn: Callable[[], object]) -> Iterator[None]:
        """While the block runs past the deadline, call `fn` again and again from another thread.

        When the block has been left, `fn` is not running.
        """
        deadline = self.request._deadline
        callback = self.request._add_callback(fn, repeat=True)
        try:
            yield
        finally:
            if deadline is not None:
                deadline.remove_callback(callback)

    def limit(self, timeout: float, spent: float) -> float:
        """The timeout for a nested call that began `spent` seconds ago."""
        if self.request._deadline is None or not self.request._deadline.is_enforced:
            return timeout
        return min(timeout, self.request.remaining() + spent)


# Set only in a pool that has integrations.
current_call: ContextVar[RunningCall | None] = ContextVar("gsyncinvoke_call", default=None)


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
        """Runs after each call, however it ended. The alarm does not interrupt it."""

    def action_not_found(self) -> Any:
        """Runs in place of a method that does not exist. What it returns is the reply."""
        raise ActionNotFound(
            f"{type(self).__name__} has no public method {quote(self.request.action)}. Only "
            "methods can be called: no hook, attribute or property, and no name that starts "
            "with '_'."
        )

    def on_exception(self, error: InvokeError) -> Any:
        """Runs when a call has raised or timed out. What it returns is the reply."""
        raise error
