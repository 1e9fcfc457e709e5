"""Tasks, beside huey. Each item does nothing, so only the bookkeeping is measured."""

import contextlib
from time import monotonic

import psutil
from quick_jobs import ROUNDS, huey, jobs_per_second
from results import OURS
from servers import family
from task_servers import database_server, dispatcher, imported, wait_for_task

ITEMS = 20_000


def tasks(results):
    with database_server("SQLite") as server:
        for _ in range(ROUNDS):
            with huey(server.new_database()) as (queue, workers), workers:
                jobs_per_second(queue, 1)
                results.add("Tasks, items/s", "huey", jobs_per_second(queue, ITEMS))
            with imported("batch", url=server.new_database()) as batch, dispatcher("batch"):
                for name, kind in ((OURS, "Once"), (f"{OURS}, idempotent", "Idempotent")):
                    results.add("Tasks, items/s", name, ITEMS / batch.seconds_for(kind, ITEMS))
                seconds = batch.seconds_for("Once", 1)
                results.add("A task of one item, s from submit to done", OURS, seconds)


def long_tasks(results):
    """One round: the long run takes over a minute."""
    for items in (30_000, 300_000):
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
