"""What each integration adds to a call, and how soon a timed-out query leaves its server."""

import contextlib
from time import monotonic

import sqlalchemy as sa
from results import ROUNDS
from servers import wait_until
from task_servers import database_server, imported

import gsyncinvoke

CALLS = 1000
BUDGET = 0.2
# For each server: the modules, a long statement, and a query that finds it.
SERVERS = {
    "PostgreSQL": (
        ("psycopg2", "psycopg"),
        "SELECT pg_sleep(30)",
        "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'",
    ),
    "MariaDB": (
        ("mysqldb", "pymysql"),
        "SELECT SLEEP(30)",
        "SELECT 1 FROM information_schema.processlist WHERE state = 'User sleep'",
    ),
}


def integrations(results):
    with contextlib.ExitStack() as stack:
        subject = stack.enter_context(imported("integrated"))
        stack.enter_context(gsyncinvoke.serving("integrated"))
        subject.enter_request(stack)
        for _ in range(ROUNDS):
            for name, pool in subject.pools.items():
                (nothing := pool.invoke().nothing)()
                began = monotonic()
                for _ in range(CALLS):
                    nothing()
                microseconds = (monotonic() - began) / CALLS * 1e6
                results.add("An empty call with one integration, µs", name, microseconds)


def cancelling(results):
    for name, (modules, sleep, running) in SERVERS.items():
        with database_server(name, durable=False) as server:
            url = sa.make_url(server.new_database())
            for module in modules:
                ours = url.set(drivername=f"{url.get_backend_name()}+{module}")
                for late in _time_cancels(ours, sleep, sa.text(running)):
                    results.add("From the deadline until the query is gone, ms", module, late * 1e3)


def _time_cancels(url, sleep, running):
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with (
        imported("sleeper", url=url.render_as_string()) as subject,
        gsyncinvoke.serving("sleeper"),
        engine.connect() as observer,
    ):
        for _ in range(ROUNDS):
            subject.sync.invoke().run("SELECT 1")
            deadline = monotonic() + BUDGET
            with contextlib.suppress(gsyncinvoke.InvokeTimeout):
                subject.sync.invoke(BUDGET).run(sleep)
            wait_until(lambda: not observer.execute(running).all(), 0.001)
            yield monotonic() - deadline
