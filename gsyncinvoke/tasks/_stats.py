"""What operators are told about a queue."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ._model import TaskInfo, TaskStatus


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


@dataclass(frozen=True)
class TaskRow:
    """A task in a list. It has no parameters and no result, which can be large."""

    id: int
    name: str
    owner: str | None
    status: str
    is_job: bool
    total: int
    success: int
    fail: int
    created_at: datetime


@dataclass(frozen=True)
class TaskReport:
    """A task, and what its own page says about it."""

    task: TaskInfo
    now: datetime
    waits_for: str | None
    #: Items that wait for a retry.
    retrying: int
    #: Whether some failed item is in doubt, or is not. Both are true if there are too many to see.
    may_have_in_doubt: bool
    may_have_certain: bool


@dataclass(frozen=True)
class FailureRow:
    """A failed item, and its position in the task."""

    number: int
    item: Any
    error: str
    in_doubt: bool


@dataclass(frozen=True)
class DispatcherInfo:
    """A live dispatcher. `versions` has the tasks and jobs that it can run."""

    host: str
    pid: int
    processes: int
    job_workers: int
    versions: dict[str, int]
    started_at: datetime


@dataclass(frozen=True)
class ScheduleInfo:
    """A schedule and its runs. `last_status` is None if the last task has been pruned."""

    name: str
    task: str
    cron: str
    tz: str
    next_run: datetime | None
    last_run: datetime | None
    last_task_id: int | None
    last_status: str | None
