import json
import os
import time
from datetime import timedelta

from marks import mark

from gsyncinvoke.tasks import Task, TaskQueue

settings = {"processes": 2, "job_workers": 2} | json.loads(os.environ["QUEUE"])
options, names = settings.pop("job", {}), settings.pop("names", 0)
if "keep_seconds" in settings:
    settings["keep"] = timedelta(seconds=settings.pop("keep_seconds"))
tasks = TaskQueue(**settings)


@tasks.job(**options)
def do(item):
    mark(item)


for number in range(names):
    tasks.job(name=f"do{number}", **options)(do.__wrapped__)


@tasks.job(queue="slow" if isinstance(settings["job_workers"], dict) else "default")
def sleep(seconds):
    time.sleep(seconds)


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
