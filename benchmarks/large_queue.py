"""The dashboard's pages and the metrics, with a million jobs that are pending or finished.

$ROWS and $KINDS choose another number, and only some of "pending", "done" and "failed".
"""

import os
import statistics
import timeit
from time import monotonic

import sqlalchemy as sa
from task_servers import chosen_databases, database_server, from_tests, imported
from werkzeug.test import Client

from gsyncinvoke.metrics import TaskCollector
from gsyncinvoke.tasks._db import schema
from gsyncinvoke.web import dashboard

ROWS = int(os.environ.get("ROWS", 1_000_000))
KINDS = os.environ.get("KINDS", "pending done failed").split()
FAILED_ITEMS = 100_000
PAGES = (
    "/",
    "/tasks",
    "/tasks?before=100",
    "/tasks?status=pending",
    "/tasks?status=failed",
    "/tasks?status=done,+with+failures",
    "/tasks?name=Slow",
    "/tasks?name=do&status=done",
    "/tasks?queue=slow",
    "/tasks?queue=default",
    "/tasks?owner=Shop-1",
    "/tasks?owner=nobody",
    "/tasks?owner=shop-1&status=failed",
    "/tasks?owner=shop-1&status=done&before=500",
    "/tasks?owner=shop-1&queue=slow",
    "/tasks?name=Slow&owner=shop-1",
    "/tasks?name=do&owner=shop-1&status=pending",
    "/tasks?key=job-77",
    "/tasks?group=1",
    "/tasks/cancel-all?name=do",
    "/tasks/cancel-all?owner=shop-1",
    "/tasks/retry-all",
    "/tasks/retry-all?group=1",
    "/tasks/retry-all?owner=shop-1",
    "/tasks/1",
    f"/tasks/1?after={FAILED_ITEMS - 100}",
    "/tasks/1/items/5",
    "/tasks/500",
    "/failures",
    "/schedules",
    "/dispatchers",
)


def fill(url, kind, rows):
    """Task 1 has failed items, and job 2 is in another queue. The other jobs have five owners."""
    filling = from_tests("filling")
    number, text, tasks = filling.NUMBER, filling.text, schema.tasks
    failed = {**filling.DONE, "status": "failed", "success": 0, "fail": 1}
    values = {"pending": filling.READY, "done": filling.DONE, "failed": failed}[kind]
    batch = {**filling.DONE, "is_job": 0, "success": 0, "total": FAILED_ITEMS, "fail": FAILED_ITEMS}
    filling.add_jobs(url, 1, name="Slow", **batch)
    filling.add_jobs(url, 1, name="sleep", queue="slow", **values)
    labels = {"owner": text("shop-", number % 5), "task_key": text("job-", number)}
    filling.add_jobs(url, rows, name="do", **labels, **values)
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:

        def add_failures(key, name, count, **place):
            texts = dict.fromkeys(("kind", "place", "stack", "sample"), '"KeyError"')
            new = {"id": key, "group_id": key, "name": name, "in_doubt": False, "failures": count}
            connection.execute(schema.tracebacks.insert().values(**new, **texts))
            error = {"error": '"no"', "traceback_id": key, "in_doubt": False}
            filling.add_rows(connection, schema.failures, count, item="0", **place, **error)

        add_failures(2, "Slow", FAILED_ITEMS, task_id=1, number=number)
        if kind == "failed":
            first = connection.scalar(sa.select(sa.func.min(tasks.c.id)).where(tasks.c.id > 2))
            add_failures(1, "do", rows, task_id=number + first, number=0)
    filling.analyze(url)


def _ms(operation):
    return statistics.median(timeit.repeat(operation, number=1, repeat=5)) * 1000


def time_pages(client):
    def get(path):
        response = client.get(path)
        assert response.status_code == 200, response.text

    return {path: _ms(lambda path=path: get(path)) for path in PAGES}


def _measure_reads(results, database, tasks, name):
    client = Client(dashboard(tasks, authorize=lambda _: "write"))
    times = time_pages(client)
    slowest = max(times, key=times.get)
    print(f"{database}, {name}: the slowest page is {slowest}", flush=True)
    results.add(f"The slowest page on {database}, ms", name, times[slowest])
    results.add(f"The median page on {database}, ms", name, statistics.median(times.values()))
    collector = TaskCollector(tasks)
    results.add(f"TaskCollector on {database}, ms", name, _ms(lambda: list(collector.collect())))
    return client


def _measure_export(results, database, client):
    began = monotonic()
    chunks = client.get("/tasks/1/failures.csv").response
    rows = sum(chunk.count(b"\n") for chunk in chunks)
    assert rows == FAILED_ITEMS + 1
    results.add("The CSV of failed items, rows/s", database, rows / (monotonic() - began))


def large_queue(results):
    for database in chosen_databases():
        for kind, rows in (("done", 1000), *((kind, ROWS) for kind in KINDS)):
            with (
                database_server(database, durable=False) as server,
                imported("job_batch", url=(url := server.new_database())) as queue,
            ):
                queue.tasks.stats()
                fill(url, kind, rows)
                client = _measure_reads(results, database, queue.tasks, f"{rows:,} {kind} jobs")
                if rows == 1000:
                    _measure_export(results, database, client)
