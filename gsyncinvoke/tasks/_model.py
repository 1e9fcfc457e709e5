"""What users are told of a task, and how they say which tasks they mean."""

import enum
from collections.abc import Collection
from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class TaskInfo:
    """A task or job at one moment. Times are in UTC.

    ``total`` is 0 until the items are listed. ``hosts`` has a host's name for each process that
    is running the task now. ``result`` is what a job returned. ``tries`` counts a job's tries that
    have begun, or the times that a task has been started. ``progress`` is what a job last reported,
    or a task's ended items and its total. ``traceback`` is that of the last error.
    """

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
    key: str | None = None
    lock: str | None = None
    priority: int = 0
    run_at: datetime | None = None
    hosts: list[str] = field(default_factory=list)
    result: Any = None
    queue: str = "default"
    tries: int = 0
    progress: tuple[int, int] | None = None
    traceback: str = ""


@dataclass(frozen=True)
class ItemFailure:
    """``in_doubt``: the item was cut off by a crash or a timeout, and may have had its effect."""

    item: Any
    error: str
    in_doubt: bool
    traceback: str = field(default="", compare=False)


@dataclass(frozen=True)
class Filter:
    """Which tasks are meant. None stands for any."""

    name: str | None = None
    owner: str | None = None
    statuses: Collection[str] | None = None
    has_failures: bool = False
    key: str | None = None
    queue: str | None = None
    # Those with a failure in this group.
    group: int | None = None
    # So that an action that is repeated leaves alone what has happened since it was asked for.
    last_id: int | None = None
    ended_by: int | None = None


class TaskNotFound(Error, LookupError):
    """No task has that id."""

    __module__ = "gsyncinvoke.tasks"


@dataclass(frozen=True)
class TaskStats:
    """A queue at one moment. Jobs count as tasks, and pruned tasks are left out."""

    #: The number of tasks in each status, zeros included.
    by_status: dict[TaskStatus, int]
    #: Items that have failed, and have not been retried since.
    failed_items: int
    #: For how long the oldest pending task has been due. 0 if none is.
    oldest_pending_seconds: float
    #: Live dispatchers, on all hosts.
    dispatchers: int
