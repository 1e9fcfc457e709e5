"""The test application with a task queue. Its one item waits at the gate."""

import os

import kit  # noqa: F401
import tools
from web import app  # noqa: F401

from gsyncinvoke.tasks import Task, TaskQueue

tasks = TaskQueue(f"sqlite:///{os.environ['SANDBOX']}/errands.db")


@tasks.register
class Errand(Task):
    def items(self):
        return [0]

    def do(self, item):
        tools.wait_at("gate")
        tools.note("errands", self.id)
