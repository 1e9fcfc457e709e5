"""The tasks that the tests run. $QUEUE has the queue's settings, as JSON."""

import json
import os
import time

import tools

from gsyncinvoke.tasks import Task, TaskQueue

tasks = TaskQueue(**json.loads(os.environ["QUEUE"]))


@tasks.register
class Count(Task):
    """Each parameter but `n` names items, and what they do."""

    def on_worker_start(self, worker):
        if self.params.get("broken"):
            raise RuntimeError("the mail server is down")

    def on_worker_stop(self):
        tools.note("stops", self.id)

    def items(self):
        tools.note("listings", self.id)
        yield from range(self.params.get("n", 0))
        match self.params.get("listing"):
            case "raise":
                raise LookupError("no such shop")
            case "segfault":
                tools.segfault()
            case "wait":
                tools.wait_at("gate")
            case "object":
                yield object()

    def do(self, item):
        def has(name):
            return item in self.params.get(name, ())

        tools.note("done", f"{self.id} {item}")
        if has("wait"):
            tools.wait_at("gate")
        if has("segfault"):
            tools.segfault()
        if has("hang"):
            tools.hold_the_gil()
        if has("raise") and not tools.exists("mended"):
            raise ValueError(f"bad item {item}")
        time.sleep(self.params.get("seconds", 0))
        return False if has("false") and not tools.exists("mended") else 0


@tasks.register
class Pair(Count):
    concurrency = 2


@tasks.register
class Hasty(Count):
    item_timeout = tools.BRIEF


@tasks.register
class Repeatable(Count):
    concurrency = 2
    idempotent = True


@tasks.register
class Quote(Task):
    def items(self):
        return [self.params["text"] * self.params.get("repeat", 1)]

    def do(self, item):
        raise ValueError(item + self.owner)
