"""Pages, metrics, commands and prune, with a million finished jobs and a million failed items."""

import contextlib
import os
import statistics
import threading
import timeit
from datetime import timedelta
from itertools import accumulate
from time import monotonic

import sqlalchemy as sa
from task_servers import chosen_databases, database_server, imported
from werkzeug.test import Client

from gsyncinvoke.metrics import TaskCollector
from gsyncinvoke.tasks._db import schema
from gsyncinvoke.web import dashboard

ROWS = int(os.environ.get("ROWS", 1_000_000))
# To keep the run short, the export and the prune take only this many of the rows.
SOME = ROWS // 10
PAGES = (
    "/",
    "/tasks",
    "/tasks?before=100",
    "/tasks?status=failed",
    "/tasks?name=Slow",
    "/tasks?owner=shop-1&status=failed",
    "/tasks?name=do&status=done",
    "/tasks?name=Slow&owner=shop-1",
    "/tasks?name=do&owner=shop-1&status=failed",
    "/tasks?name=Slow&owner=shop-1&status=done",
    "/tasks?owner=shop-1&status=done&before=500",
    "/tasks/1",
    f"/tasks/1?after={ROWS - 100}",
    "/schedules",
    "/dispatchers",
)


def _fill(url, rows):
    """Task 1 has all the failed items. The others are done jobs of five owners, some old."""
    tasks, engine = schema.tasks, sa.create_engine(url, poolclass=sa.NullPool)
    small = sa.Table("numbers", sa.MetaData(), sa.Column("n", sa.Integer))
    high, low = small.alias(), small.alias()
    number = high.c.n * 1000 + low.c.n
    numbers = sa.select().select_from(high.join(low, sa.true())).where(number < rows)

    def insert(table, **values):
        columns = [v if isinstance(v, sa.ColumnElement) else sa.literal(v) for v in values.values()]
        connection.execute(table.insert().from_select(list(values), numbers.add_columns(*columns)))

    finished = {"status": "done", "params": "{}", "tallied": 1, "listed": 1}
    finished["ended_at"] = schema.Now()
    with engine.begin() as connection:
        small.create(connection)
        connection.execute(small.insert(), [{"n": n} for n in range(1000)])
        connection.execute(tasks.insert().values(name="Slow", total=rows, fail=rows, **finished))
        owner = sa.case(*((number % 5 == n, f"shop-{n}") for n in range(5)))
        finished["ended_at"] = sa.case((number < SOME, 1000), else_=schema.Now())
        insert(tasks, name="do", owner=owner, is_job=1, total=1, success=1, **finished)
        item = sa.cast(number, sa.String)
        insert(schema.failures, task_id=1, number=number, item=item, error='"no"', in_doubt=False)
        groups = tasks.c.name, tasks.c.status
        sums = sa.func.count(), sa.func.sum(tasks.c.success), sa.func.sum(tasks.c.fail)
        query = sa.select(*groups, *sums).group_by(*groups)
        connection.execute(schema.totals.insert().from_select(schema.totals.c.keys(), query))
        # A server does this by itself, soon after such a change.
        if engine.name == "postgresql":
            connection.exec_driver_sql("ANALYZE")
        elif engine.name != "sqlite":
            connection.exec_driver_sql(f"ANALYZE TABLE {tasks.name}, {schema.failures.name}")


def _ms(operation):
    return statistics.median(timeit.repeat(operation, number=1, repeat=5)) * 1000


def _measure_reads(results, database, tasks, rows):
    client = Client(dashboard(tasks, authorize=lambda _: "write"))

    def get(path):
        response = client.get(path)
        assert response.status_code == 200, response.text

    name = f"{rows:,} jobs"
    times = {path: _ms(lambda path=path: get(path)) for path in PAGES}
    slowest = max(times, key=times.get)
    print(f"{database}, {name}: the slowest page is {slowest}", flush=True)
    results.add(f"The slowest page on {database}, ms", name, times[slowest])
    results.add(f"The median page on {database}, ms", name, statistics.median(times.values()))
    collector = TaskCollector(tasks)
    results.add(f"TaskCollector on {database}, ms", name, _ms(lambda: list(collector.collect())))

    def commands():
        tasks.cancel(task_id := tasks.submit("do", {"item": 1}))
        tasks.get(task_id)
        tasks.search(status=["pending", "done"])
        tasks.search(name="do", status="done")

    results.add(f"Submit, cancel, get and two searches on {database}, ms", name, _ms(commands))
    return client


def _measure_export(results, database, client):
    began = monotonic()
    counts = accumulate(
        chunk.count(b"\n") for chunk in client.get("/tasks/1/failures.csv").response
    )
    rows = next(count for count in counts if count > SOME)
    results.add("The CSV of failed items, rows/s", database, rows / (monotonic() - began))


def _measure_prune(results, database, tasks):
    waits, stop = [], threading.Event()

    def submit():
        while not stop.wait(0.05):
            waits.append(timeit.timeit(lambda: tasks.submit("do", {"item": 1}), number=1))

    (writer := threading.Thread(target=submit)).start()
    began = monotonic()
    with contextlib.ExitStack() as stack:
        stack.callback(writer.join)
        stack.callback(stop.set)
        assert tasks.prune(timedelta(days=1)) == SOME
    results.add("prune, jobs/s", database, SOME / (monotonic() - began))
    results.add("The slowest submit during prune, ms", database, max(waits) * 1000)


def large_queue(results):
    for database in chosen_databases():
        with database_server(database, durable=False) as server:
            for rows in (1000, ROWS):
                with imported("job_batch", url=(url := server.new_database())) as queue:
                    queue.tasks.stats()
                    _fill(url, rows)
                    client = _measure_reads(results, database, queue.tasks, rows)
            _measure_export(results, database, client)
            _measure_prune(results, database, queue.tasks)
