"""What is known of a task, and how its status may change."""

import enum
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from .._core.errors import Error


class TaskStatus(str, enum.Enum):
    """``done``: every item has an outcome. ``failed``: the task itself could not go on."""

    PENDING = "pending"
    RUNNING = "running"
    PAUSED = "paused"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"

    def __str__(self) -> str:
        return self.value


FINISHED = (TaskStatus.DONE, TaskStatus.FAILED, TaskStatus.CANCELLED)

# What a user can ask for: from which statuses, and to which.
CHANGES = {
    "pause": ((TaskStatus.PENDING, TaskStatus.RUNNING), TaskStatus.PAUSED),
    "resume": ((TaskStatus.PAUSED,), TaskStatus.PENDING),
    "cancel": ((TaskStatus.PENDING, TaskStatus.RUNNING, TaskStatus.PAUSED), TaskStatus.CANCELLED),
    "retry": ((TaskStatus.DONE, TaskStatus.FAILED), TaskStatus.PENDING),
}


@dataclass(frozen=True)
class TaskInfo:
    """A task at one moment. ``total`` is 0 until its items are listed. Times are in UTC."""

    id: int
    name: str
    params: Any
    owner: str | None
    status: TaskStatus
    total: int
    success: int
    fail: int
    memo: str
    created_at: datetime
    modified_at: datetime
    started_at: datetime | None
    ended_at: datetime | None


@dataclass(frozen=True)
class ItemFailure:
    """``in_doubt``: the item was cut off by a crash or a timeout, and may have had its effect."""

    item: Any
    error: str
    in_doubt: bool


class TaskNotFound(Error, LookupError):
    """No task has that id."""

    __module__ = "gsyncinvoke.tasks"


@dataclass(frozen=True)
class Options:
    """A task class's settings."""

    concurrency: int
    item_timeout: float
    idempotent: bool


@dataclass(frozen=True)
class QueueConfig:
    """All that a dispatcher knows of a queue, since it imports none of the user's code."""

    url: str
    directory: str  # what a relative SQLite path is relative to
    processes: int
    lease: float
    options: dict[str, Options]

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "QueueConfig":
        options = {name: Options(**each) for name, each in data["options"].items()}
        return cls(**{**data, "options": options})
