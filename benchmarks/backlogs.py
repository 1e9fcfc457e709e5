"""What a job costs beside very many others, and while many are retried, cancelled or pruned."""

import contextlib
import gc
import multiprocessing
import os
import statistics
import time
import timeit
from time import monotonic

import sqlalchemy as sa
from quick_jobs import filling, lone_job, marks, median_ms
from servers import wait_until
from task_servers import (
    chosen_databases,
    cpu_seconds,
    database_server,
    dispatcher,
    imported,
)

from gsyncinvoke.tasks._db import schema

ROWS = int(os.environ.get("ROWS", 1_000_000))
DRAINED = 4000
IDLE_SECONDS = 5


@contextlib.contextmanager
def _queue(server, **settings):
    with imported("job_batch", url=(url := server.new_database()), **settings) as queue:
        queue.tasks.stats()
        yield queue, url


def _servers():
    for database in chosen_databases():
        with database_server(database) as server:
            yield database, server


def backlogs(results):
    for database, server in _servers():
        for names, count in ((3, 10_000), (3, ROWS // 2), (200, 20_000)):
            with marks() as rate, _queue(server, names=names) as (_, url):
                name = filling.text("do", filling.NUMBER % names)
                filling.add_jobs(url, count, name=name, **filling.READY)
                filling.analyze(url)
                with dispatcher("job_batch"):
                    case = f"{count:,} of {names} names"
                    results.add(f"Jobs/s from a backlog on {database}", case, rate(DRAINED))


def others(results):
    """A fifth each: of unknown names, of a newer version, due later, locked, in another queue."""
    unknown = filling.text("gone", filling.NUMBER % 50)
    kinds = [
        {"name": unknown, **filling.READY},
        {"name": "do", "version": 2, **filling.READY},
        {"name": "do", **filling.FUTURE},
        {"name": "do", **filling.BLOCKED},
        {"name": "do", "queue": "other", **filling.READY},
    ]
    for database, server in _servers():
        for count in (0, ROWS):
            with _queue(server) as (queue, url):
                for kind in kinds:
                    filling.add_jobs(url, count // len(kinds), **kind)
                filling.analyze(url)
                with dispatcher("job_batch") as process:
                    lone_job(queue)
                    pids, case = [process.pid, *server_pids(server)], f"{count:,} other jobs"
                    before = sum(map(cpu_seconds, pids))
                    time.sleep(IDLE_SECONDS)
                    share = (sum(map(cpu_seconds, pids)) - before) / IDLE_SECONDS
                    results.add(f"Idle with {database}, % of a core", case, share * 100)
                    results.add(f"A job among others on {database}, ms", case, median_ms(queue))
                    times = timeit.repeat(queue.tasks.stats, number=1, repeat=9)
                    results.add(f"stats() on {database}, ms", case, statistics.median(times) * 1000)


def server_pids(server):
    return [server._process.pid] if hasattr(server, "_process") else []


@contextlib.contextmanager
def _submitting(results, database, queue, case):
    """From a process of its own, as a web worker is, so that it shares no GIL with the change."""
    forking = multiprocessing.get_context("fork")
    stop, answers = forking.Event(), forking.SimpleQueue()

    def submit():
        gc.freeze()
        answers.put(queue.sleep.submit(0))
        waits = []
        while not stop.wait(0.01):
            waits.append(timeit.timeit(lambda: queue.sleep.submit(0), number=1))
        answers.put((statistics.quantiles(waits, n=100)[98], max(waits)))

    (writer := forking.Process(target=submit)).start()
    answers.get()
    began = monotonic()
    try:
        yield
    finally:
        stop.set()
        writer.join()
    results.add(f"Changing many jobs on {database}, s", case, monotonic() - began)
    for name, seconds in zip(("p99 of the submits", "slowest submit"), answers.get(), strict=True):
        results.add(f"The {name} meanwhile on {database}, ms", case, seconds * 1000)


def bulk(results):
    some = ROWS // 10
    for database, server in _servers():
        with _queue(server) as (queue, url):
            failed = filling.DONE | {"status": "failed", "success": 0, "fail": 1}
            filling.add_jobs(url, some, name="gone", **failed)
            failure = {"number": 0, "item": "{}", "error": '"no"', "in_doubt": False}
            with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
                filling.add_rows(
                    connection, schema.failures, some, task_id=filling.NUMBER + 1, **failure
                )
            filling.analyze(url)
            with dispatcher("job_batch"):
                lone_job(queue)
                with _submitting(results, database, queue, f"retry_all, {some:,}"):
                    assert queue.tasks.retry_all(name="gone") == some
                with _submitting(results, database, queue, f"cancel_all, {some:,}"):
                    assert queue.tasks.cancel_all(name="gone") == some
        with _queue(server, keep_seconds=3600) as (queue, url):
            filling.add_jobs(url, ROWS, name="gone", **filling.DONE | {"ended_at": 1000})
            filling.analyze(url)
            with _submitting(results, database, queue, f"keep, {ROWS:,}"), dispatcher("job_batch"):
                wait_until(lambda q=queue: not q.tasks.search(name="gone", limit=1), 0.5, 900)


def named_queues(results):
    for database, server in _servers():
        workers = {"default": 1, "slow": 2}
        with _queue(server, job_workers=workers) as (queue, _), dispatcher("job_batch"):
            lone_job(queue)
            measure = f"A job beside another named queue on {database}, ms from submit to done"
            results.add(measure, "that queue is empty", median_ms(queue))
            for _ in range(1000):
                queue.sleep.submit(1)
            results.add(measure, "that queue is full", median_ms(queue))
