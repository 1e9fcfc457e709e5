import json
import os
import time

from gsyncinvoke.tasks import Task, TaskQueue

tasks = TaskQueue(**json.loads(os.environ["QUEUE"]))


@tasks.register
class Once(Task):
    concurrency = 2

    def items(self):
        return range(self.params["items"])

    def do(self, item):
        pass


@tasks.register
class Idempotent(Once):
    idempotent = True


def seconds_for(name, items):
    began = time.monotonic()
    task_id = tasks.submit(name, {"items": items})
    while not tasks.get(task_id).ended_at:
        time.sleep(0.05)
    assert tasks.get(task_id).success == items
    return time.monotonic() - began
