"""Each run of an item or job adds a line to the ledger, which says whether it raises."""

import json
import os
import random
import time

from gsyncinvoke.tasks import SlowDown, Task, TaskQueue

settings = json.loads(os.environ["QUEUE"])
LEDGER = settings.pop("ledger")
tasks = TaskQueue(**settings)
RETRIES = {"retries": 3, "retry_delay": 0.05}


def run(name):
    chance = random.SystemRandom().random()
    with open(LEDGER, "a") as ledger:
        ledger.write(f"{name} {'raises' if chance < 0.1 else 'has-effect'}\n")
    time.sleep(0.01)
    if chance < 0.002:
        raise SlowDown(0.05)
    if chance < 0.1:
        raise ConnectionError("a passing error")


def run_quickly(name):
    """So quickly that the next ones are reserved."""
    with open(LEDGER, "a") as ledger:
        ledger.write(f"{name} has-effect\n")
    time.sleep(0.001)


@tasks.job
def quick(token):
    run_quickly(f"job-{token}")
    return token


@tasks.job(**RETRIES)
def note(token):
    run(f"job-{token}")


@tasks.job(idempotent=True, **RETRIES)
def repeatable(token):
    run(f"job-{token}")


@tasks.job
def locked(token):
    """Notes when it begins and ends, beside the ledger."""

    def note(what):
        with open(f"{LEDGER}.locks", "a") as file:
            file.write(f"{token} {what} {time.monotonic()}\n")

    note("begins")
    try:
        run(f"job-{token}")
        time.sleep(0.1)
    finally:
        note("ends")


@tasks.job
def ended(task_id):
    pass


@tasks.register(concurrency=2, on_end=ended)
class Plain(Task):
    def items(self):
        return range(self.params["items"])

    def do(self, item):
        run(f"{self.id}-{item}")


@tasks.register(concurrency=2, spread=True, on_end=ended)
class Quick(Plain):
    def do(self, item):
        run_quickly(f"{self.id}-{item}")


@tasks.register(threads=4, rate=400, on_end=ended, **RETRIES)
class Threaded(Plain):
    pass


@tasks.register(spread=True, threads=2, on_end=ended, **RETRIES)
class Spread(Plain):
    pass


@tasks.register(idempotent=True, threads=2, on_end=ended, **RETRIES)
class Idempotent(Plain):
    pass
