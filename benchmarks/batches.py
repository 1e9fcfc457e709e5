"""Tasks, beside huey. Each item does nothing, so only the bookkeeping is measured."""

import contextlib
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import timeit
from time import monotonic

import psutil
from quick_jobs import huey, jobs_per_second
from results import OURS, ROUNDS
from servers import BASELINE, SUBJECT, baseline_code, family, running, scratch, wait_until
from task_servers import (
    ROOT,
    chosen_databases,
    database_server,
    dispatcher,
    imported,
    wait_for_task,
    work_command,
)

from gsyncinvoke.tasks import TaskQueue
from gsyncinvoke.tasks._db import polling, sweep
from gsyncinvoke.tasks._db.database import Database

ITEMS = 20_000
PLAIN_ITEMS = 3000


def tasks(results):
    with database_server("SQLite") as server:
        for _ in range(ROUNDS):
            with huey(server.new_database()) as queue:
                jobs_per_second(queue, 1)
                results.add("Tasks, items/s", "huey", jobs_per_second(queue, ITEMS))
            with imported("batch", url=server.new_database()) as batch, dispatcher("batch"):
                for name, kind in ((OURS, "Once"), (f"{OURS}, idempotent", "Idempotent")):
                    results.add("Tasks, items/s", name, ITEMS / batch.seconds_for(kind, ITEMS))
                seconds = batch.seconds_for("Once", 1)
                results.add("A task of one item, s from submit to done", OURS, seconds)


def plain_tasks(results):
    """Tasks that use no newer option, beside the same tasks on the baseline's code."""
    with baseline_code() as old:
        for database in chosen_databases():
            with database_server(database) as server:
                for name, code in [(f"commit {BASELINE}", old), ("this tree", ROOT)] * 3:
                    for kind, rate in _rates(code, server.new_database()).items():
                        results.add(f"Plain tasks on {database}, {kind}, items/s", name, rate)


def _rates(code, url):
    env = {"PYTHONPATH": f"{code}:{SUBJECT}", "QUEUE": json.dumps({"url": url})}
    with scratch() as directory, running(work_command("batch"), directory, env):
        wait_until(lambda: "dispatcher started" in (directory / "log").read_text())

        where = [sys.executable, "-c", "import gsyncinvoke; print(gsyncinvoke.__file__)"]
        loaded = subprocess.check_output(where, cwd=directory, env=os.environ | env, text=True)
        assert loaded.startswith(str(code)), f"{loaded} was loaded, and not the code in {code}"

        def rate(kind, items):
            program = f"import batch; print({items} / batch.seconds_for({kind!r}, {items}))"
            command = [sys.executable, "-c", program]
            return float(subprocess.check_output(command, cwd=directory, env=os.environ | env))

        return {
            "default": rate("Once", PLAIN_ITEMS),
            "idempotent": rate("Idempotent", PLAIN_ITEMS * 3),
        }


def long_tasks(results):
    """One round: the long run takes minutes."""
    for items in (100_000, 1_000_000):
        with (
            database_server("SQLite") as server,
            imported("batch", url=server.new_database()) as batch,
            dispatcher("batch") as process,
        ):
            sizes = []

            def look(process=process, sizes=sizes):
                with contextlib.suppress(psutil.Error):
                    sizes.extend(each.memory_info().rss for each in family(process.pid))

            began = monotonic()
            wait_for_task(batch.tasks, batch.tasks.submit("Once", {"items": items}), 0.25, look)
            seconds = monotonic() - began
            results.add("A long task, µs an item", f"{items:,} items", seconds / items * 1e6)
            results.add("A long task's largest process, MB", f"{items:,} items", max(sizes) / 1e6)


def history(results):
    with contextlib.ExitStack() as stack:
        queues = {}
        for count in (100, 100_000):
            directory = stack.enter_context(scratch())
            queues[count] = _with_history(directory / "tasks.db", count, stack)
        for _ in range(ROUNDS):
            for count, operations in queues.items():
                for name, operation in operations.items():
                    times = timeit.repeat(operation, number=1, repeat=100)
                    results.add(
                        f"{name}, µs", f"{count:,} finished tasks", statistics.median(times) * 1e6
                    )


def _with_history(path, count, stack):
    queue = TaskQueue(f"sqlite:///{path}")
    database = stack.enter_context(contextlib.closing(Database(queue._config, retries=True)))
    database.run(polling.glance)
    insert = "INSERT INTO gsyncinvoke_tasks (name, params, owner, status) VALUES (?, '{}', ?, ?)"
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.executemany(insert, (("Once", f"shop-{n % 5}", "done") for n in range(count)))
        db.execute("UPDATE gsyncinvoke_tasks SET ended_at = 1")
    sweep.catch_up(database)

    def search():
        for wanted in (
            {},
            {"owner": "shop-1"},
            {"status": "running"},
            {"owner": "shop-1", "status": "failed"},
        ):
            queue.search(**wanted)

    return {
        "get": lambda: queue.get(50),
        "Four searches": search,
        "The dispatcher's poll": lambda: database.run(polling.glance),
    }
