"""Durable tasks: batch work that is too long for a request, with progress item by item."""

from importlib.util import find_spec as _find_spec

# Only looked for: it takes longer to import than a worker takes to start.
if _find_spec("sqlalchemy") is None:
    from .._core.text import missing_extra

    raise missing_extra("tasks", "SQLAlchemy")

from ._model import ItemFailure, TaskInfo, TaskNotFound, TaskStatus
from ._queue import TaskQueue
from ._task import Task

__all__ = ["ItemFailure", "Task", "TaskInfo", "TaskNotFound", "TaskQueue", "TaskStatus"]
