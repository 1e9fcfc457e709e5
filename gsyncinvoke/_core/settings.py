"""A pool's settings, and the checks on what users pass in."""

import math
from dataclasses import dataclass

from .errors import ConfigError, quote

MAX_WORKERS = 256
# Timers overflow far above this; a longer budget behaves as this one.
_LONGEST_BUDGET = 1e8


def check_timeout(timeout: float) -> float:
    if type(timeout) is float and 0 < timeout < _LONGEST_BUDGET:
        return timeout
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)):
        raise TypeError(
            f"timeout must be a number of seconds, not {quote(timeout)}. "
            "Every call has a deadline: pass one, such as timeout=15."
        )
    if not 0 < timeout < math.inf:
        raise ValueError(
            f"timeout must be finite and above 0 seconds, not {quote(timeout)}. "
            "Pass a budget such as timeout=15."
        )
    return timeout if timeout < _LONGEST_BUDGET else _LONGEST_BUDGET


def check_count(name: str, value: object, low: int, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        span = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        raise ConfigError(f"{name} is {quote(value)}. Set it to a whole number {span}.")


def check_seconds(name: str, value: object, *, zero: bool = False) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, (int, float))
        or not 0 <= value < math.inf
        or (value == 0 and not zero)
    ):
        span = "0 or more" if zero else "above 0"
        raise ConfigError(
            f"{name} is {quote(value)}. Set it to a finite number of seconds, {span}."
        )


@dataclass(frozen=True)
class Settings:
    """What the supervisor, the workers and the callers all know of a pool. It travels as JSON."""

    name: str
    driver: str | None = None
    workers: int = 3
    kill_after: float = 1.0
    after_timeout: str = "reset"
    start_timeout: float = 60.0
    max_message_size: int = 64 * 2**20
    max_waiting: int | None = None
    max_calls: int | None = None
    max_memory: int | None = None
    cancel_abandoned: bool = False
    preload: bool = False
    max_workers: int | None = None
    idle_timeout: float = 60.0

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip() and self.name.isprintable()):
            raise ConfigError(
                f"name is {quote(self.name)}. Set it to printable text, such as 'users'."
            )
        if self.after_timeout not in ("reset", "restart", "keep"):
            raise ConfigError(
                f"after_timeout is {quote(self.after_timeout)}. Set it to 'reset', 'restart' or "
                "'keep'."
            )
        for name in ("cancel_abandoned", "preload"):
            if not isinstance(value := getattr(self, name), bool):
                raise ConfigError(f"{name} is {quote(value)}. Set it to True or False.")
        check_count("workers", self.workers, 1, MAX_WORKERS)
        if self.max_workers is not None:
            check_count("max_workers", self.max_workers, self.workers, MAX_WORKERS)
        check_seconds("idle_timeout", self.idle_timeout)
        check_seconds("kill_after", self.kill_after, zero=True)
        check_seconds("start_timeout", self.start_timeout)
        check_count("max_message_size", self.max_message_size, 1)
        for name, low in (("max_waiting", 0), ("max_calls", 1), ("max_memory", 1)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), low)
