"""Very many jobs in one statement, for the tests and the benchmarks of large queues."""

import sqlalchemy as sa

from gsyncinvoke.tasks._db import schema
from gsyncinvoke.tasks._db.schema import Now, Stage, counts, tasks

_THOUSAND = sa.Table("numbers", sa.MetaData(), sa.Column("n", sa.Integer))
_HIGH, _LOW = _THOUSAND.alias(), _THOUSAND.alias()
#: A row's place among those that are added, from 0.
NUMBER = _HIGH.c.n * 1000 + _LOW.c.n
A_DAY = 86_400_000

READY = {"status": "pending", "stage": Stage.READY.value, "wake_at": Now()}
FUTURE = {**READY, "stage": Stage.WAITING.value, "wake_at": Now() + A_DAY, "run_at": Now() + A_DAY}
BLOCKED = {**READY, "stage": Stage.BLOCKED.value, "lock_name": "taken"}
DONE = {"status": "done", "stage": Stage.NONE.value, "success": 1, "ended_at": Now()}


def text(*parts):
    """Of strings and numeric columns. MySQL would add two binary strings as numbers."""
    first, *rest = (sa.literal(p) if isinstance(p, str) else sa.cast(p, sa.String) for p in parts)
    return sum(rest, first)


def add_rows(connection, table, count, /, **values):
    """Up to a million."""
    if not sa.inspect(connection).has_table(_THOUSAND.name):
        _THOUSAND.create(connection)
        connection.execute(_THOUSAND.insert(), [{"n": n} for n in range(1000)])
    columns = [v if isinstance(v, sa.ColumnElement) else sa.literal(v) for v in values.values()]
    rows = sa.select(*columns).select_from(_HIGH.join(_LOW, sa.true()))
    rows = rows.where(count > NUMBER, _HIGH.c.n <= count // 1000).order_by(NUMBER)
    connection.execute(table.insert().from_select(list(values), rows))


def add_jobs(url, count, /, **values):
    """As a dispatcher's sweep would have left them. The queue's tables must exist."""
    job = {"is_job": 1, "listed": 1, "total": 1, "created_at": Now(), "modified_at": Now()}
    job |= {"params": text('{"item": ', NUMBER, "}"), "success": 0, "fail": 0} | values
    job.update(counted=job["status"], counted_success=job["success"], counted_fail=job["fail"])
    kind = tasks.c["is_job", "queue", "name", "version", "counted"]
    sums = sa.func.count(), *map(sa.func.sum, tasks.c["counted_success", "counted_fail"])
    recount = sa.select(*kind, *sums).where(tasks.c.counted.is_not(None)).group_by(*kind)
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        add_rows(connection, tasks, count, **job)
        connection.execute(counts.delete().where(counts.c.status != schema.PRUNED))
        connection.execute(counts.insert().from_select(counts.c.keys(), recount))


def analyze(url):
    """A server does this by itself, soon after a large change."""
    engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        if engine.name == "postgresql":
            connection.exec_driver_sql("VACUUM ANALYZE")
        elif engine.name != "sqlite":
            connection.exec_driver_sql(f"ANALYZE TABLE {tasks.name}, {schema.failures.name}")
