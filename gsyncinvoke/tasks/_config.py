"""A queue's settings, as plain data. They are all that a dispatcher knows of the user's code."""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._core.errors import ConfigError, quote
from .._core.settings import MAX_WORKERS, check_count, check_seconds
from ._schedule import Schedule

LARGEST_INTEGER = 2**31 - 1
_MAX_THREADS = 1000
_LONGEST_RETRY_DELAY = 3600.0
# Times are stored as 64-bit numbers of milliseconds, so a longer wait behaves as this one.
LONGEST_WAIT = 1e9
DEFAULT_QUEUE = "default"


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
    # A number doubles with each try. In a list, the last one repeats.
    retry_delay: float | Sequence[float] = 1.0
    # Which of these two `retry_on` covers. No worker is left to ask when either happens.
    retried_cut_offs: Sequence[str] = ("InvokeTimeout", "WorkerLost")
    pause_after: int | None = None
    version: int = 1
    spread: bool = False
    # The job's name and version, and the name of its argument, as JSON.
    on_end: str | None = None
    start_timeout: float = 60.0
    max_items: int = 10_000_000
    queue: str = DEFAULT_QUEUE
    result: bool = True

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
        delays = self.retry_delay
        for delay in delays if isinstance(delays, (list, tuple)) and delays else [delays]:
            check_seconds(f"{name}.retry_delay", delay, zero=True)
        for flag in ("idempotent", "spread", "result"):
            if not isinstance(value := getattr(self, flag), bool):
                raise ConfigError(f"{name}.{flag} is {quote(value)}. Set it to True or False.")
        rate = self.rate
        if rate is not None and (
            isinstance(rate, bool)
            or not isinstance(rate, (int, float))
            or not 1 / LONGEST_WAIT <= rate < math.inf
        ):
            raise ConfigError(
                f"{name}.rate is {quote(rate)}. Set it to a number of items a second, above 0. "
                "For 30 a minute, write 30 / 60."
            )

    def delay_after(self, tries: int) -> float:
        """Seconds from the last of so many failed tries to the next try."""
        if isinstance(self.retry_delay, Sequence):
            return min(self.retry_delay[min(tries, len(self.retry_delay)) - 1], LONGEST_WAIT)
        doubled = min(self.retry_delay * 2.0 ** min(tries - 1, 64), _LONGEST_RETRY_DELAY)
        return min(max(self.retry_delay, doubled), LONGEST_WAIT) * random.uniform(1, 1.25)


@dataclass(frozen=True)
class QueueConfig:
    """The settings of a queue, and of all that is registered with it."""

    url: str
    directory: str  # what a relative SQLite path is relative to
    processes: int
    lease: float
    job_workers: dict[str, int]  # for each named queue
    schema: str | None
    options: dict[str, Options] = field(default_factory=dict)
    schedules: dict[str, Schedule] = field(default_factory=dict)
    # For each finished status that dispatchers prune, the seconds for which a task is kept.
    keep: dict[str, float] = field(default_factory=dict)
    # The URL as the user wrote it, if `url` has been worked out from that.
    given_url: str | None = None
    # If set, a job whose name is a dotted path is looked for only when it is to run.
    other_jobs: Options | None = None

    @property
    def identity(self) -> str:
        url = self.given_url or self.url
        return url if self.schema is None else f"{url} {self.schema}"

    @property
    def has_jobs(self) -> bool:
        return bool(self.other_jobs) or any(each.is_job for each in self.options.values())

    def check_queue(self, queue: object) -> None:
        if not isinstance(queue, str) or queue not in self.job_workers:
            raise ConfigError(
                f"There is no queue named {quote(queue)}, only {', '.join(self.job_workers)}. Give "
                "each its workers: TaskQueue(job_workers={'default': 2, 'slow': 1})."
            )

    def serving_only(self, queues: Collection[str]) -> "QueueConfig":
        """For a dispatcher that serves these named queues. Tasks belong to the default one."""
        return replace(
            self,
            job_workers={name: n for name, n in self.job_workers.items() if name in queues},
            processes=self.processes if DEFAULT_QUEUE in queues else 0,
        )

    def options_of(self, name: str) -> Options | None:
        return self.options.get(name) or (self.other_jobs if "." in name else None)

    def options_for(self, row: Any) -> Options | None:
        """None if this code may not run the task in that row."""
        options = self.options_of(row.name)
        fits = options and options.is_job == bool(row.is_job) and options.version >= row.version
        return options if fits else None

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "QueueConfig":
        options = {name: Options(**each) for name, each in data["options"].items()}
        schedules = {name: Schedule(**each) for name, each in data["schedules"].items()}
        others = data["other_jobs"] and Options(**data["other_jobs"])
        return cls(**{**data, "options": options, "schedules": schedules, "other_jobs": others})
