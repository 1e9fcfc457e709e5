"""No step of a runner, a dispatcher or a reader goes through the rows that wait or have ended."""

import filling
import pytest
import sqlalchemy as sa
from filling import NUMBER, text

from gsyncinvoke.tasks._db import dispatchers, jobs, leases, queries, statements, sweep
from gsyncinvoke.tasks._db.backlog import Backlog
from gsyncinvoke.tasks._db.schema import tasks
from gsyncinvoke.tasks._model import Filter
from gsyncinvoke.tasks._store.database import Database

EACH_KIND = 2000
KINDS = [
    {"name": text("gone", NUMBER % 20), **filling.READY},
    {"name": "send", "version": 2, **filling.READY},
    {"name": "send", "queue": "other", **filling.READY},
    {"name": "send", **filling.FUTURE},
    {"name": "send", **filling.BLOCKED},
    {"name": "send", "priority": NUMBER % 3, **filling.READY},
    {"name": "ended", "owner": "b", **filling.READY},
]
SEARCHES = [
    Filter(),
    Filter(statuses=["failed"]),
    Filter(statuses=["done"]),
    Filter(name="send", statuses=["done"]),
    Filter(name="Mail"),
    Filter(owner="a"),
    Filter(owner="b", name="send"),
    Filter(owner="b", statuses=["done"]),
    Filter(queue="other"),
    Filter(key="none"),
    Filter(has_failures=True),
]
_POSTGRESQL_ROWS = (
    "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname ~ '^gsync'"
)


def cost(connection, work):
    """In the database's own steps, or in the rows that it has looked at."""
    if connection.dialect.name == "sqlite":
        steps, raw = [], connection.connection.dbapi_connection
        raw.set_progress_handler(lambda: steps.append(1), 10)
        work(connection)
        raw.set_progress_handler(None, 0)
        return len(steps)

    def rows_so_far():
        if connection.dialect.name == "postgresql":
            return connection.exec_driver_sql(_POSTGRESQL_ROWS).scalar()
        found = connection.execute(sa.text("SHOW SESSION STATUS LIKE 'Handler_%'"))
        return sum(int(n) for name, n in found if "_read_" in name or "icp_attempts" in name)

    before = rows_so_far()
    work(connection)
    return rows_so_far() - before


def run_a_job(connection, config):
    backlog = Backlog(lambda work: work(connection), config, "default")
    backlog.scan()
    first = backlog.peek()
    assert (first.name, first.version, first.priority) == ("send", 1, 2)
    jobs.take(connection, [first.id], "holder")
    jobs.succeed(connection, [(jobs.lock(connection, [first.id])[first.id], "null")])


def steps(config):
    return {
        "job": lambda c: run_a_job(c, config),
        "tasks": lambda c: Backlog(lambda work: work(c), config, None).scan(),
        "look": sweep.look,
        "counts": queries.counts,
        "sweep": sweep.sweep,
        "lock": lambda c: sweep.pass_on(c, {"taken", "free"}),
        "leases": leases.find_all,
        "stranded": dispatchers.stranded,
        "wait": queries.longest_wait,
        "prune": lambda c: sweep.prune(c, {"done": 1000, "failed": 1000}),
        **{f"{each}": lambda c, each=each: queries.find_ids(c, each, 10) for each in SEARCHES},
        **{f"{e} on": lambda c, e=e: queries.find_ids(c, e, 10, after=0) for e in SEARCHES},
    }


@pytest.mark.parametrize("is_analysed", [False, True])
def test_each_step_costs_less_than_reading_one_kind_of_row(mail, is_analysed):
    shop = mail(job={})
    shop.tasks.stats()
    # So many that a planner expects to meet one soon, if it goes back from the newest row.
    filling.add_jobs(shop.url, 10 * EACH_KIND, name="send", owner="a", **filling.DONE)
    for kind in KINDS:
        filling.add_jobs(shop.url, EACH_KIND, **kind)
    if is_analysed:
        filling.analyze(shop.url)
    runner, other = Database(shop.config), Database(shop.config)
    runner.on_session = statements.allow_preparing
    half = sa.select(sa.func.max(tasks.c.params)).where(tasks.c.id <= EACH_KIND // 2)
    limit = runner.write(lambda c: cost(c, lambda c: c.scalar(half)))
    costs = {
        name: (runner if name == "job" else other).write(lambda c, work=work: cost(c, work))
        for name, work in steps(shop.config).items()
    }
    runner.close()
    other.close()
    assert min(costs["job"], limit) > 0
    assert {name: each for name, each in costs.items() if each > limit} == {}, limit
