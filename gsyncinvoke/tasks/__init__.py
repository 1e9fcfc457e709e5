"""Durable tasks and jobs: work that is too long for a request, or must survive a restart."""

from importlib.util import find_spec as _find_spec

# Only looked for: it takes longer to import than a worker takes to start.
if _find_spec("sqlalchemy") is None:
    from .._core.text import missing_extra

    raise missing_extra("tasks", "SQLAlchemy")

from ._job import Job
from ._model import ItemFailure, TaskInfo, TaskNotFound, TaskStats, TaskStatus
from ._queue import TaskQueue, include_name
from ._task import ItemFailed, SlowDown, Task
from ._worker.board import current_job

__all__ = [
    "ItemFailed",
    "ItemFailure",
    "Job",
    "SlowDown",
    "Task",
    "TaskInfo",
    "TaskNotFound",
    "TaskQueue",
    "TaskStats",
    "TaskStatus",
    "current_job",
    "include_name",
]
