"""Databases of earlier releases, and who may create the tables."""

import shutil
import tarfile
from collections import Counter

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from databases import execute, make_engine
from harness import APPS, PYTHON_WITH_TASKS, ROOT, Gate, wait_until
from tasking import kill_at_once, on_servers, on_sqlite

from gsyncinvoke import ConfigError
from gsyncinvoke.tasks import ItemFailure, TaskQueue, include_name
from gsyncinvoke.tasks._admin import Admin
from gsyncinvoke.tasks._db import queries, schema

FILL = """
from datetime import datetime, timezone
from jobs import tasks
tasks.submit("Count", {"n": 5, "raise": [1], "segfault": [3]}, owner="商店 1")
tasks.submit("Count", {"listing": "raise"})
tasks.pause(tasks.submit("Count", {"n": 2}))
tasks.cancel(tasks.submit("Count", {"n": 2}))
tasks.submit("Count", {"n": 10, "wait": [4]})
tasks.submit("Count", {"n": 2}, key="weekly")
tasks.submit("Count", run_at=datetime(2999, 1, 1, tzinfo=timezone.utc))
"""


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """For each release, the environment in which a process runs it.

    Each archive is `git archive COMMIT gsyncinvoke | xz`, of 54c62fc and of 0ca443b.
    """
    found = {}
    for release in ("0.1", "0.2"):
        path = tmp_path_factory.mktemp("released")
        with tarfile.open(ROOT / f"tests/fixtures/release-{release}.tar.xz") as tar:
            # Newer Pythons warn unless there is a filter, and older ones have none to name.
            tar.extraction_filter = lambda member, _: member
            tar.extractall(path)
        found[release] = {"PYTHONPATH": f"{path}:{APPS}", "PYTHONDONTWRITEBYTECODE": ""}
    return found


def run_python(sandbox, code, env=()):
    result = sandbox.run(PYTHON_WITH_TASKS, code, env=dict(env))
    assert result.returncode == 0, result.stderr


def assert_has_this_format(shop, earlier=None):
    assert shop.sql("SELECT * FROM gsyncinvoke_schema") == [(schema.VERSION,)]
    inspector, indexes = sa.inspect(make_engine(shop.url)), set()
    for table in schema.metadata.tables.values():
        assert {each["name"] for each in inspector.get_columns(table.name)} >= set(table.c.keys())
        indexes |= {each["name"] for each in inspector.get_indexes(table.name)}
    indexes -= {"open_key", "gsyncinvoke_tasks_open_key_key"}
    kept = {"gsyncinvoke_tasks_ready"} if earlier == 2 and shop.url.startswith("mysql") else set()
    assert indexes == set(map(schema.index_name, schema.INDEXES)) | kept


KILLED = """
import os, sqlalchemy as sa, {module}
@sa.event.listens_for(sa.Engine, "after_cursor_execute")
def die(connection, cursor, statement, *_):
    if {statement!r} in statement:
        os.kill(os.getpid(), 9)
{module}.tasks.get(2)
"""


def migrate_the_hard_way(shop, module, version):
    """Two processes are killed in the middle of it, and then two race."""
    sandbox, gate = shop.sandbox, Gate(shop.sandbox, "race")
    for statement in ("ADD COLUMN", "tasks_by_name"):
        script = KILLED.format(module=module, statement=statement)
        assert sandbox.run(PYTHON_WITH_TASKS, script).returncode == -9
        assert shop.sql("SELECT * FROM gsyncinvoke_schema") == [(version,)]
    script = f"import {module}, sqlalchemy, tools; tools.wait_at('race'); {module}.tasks.get(2)"
    racers = [sandbox.start(PYTHON_WITH_TASKS, script) for _ in range(2)]
    gate.wait_for(2)
    gate.open()
    assert [racer.wait() for racer in racers] == [0, 0]
    assert_has_this_format(shop, version)


def summary(shop):
    return [(t.status, t.success, t.fail) for t in shop.tasks.search(limit=100)][::-1]


def assert_counts_are_right(shop):
    def are_right():
        infos, stats = shop.tasks.search(limit=100), shop.tasks.stats()
        counted = +Counter(stats.by_status), stats.failed_items
        return counted == (Counter(each.status for each in infos), sum(i.fail for i in infos))

    wait_until(are_right)


def test_format_1_opens_whole_while_its_dispatcher_runs(make_shop, url, sandbox, gate, releases):
    shop, old = make_shop(url, processes=1), releases["0.1"]
    run_python(sandbox, FILL, old)
    shop.dispatcher(env=old)
    gate.wait_for()
    kill_at_once(sandbox.processes())
    script = (
        "from jobs import tasks, tools\n"
        "tasks.submit('Pair', {'n': 50, 'wait': [20, 21]}, priority=1); tools.wait_at('gate')\n"
        "tasks.submit('Count', {'n': 3}); tools.wait_at('mended'); tasks.retry(1)"
    )
    old_web_worker = sandbox.start(PYTHON_WITH_TASKS, script, env=old)
    gate.wait_for(2)
    old_dispatcher = shop.dispatcher(env=old)
    gate.wait_for(4)
    migrate_the_hard_way(shop, "jobs", 1)
    assert summary(shop) == [
        *(("done", 3, 2), ("failed", 0, 0), ("paused", 0, 0), ("cancelled", 0, 0)),
        *(("running", 4, 0), ("pending", 0, 0), ("pending", 0, 0), ("running", 20, 0)),
    ]
    assert (shop.tasks.get(1).owner, len(shop.tasks.failures(1))) == ("商店 1", 2)
    assert shop.tasks.submit("Count", key="weekly") == 6
    shop.tasks.resume(3)
    shop.sql("UPDATE gsyncinvoke_tasks SET lease_until = 0 WHERE id = 5")
    shop.dispatcher()
    assert (shop.wait_for(5).success, shop.runs(5)) == (9, Counter(range(10)))
    shop.assert_each_ran_once(3, 2)
    shop.assert_each_ran_once(6, 2)
    gate.open()
    shop.assert_each_ran_once(8, 50)
    old_dispatcher.wait_for_output("Task Pair 8 is done")
    assert (shop.column(8, "attempt"), "started" in old_dispatcher.output.split("8 is")[1]) == (
        1,
        0,
    )
    Gate(sandbox, "mended").wait_for()
    shop.assert_each_ran_once(shop.tasks.search()[0].id, 3)
    wait_until(lambda: shop.column(1, "counted") == "done")
    sandbox.write("mended", "")
    assert old_web_worker.wait() == 0
    assert shop.wait_for(1).success == 4
    assert shop.tasks.get(7).status == "pending"
    assert_counts_are_right(shop)


FILL_2 = """
import time
from datetime import date, datetime, timedelta, timezone
from mailing import tasks, tools

def submit(name, until=None, **more):
    options = {each: more.pop(each) for each in ("lock", "run_at", "key") if each in more}
    task_id = tasks.submit(name, more, **options)
    while until and not until(tasks.get(task_id)):
        time.sleep(0.01)
    return task_id

ended = lambda task: task.ended_at
tasks.cancel(submit("Mail"))
tasks.prune(timedelta(0))
tasks.pause(submit("send"))
tasks.cancel(submit("send"))
submit("send", run_at=datetime(2999, 1, 1, tzinfo=timezone.utc), key="later")
tools.wait_at("first")
submit("send", ended, result=date(2030, 1, 31))
submit("send", ended, refuse=[0])
submit("send", lambda task: task.memo, item=1, raise_once=[1])
submit("Mail", ended, n=3, refuse=[1])
submit("Mail", lambda task: task.success == 2 and task.status == "pending", n=3, raise_once=[1])
submit("Mail", ended, n="many")
# The second dispatcher would join the first spread task, if that had items left.
for go, n in (("second", 5), ("gate", 10)):
    submit("Mail", n=10, wait=[4], lock=go)
    submit("send", item=2, lock=go)
    submit("Wide", n=n, wait=[4])
    submit("send", item=3, wait=[3])
    tools.wait_at(go)
submit("send", item=4)
tasks.cancel(4)
"""


def test_format_2_opens_whole_while_its_dispatcher_runs(mail, sandbox, gate, releases):
    retries = {"retries": 1, "retry_delay": 3600}
    shop, old = mail(job=retries, task={**retries, "wide": True}), releases["0.2"]
    old_web_worker = sandbox.start(PYTHON_WITH_TASKS, FILL_2, env=old)
    first, second = Gate(sandbox, "first"), Gate(sandbox, "second")
    first.wait_for()
    shop.dispatcher(env=old)
    first.open()
    gate.wait_for(3)
    kill_at_once([each for each in sandbox.processes() if each.pid != old_web_worker.pid])
    second.open()
    old_dispatcher = shop.dispatcher(env=old)
    gate.wait_for(7)
    migrate_the_hard_way(shop, "mailing", 2)
    running = [("running", 4, 0), ("pending", 0, 0), ("running", 4, 0), ("running", 0, 0)]
    assert summary(shop) == [
        *(("paused", 0, 0), ("cancelled", 0, 0), ("pending", 0, 0), ("done", 1, 0)),
        *(("failed", 0, 1), ("pending", 0, 0), ("done", 2, 1), ("pending", 2, 0)),
        *(("failed", 0, 0), *running, *running),
    ]
    assert str(shop.tasks.get(5).result) == "2030-01-31"
    assert shop.tasks.failures(6) == [ItemFailure({"refuse": [0]}, "no such address", False)]
    assert shop.tasks.submit("send", key="later") == 4
    assert [each[4:] for each in shop.read(queries.counts) if each.status == "pruned"] == [
        ("pruned", 1, 0, 0)
    ]
    shop.tasks.resume(2)
    shop.sql("UPDATE gsyncinvoke_tasks SET lease_until = 0 WHERE id IN (11, 14)")
    shop.sql("UPDATE gsyncinvoke_shares SET lease_until = 0 WHERE task_id = 13")
    shop.let_an_hour_pass()
    shop.dispatcher()
    for task_id, n in ((11, 10), (13, 5)):
        assert (shop.wait_for(task_id).fail, shop.runs(task_id)) == (1, Counter({*range(n)} - {4}))
    assert shop.wait_for(12).started_at >= shop.tasks.get(11).ended_at
    assert [shop.wait_for(each).success for each in (2, 7, 9)] == [1, 1, 3]
    shop.wait_for(14, "failed")
    assert [each.in_doubt for each in shop.tasks.failures(14)] == [True]
    assert (shop.tasks.get(16).status, shop.tasks.pause(17)) == ("pending", True)
    gate.open()
    shop.wait_for(17, "paused")
    shop.tasks.resume(17)
    for task_id in (15, 17):
        shop.assert_each_ran_once(task_id, 10)
    assert shop.wait_for(16).started_at >= shop.tasks.get(15).ended_at
    assert old_web_worker.wait() == 0
    assert [shop.wait_for(each).success for each in (18, shop.tasks.search()[0].id)] == [1, 1]
    assert Counter(each.item for each in shop.tries(0)) == {0: 3, 1: 2, 2: 2, 3: 2, 4: 1}
    assert (shop.tasks.get(4).status, shop.tasks.retry(8)) == ("cancelled", 1)
    assert "Traceback" not in old_dispatcher.output
    shop.wait_for(8)
    assert_counts_are_right(shop)


@on_servers
def test_a_role_that_may_not_alter_tables_is_told_to_migrate(shop, sandbox, releases):
    run_python(sandbox, FILL, releases["0.1"])
    url = sa.make_url(shop.url)
    role, rights = f"app_{url.database}", "SELECT, INSERT, UPDATE, DELETE"
    if url.get_backend_name() == "postgresql":
        shop.sql(f"CREATE ROLE {role} LOGIN")
        grant = f"GRANT {rights} ON ALL TABLES IN SCHEMA public TO {role}"
    else:
        shop.sql(f"CREATE USER {role}@localhost")
        grant = f"GRANT {rights} ON {url.database}.* TO {role}@localhost"
    shop.sql(grant)
    limited = TaskQueue(url.set(username=role))
    with pytest.raises(ConfigError, match="gsyncinvoke tasks migrate"):
        limited.get(1)
    for statement in Admin(limited).migration_sql():
        shop.sql(statement.replace(":", "\\:"))
    shop.sql(grant)
    assert_has_this_format(shop)
    assert (limited.pause(6), shop.admin.migrate()) == (True, False)


@on_servers
def test_a_schema_keeps_two_queues_apart(shop, make_shop):
    name = f"Queue {sa.make_url(shop.url).database}"
    other = make_shop(shop.url, schema=name)
    with make_engine(shop.url).begin() as connection:
        task_id = other.tasks.submit("Count", {"n": 2, "false": [1]}, connection=connection)
    other.dispatcher()
    wait_until(lambda: other.tasks.get(task_id).ended_at)
    assert (len(other.tasks.failures(task_id)), other.tasks.retry(task_id)) == (1, 1)
    assert sa.inspect(make_engine(shop.url)).get_table_names() == []
    assert shop.tasks.search() == []


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_a_submission_ignores_the_search_path_of_a_tenant(shop, make_shop):
    tenant = make_shop(shop.url, schema="tenant").tasks
    assert tenant.search() == []
    engine = make_engine(shop.url, execution_options={"schema_translate_map": {None: "tenant"}})
    with engine.begin() as connection:
        connection.exec_driver_sql("SET search_path = tenant")
        shop.tasks.submit("Count", key="k", connection=connection)
    assert (len(shop.tasks.search()), tenant.search()) == (1, [])


def test_alembic_leaves_the_tables_alone(make_shop):
    shop = make_shop()
    shop.submit()
    execute(shop.url, "CREATE TABLE orders (id INTEGER)")
    with make_engine(shop.url).connect() as connection:
        context = MigrationContext.configure(connection, opts={"include_name": include_name})
        changes = compare_metadata(context, sa.MetaData())
    assert [(verb, table.name) for verb, table in changes] == [("remove_table", "orders")]


@on_sqlite
def test_a_database_of_format_2_opens_whole(mail, sandbox, gate):
    shutil.copy(ROOT / "tests/fixtures/format-2.sqlite", sandbox.path / "tasks.db")
    shop = mail(job={}, task={"retries": 1, "spread": True})
    assert [(t.name, t.status, t.success, t.fail) for t in shop.tasks.search()][::-1] == [
        *(("send", "done", 1, 0), ("send", "failed", 0, 1), ("Mail", "pending", 2, 0)),
        *(("Mail", "running", 4, 0), ("send", "pending", 0, 0), ("send", "running", 0, 0)),
    ]
    assert str(shop.tasks.get(1).result) == "2030-01-31"
    assert shop.tasks.failures(2) == [ItemFailure({"refuse": [0]}, "no such address", False)]
    shop.sql("UPDATE gsyncinvoke_retries SET due_at = 0")
    shop.sql("UPDATE gsyncinvoke_tasks SET wake_at = 0")
    gate.open()
    shop.dispatcher()
    assert (shop.wait_for(3).fail, [each.item for each in shop.tries(3)]) == (1, [1])
    assert (shop.wait_for(4).success, sorted(shop.runs(4))) == (9, [5, 6, 7, 8, 9])
    assert shop.wait_for(5).started_at >= shop.tasks.get(4).ended_at
    shop.wait_for(6, "failed")
    shop.wait_for(shop.tasks.search(name="ended")[0].id)


@on_sqlite
def test_a_database_of_format_3_opens_whole(mail, sandbox, gate):
    shutil.copy(ROOT / "tests/fixtures/format-3.sqlite", sandbox.path / "tasks.db")
    shop = mail(job={"queue": "slow"}, task={"retries": 1}, job_workers={"default": 1, "slow": 1})
    assert [(t.name, t.queue, t.status, t.success, t.fail) for t in shop.tasks.search()][::-1] == [
        *(("send", "slow", "done", 1, 0), ("send", "slow", "failed", 0, 1)),
        *(("Mail", "default", "pending", 2, 0), ("Mail", "default", "running", 4, 0)),
        *(("send", "slow", "pending", 0, 0), ("send", "slow", "running", 0, 0)),
    ]
    assert str(shop.tasks.get(1).result) == "2030-01-31"
    for traceback in (shop.tasks.failures(2)[0].traceback, shop.tasks.get(3).traceback):
        assert traceback.endswith('raise ConnectionError("503")\nConnectionError: 503\n')
    shop.sql("UPDATE gsyncinvoke_retries SET due_at = 0")
    shop.sql("UPDATE gsyncinvoke_tasks SET wake_at = 0")
    gate.open()
    shop.dispatcher()
    assert (shop.wait_for(3).fail, [each.item for each in shop.tries(3)]) == (1, [1])
    assert (shop.wait_for(4).success, sorted(shop.runs(4))) == (9, [5, 6, 7, 8, 9])
    assert shop.wait_for(5).started_at >= shop.tasks.get(4).ended_at
    shop.wait_for(6, "failed")
    assert [each.in_doubt for each in shop.tasks.failures(6)] == [True]
    assert_counts_are_right(shop)
