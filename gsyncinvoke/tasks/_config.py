"""A queue's settings, as plain data. They are all that a dispatcher knows of the user's code."""

import math
import random
from dataclasses import dataclass, field
from typing import Any

from .._core.errors import ConfigError
from .._core.settings import MAX_WORKERS, check_count, check_seconds
from ._schedule import Schedule

LARGEST_INTEGER = 2**31 - 1
_MAX_THREADS = 1000
_LONGEST_RETRY_DELAY = 3600.0
# Times are stored as 64-bit numbers of milliseconds, so a longer wait behaves as this one.
LONGEST_WAIT = 1e9


@dataclass(frozen=True)
class Options:
    """The settings of one task class or job."""

    is_job: bool = False
    concurrency: int = 1
    item_timeout: float = 60.0
    idempotent: bool = False
    threads: int = 1
    rate: float | None = None
    retries: int = 0
    retry_delay: float = 1.0
    pause_after: int | None = None
    version: int = 1
    spread: bool = False
    # The job's name and version, and the name of its argument, as JSON.
    on_end: str | None = None
    start_timeout: float = 60.0
    max_items: int = 10_000_000

    def check(self, name: str) -> None:
        check_count(f"{name}.concurrency", self.concurrency, 1, MAX_WORKERS)
        check_count(f"{name}.threads", self.threads, 1, _MAX_THREADS)
        check_count(f"{name}.retries", self.retries, 0, LARGEST_INTEGER)
        check_count(f"{name}.version", self.version, 1, LARGEST_INTEGER)
        check_count(f"{name}.max_items", self.max_items, 1)
        if self.pause_after is not None:
            check_count(f"{name}.pause_after", self.pause_after, 1)
        check_seconds(f"{name}.item_timeout", self.item_timeout)
        check_seconds(f"{name}.start_timeout", self.start_timeout)
        check_seconds(f"{name}.retry_delay", self.retry_delay, zero=True)
        for flag in ("idempotent", "spread"):
            if not isinstance(value := getattr(self, flag), bool):
                raise ConfigError(f"{name}.{flag} is {value!r}. Set it to True or False.")
        rate = self.rate
        if rate is not None and (
            isinstance(rate, bool)
            or not isinstance(rate, (int, float))
            or not 1 / LONGEST_WAIT <= rate < math.inf
        ):
            raise ConfigError(
                f"{name}.rate is {rate!r}. Set it to a number of items a second, above 0. "
                "For 30 a minute, write 30 / 60."
            )

    def delay_after(self, tries: int) -> float:
        """Seconds from the last of so many failed tries to the next try."""
        doubled = min(self.retry_delay * 2.0 ** min(tries - 1, 64), _LONGEST_RETRY_DELAY)
        return min(max(self.retry_delay, doubled), LONGEST_WAIT) * random.uniform(1, 1.25)


@dataclass(frozen=True)
class QueueConfig:
    """The settings of a queue, and of all that is registered with it."""

    url: str
    directory: str  # what a relative SQLite path is relative to
    processes: int
    lease: float
    job_workers: int
    schema: str | None
    options: dict[str, Options] = field(default_factory=dict)
    schedules: dict[str, Schedule] = field(default_factory=dict)

    @property
    def identity(self) -> str:
        return self.url if self.schema is None else f"{self.url} {self.schema}"

    def options_for(self, row: Any) -> Options | None:
        """None if this code may not run the task in that row."""
        options = self.options.get(row.name)
        fits = options and options.is_job == bool(row.is_job) and options.version >= row.version
        return options if fits else None

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "QueueConfig":
        options = {name: Options(**each) for name, each in data["options"].items()}
        schedules = {name: Schedule(**each) for name, each in data["schedules"].items()}
        return cls(**{**data, "options": options, "schedules": schedules})
