"""The deadline of the call that a driver is serving."""

from collections.abc import Callable
from typing import Any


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
