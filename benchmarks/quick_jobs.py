"""Jobs beside huey and procrastinate, an idle queue, and one task on several dispatchers.

Each contender has two processes that run jobs, and waits for the disk at each commit.
"""

import contextlib
import statistics
import time
from time import monotonic

import sqlalchemy as sa
from results import OURS
from servers import running, scratch, wait_until
from task_servers import (
    chosen_databases,
    cpu_seconds,
    database_server,
    dispatcher,
    imported,
    wait_for_task,
)

ROUNDS = 3
JOBS = 1500
LONE_JOBS = 40
IDLE_SECONDS = 20
SPREAD_ITEMS = 6000


@contextlib.contextmanager
def huey(url):
    # By default its idle workers look for a job ever more rarely, up to every 10 s.
    options = ["-w", "2", "-k", "process", "-d", "0.01", "-m", "0.01", "-n", "-q"]
    with (
        imported("huey_batch", url=url) as module,
        scratch() as directory,
        running(["huey_consumer", "huey_batch.huey", *options], directory),
    ):
        yield module


@contextlib.contextmanager
def procrastinate(url):
    command = ["procrastinate", "--log-level=warning", "--app=procrastinate_batch.app", "worker"]
    with imported("procrastinate_batch", url=url) as module, module.app.open(), scratch() as home:
        module.app.schema_manager.apply_schema()
        with running(command, home), running(command, home):
            yield module


@contextlib.contextmanager
def gsyncinvoke(url):
    with imported("job_batch", url=url) as module, dispatcher("job_batch"):
        yield module


PEERS = {"SQLite": [huey], "PostgreSQL": [procrastinate], "MariaDB": []}


def _lone_job(queue):
    began = monotonic()
    job = queue.submit(-1)
    wait_until(lambda: queue.is_done(job), 0.001, patience=60)
    return monotonic() - began


def _median_ms(queue):
    """With uneven gaps, so that a poll cannot fall into step with the submits."""
    times = [time.sleep(0.02 + n % 7 * 0.003) or _lone_job(queue) for n in range(LONE_JOBS)]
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
        latency = f"A job on {database}, ms from submit to done"
        with database_server(database) as server:
            for contender in [*PEERS[database], gsyncinvoke] * ROUNDS:
                name = contender.__name__
                with contender(server.new_database()) as queue:
                    _lone_job(queue)
                    results.add(latency, name, _median_ms(queue))
                    results.add(f"Jobs/s on {database}", name, jobs_per_second(queue, JOBS))
                    if name == OURS:
                        busy = [queue.tasks.submit("Slow", {"items": 10_000}) for _ in range(2)]
                        for task_id in busy:
                            wait_until(lambda q=queue, n=task_id: q.tasks.get(n).success)
                        results.add(latency, f"{OURS}, beside batches", _median_ms(queue))


def idle(results):
    with contextlib.ExitStack() as stack:
        pids = {}
        for database in chosen_databases():
            url = stack.enter_context(database_server(database)).new_database()
            with imported("job_batch", url=url) as queue:
                pids[database] = stack.enter_context(dispatcher("job_batch")).pid
                _lone_job(queue)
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
