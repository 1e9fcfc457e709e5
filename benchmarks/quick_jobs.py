"""Jobs beside their peers, an idle queue, and one task on several dispatchers.

Each contender has two processes that run jobs, and waits for the disk at each commit.
"""

import contextlib
import os
import statistics
import time
from functools import partial
from time import monotonic
from unittest import mock

import sqlalchemy as sa
from results import OURS
from servers import running, scratch, wait_until
from subject.marks import EVERY
from task_servers import (
    chosen_databases,
    cpu_seconds,
    database_server,
    dispatcher,
    from_tests,
    imported,
    wait_for_task,
)

filling = from_tests("filling")
ROUNDS = int(os.environ.get("ROUNDS", 3))
JOBS = 3000
LONE_JOBS = 40
IDLE_SECONDS = 20
SPREAD_ITEMS = 6000


# Each contender gives its module, and a context in which its workers run.


@contextlib.contextmanager
def _processes(*commands):
    with scratch() as directory, contextlib.ExitStack() as stack:
        for command in commands:
            stack.enter_context(running(command, directory))
        yield


@contextlib.contextmanager
def huey(url):
    # By default its idle workers look for a job ever more rarely, up to every 10 s.
    options = ["-w", "2", "-k", "process", "-d", "0.01", "-m", "0.01", "-n", "-q"]
    with imported("huey_batch", url=url) as module:
        yield module, _processes(["huey_consumer", "huey_batch.huey", *options])


@contextlib.contextmanager
def pgqueuer(url):
    with imported("pgqueuer_batch", url=url) as module, module.connection():
        module.install()
        yield module, _processes(*[["python", "-m", "pgqueuer_batch"]] * 2)


@contextlib.contextmanager
def procrastinate(url):
    command = ["procrastinate", "--log-level=warning", "--app=procrastinate_batch.app", "worker"]
    with imported("procrastinate_batch", url=url) as module, module.app.open():
        module.app.schema_manager.apply_schema()
        yield module, _processes(command, command)


@contextlib.contextmanager
def gsyncinvoke(url, **job):
    with imported("job_batch", url=url, job=job) as module:
        yield module, dispatcher("job_batch")


# Each with a backlog that takes it a few seconds.
PEERS = {
    "SQLite": {"huey": (huey, 6000)},
    "PostgreSQL": {"PGQueuer": (pgqueuer, 15_000), "procrastinate": (procrastinate, 1000)},
    "MariaDB": {},
}
OUR_JOBS = {
    OURS: (gsyncinvoke, 6000),
    f"{OURS}, idempotent": (partial(gsyncinvoke, idempotent=True), 15_000),
}


@contextlib.contextmanager
def marks():
    """Gives a function that waits for so many jobs, and returns the rate of the last 80 %."""

    def rate(count):
        def times():
            return sorted(map(float, path.read_text().split()))

        wait_until(lambda: len(times()) >= count // EVERY, 0.1)
        steady = times()[count // EVERY // 5 : count // EVERY]
        return (len(steady) - 1) * EVERY / (steady[-1] - steady[0])

    with scratch() as directory, mock.patch.dict(os.environ, MARKS=str(path := directory / "m")):
        path.touch()
        yield rate


def lone_job(queue):
    began = monotonic()
    job = queue.submit(-1)
    wait_until(lambda: queue.is_done(job), 0.001, patience=60)
    return monotonic() - began


def median_ms(queue):
    """With uneven gaps, so that a poll cannot fall into step with the submits."""
    times = [time.sleep(0.02 + n % 7 * 0.003) or lone_job(queue) for n in range(LONE_JOBS)]
    return statistics.median(times) * 1000


def jobs_per_second(queue, count):
    """One process submits them one by one, while the workers run them."""
    began = monotonic()
    for item in range(count):
        queue.submit(item)
    wait_until(queue.is_empty, 0.02)
    return count / (monotonic() - began)


def jobs(results):
    for database in chosen_databases():
        with database_server(database) as server:
            for name, contender in [*(PEERS[database] | OUR_JOBS).items()] * ROUNDS:
                _measure(results, database, name, *contender, server.new_database())


def _measure(results, database, name, contender, backlog, url):
    latency = f"A job on {database}, ms from submit to done"
    with marks() as rate, contender(url) as (queue, workers):
        if name in OUR_JOBS:
            # The rows that so many submits would leave, in a fraction of the time.
            queue.tasks.stats()
            filling.add_jobs(url, backlog, name="do", **filling.READY)
        else:
            for item in range(backlog):
                queue.submit(item)
        with workers:
            results.add(f"Draining a backlog on {database}, jobs/s", name, rate(backlog))
            wait_until(queue.is_empty)
            results.add(latency, name, median_ms(queue))
            measure = f"Submitting while the workers run on {database}, jobs/s"
            results.add(measure, name, jobs_per_second(queue, JOBS))
            if name == OURS:
                for task_id in [queue.tasks.submit("Slow", {"items": 10_000}) for _ in range(2)]:
                    wait_until(lambda task_id=task_id: queue.tasks.get(task_id).success)
                results.add(latency, f"{OURS}, beside batches", median_ms(queue))


def idle(results):
    with contextlib.ExitStack() as stack:
        pids = {}
        for database in chosen_databases():
            url = stack.enter_context(database_server(database)).new_database()
            with imported("job_batch", url=url) as queue:
                pids[database] = stack.enter_context(dispatcher("job_batch")).pid
                lone_job(queue)
        time.sleep(2)
        before = {database: cpu_seconds(pid) for database, pid in pids.items()}
        time.sleep(IDLE_SECONDS)
        for database, pid in pids.items():
            share = (cpu_seconds(pid) - before[database]) / IDLE_SECONDS
            results.add("An idle queue with a job, % of a core", database, share * 100)


def spread(results):
    """One round. The database's work is that of the whole run, divided by its items."""
    with database_server("PostgreSQL") as server:
        postmaster = int((server.home / "data/postmaster.pid").read_text().split()[0])
        for hosts in (1, 4):
            url, name = server.new_database(), f"{hosts} dispatcher{'s' * (hosts > 1)}"
            with imported("job_batch", url=url) as queue, contextlib.ExitStack() as stack:
                for _ in range(hosts):
                    stack.enter_context(dispatcher("job_batch"))
                before, began = _database_work(url, postmaster), monotonic()
                task_id = queue.tasks.submit("Spread", {"items": SPREAD_ITEMS})
                wait_for_task(queue.tasks, task_id, 0.1)
                rate = SPREAD_ITEMS / (monotonic() - began)
                results.add("A spread task of 10 ms items, items/s", name, rate)
                for measure, value in _database_work(url, postmaster).items():
                    each = (value - before[measure]) / SPREAD_ITEMS
                    results.add(f"PostgreSQL for each item, {measure}", name, each)


def _database_work(url, postmaster):
    query = "SELECT txid_current(), pg_current_wal_insert_lsn() - '0/0'"
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        writes, log_bytes = connection.exec_driver_sql(query).one()
    return {
        "write transactions": writes,
        "bytes of log": float(log_bytes),
        "µs of CPU": cpu_seconds(postmaster) * 1e6,
    }
