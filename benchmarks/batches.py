"""Tasks, beside huey. Each item does nothing, so only the bookkeeping is measured."""

import contextlib
import importlib
import os
import sqlite3
import statistics
import sys
import timeit
from time import monotonic

import psutil
from results import ROUNDS
from servers import SUBJECT, family, running, scratch, wait_until

from gsyncinvoke.tasks import TaskQueue
from gsyncinvoke.tasks._db import polling, sweep
from gsyncinvoke.tasks._db.database import Database

ITEMS = 20_000


@contextlib.contextmanager
def _fresh(module):
    """The module, imported in a directory of its own."""
    home = os.getcwd()
    sys.path.insert(0, str(SUBJECT))
    with scratch() as directory:
        os.chdir(directory)
        try:
            yield importlib.import_module(module), directory
        finally:
            os.chdir(home)
            del sys.modules[module], sys.path[0]


@contextlib.contextmanager
def _dispatcher():
    with (
        _fresh("batch") as (batch, directory),
        running(["gsyncinvoke", "tasks", "-A", "batch", "work"], directory) as process,
    ):
        wait_until(lambda: "dispatcher started" in (directory / "log").read_text())
        yield batch.tasks, process


def _finish(tasks, name, items, on_look=lambda: None):
    began = monotonic()
    task_id = tasks.submit(name, {"items": items})
    wait_until(lambda: on_look() or tasks.get(task_id).ended_at, 0.05, patience=3600)
    assert tasks.get(task_id).success == items
    return monotonic() - began


def _huey():
    options = ["-w", "2", "-k", "process", "-d", "0.01", "-m", "0.01", "-n", "-q"]
    with (
        _fresh("huey_batch") as (batch, directory),
        running(["huey_consumer", "huey_batch.huey", *options], directory),
    ):
        batch.do(0)
        wait_until(lambda: batch.huey.pending_count() == 0)
        began = monotonic()
        for item in range(ITEMS):
            batch.do(item)
        wait_until(lambda: batch.huey.pending_count() == 0, 0.05)
        return monotonic() - began


def tasks(results):
    for _ in range(ROUNDS):
        results.add("Tasks, items/s", "huey", ITEMS / _huey())
        with _dispatcher() as (queue, _):
            for name, kind in (("gsyncinvoke", "Once"), ("gsyncinvoke, idempotent", "Idempotent")):
                results.add("Tasks, items/s", name, ITEMS / _finish(queue, kind, ITEMS))
            results.add(
                "A task of one item, s from submit to done",
                "gsyncinvoke",
                _finish(queue, "Once", 1),
            )


def long_tasks(results):
    """One round: the long run takes minutes."""
    for items in (100_000, 1_000_000):
        with _dispatcher() as (queue, process):
            sizes, looked = [], 0.0

            def look(process=process, sizes=sizes):
                nonlocal looked
                if monotonic() - looked > 0.5:
                    looked = monotonic()
                    with contextlib.suppress(psutil.Error):
                        sizes.extend(each.memory_info().rss for each in family(process.pid))

            seconds = _finish(queue, "Once", items, look)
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
