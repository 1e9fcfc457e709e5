"""The public surface of tasks, which every later release must keep."""

from harness import defaults

import gsyncinvoke.tasks


def test_the_public_names():
    assert gsyncinvoke.tasks.__all__ == [
        *("ItemFailed", "ItemFailure", "Job", "SlowDown", "Task", "TaskInfo", "TaskNotFound"),
        *("TaskQueue", "TaskStats", "TaskStatus", "current_job", "include_name"),
    ]


def test_the_defaults():
    assert defaults(gsyncinvoke.tasks.TaskQueue) == {
        "url": "sqlite:///tasks.db",
        "processes": 4,
        "lease": 30.0,
        "job_workers": 2,
        "schema": None,
        "integrations": (),
        "keep": None,
    }
