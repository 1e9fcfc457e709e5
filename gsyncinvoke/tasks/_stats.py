"""What operators are told about a queue."""

from dataclasses import dataclass

from ._model import TaskStatus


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
