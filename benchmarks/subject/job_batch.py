import json
import os
import time

from gsyncinvoke.tasks import Task, TaskQueue

tasks = TaskQueue(**json.loads(os.environ["QUEUE"]), processes=2, job_workers=2)


@tasks.job
def do(item):
    pass


@tasks.register
class Slow(Task):
    def items(self):
        return range(self.params["items"])

    def do(self, item):
        time.sleep(0.01)


@tasks.register(spread=True, concurrency=2)
class Spread(Slow):
    pass


submit = do.submit


def is_done(task_id):
    return tasks.get(task_id).status == "done"


def is_empty():
    return not tasks.search(status=["pending", "running"], limit=1)
