"""A task and jobs whose options the tests choose. $SETUP has them, as JSON."""

import contextlib
import importlib
import json
import os
import threading
import time
from collections import Counter
from datetime import timedelta

import tools

from gsyncinvoke.tasks import ItemFailed, SlowDown, Task, TaskQueue

SETUP = json.loads(os.environ.get("SETUP", "{}"))
KEEP = {k: timedelta(v) for k, v in json.loads(os.environ.get("KEEP_DAYS", "{}")).items()}
# Earlier releases run this module too, and have no `keep`.
tasks = TaskQueue(**json.loads(os.environ["QUEUE"]), **{"keep": KEEP} if KEEP else {})


if tools.exists("import-waits"):
    tools.wait_at("import")


def overrun(depth):
    if depth:
        overrun(depth - 1)
    while True:
        with contextlib.suppress(BaseException):
            tools.note("overruns", time.monotonic())
            time.sleep(0.01)


def act(task_id, item, how):
    """Each key of `how` but "seconds" names items, and what they do."""

    def has(name):
        return item in how.get(name, ())

    def is_first():
        was_tried = tools.exists(path := f"tried-{task_id}-{item}")
        tools.note(path, "")
        return not was_tried

    tools.note("tries", f"{task_id} {item} {time.monotonic()} {os.getpid()}")
    if has("wait"):
        tools.wait_at(os.environ.get("GATE", "gate"))
    if has("segfault"):
        tools.segfault()
    if has("hang"):
        time.sleep(1000)
    if has("overrun"):
        overrun(depth=120)
    if has("overrun_in_a_thread"):
        threading.Thread(target=overrun, args=[0]).start()
        while not tools.exists("overruns"):
            time.sleep(0.005)
        tools.time_out()
    if has("time_out"):
        tools.time_out()
    if has("gevent_timeout") and is_first():
        raise importlib.import_module("gevent").Timeout(1)
    if has("always_slow_down") or (has("slow_down") and is_first()):
        raise SlowDown(how["pause"])
    if has("refuse"):
        raise ItemFailed("no such address")
    if has("raise") or (has("raise_once") and is_first()) or tools.exists("outage"):
        raise ConnectionError("503")
    time.sleep(how.get("seconds", 0))
    tools.note("done", f"{task_id} {item}")
    return item not in how.get("false", ())


if SETUP.get("job") is not None:

    @tasks.job(**SETUP["job"])
    def send(item=0, **how):
        act(0, item, how)
        return (
            Counter([200]) if how.get("unstorable") else os.environ.get("GATE", how.get("result"))
        )

    @tasks.job
    def ended(task_id):
        task = tasks.get(task_id)
        tools.note("ended", f"{task_id} {task.status}")
        if task.params.get("again"):
            return tasks.submit(Mail, key=task.key)
        return None


options = SETUP.get("task", {})
has_wide = options.pop("wide", False)


@tasks.register(**{**options, "on_end": ended if options.get("on_end") else None})
class Mail(Task):
    def on_worker_start(self, worker):
        if tools.exists("start-slow"):
            raise SlowDown(0.2)
        if tools.exists("start-waits"):
            tools.wait_at("gate")
        if tools.exists("start-broken"):
            raise ConnectionError("the provider is down")

    def items(self):
        if self.params.get("resubmit"):
            tasks.submit(Mail, key=self.params["resubmit"])
        return range(self.params.get("n", 0))

    def do(self, item):
        return act(self.id, item, self.params)


if has_wide:
    tasks.register(spread=True)(type("Wide", (Mail,), {}))

for schedule in SETUP.get("schedules", ()):
    tasks.schedule(**schedule)
