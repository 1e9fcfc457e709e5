"""Jobs and a task that do the same under `inline` and in real workers. $QUEUE has the settings."""

import json
import os
import time

from gsyncinvoke.tasks import ItemFailed, SlowDown, Task, TaskQueue, current_job

tasks = TaskQueue(**json.loads(os.environ["QUEUE"]))


@tasks.job
def echo(*args, **kwargs):
    return [args, kwargs]


@tasks.job(name="reports.export", queue="slow")
def export(user):
    job = current_job()
    job.progress(2, 3)
    return [job.id, job.name, job.owner, job.try_number, job.is_last_try, job.is_cancelled()]


@tasks.job(result=False)
def charge():
    return object()


def connect(kind):
    try:
        {}["currency"]
    except KeyError as error:
        raise {"os": ConnectionError, "value": ValueError, "final": ItemFailed}[kind](
            kind
        ) from error


@tasks.job(retries=2, retry_delay=[0, 0.01], retry_on=(OSError,))
def flaky(failures, kind="os"):
    if current_job().try_number <= failures:
        connect(kind)
    return current_job().is_last_try


_slowed = set()


@tasks.job(retry_on=())
def slowed(token):
    if token not in _slowed:
        _slowed.add(token)
        raise SlowDown(0.01)
    return current_job().try_number


@tasks.job(retries=1)
def leave():
    raise SystemExit(3)


@tasks.job
def chain(left):
    return chain.submit(left - 1) if left else None


@tasks.job
def delegate():
    return flaky.submit(1, "value")


@tasks.job
def cancel_itself():
    tasks.cancel(current_job().id)
    while not current_job().is_cancelled():
        time.sleep(0.005)


@tasks.job(queue="slow")
def summarise(task_id):
    task = tasks.get(task_id)
    return [task.status, task.success, task.fail]


@tasks.register(name="import", on_end=summarise, retries=1, retry_delay=0, retry_on=OSError)
class Import(Task):
    def items(self):
        assert current_job() is None
        return self.params["rows"]

    def do(self, item):
        if item in ("os", "value"):
            connect(item)
