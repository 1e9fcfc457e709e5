"""Databases of earlier releases, and who may create the tables."""

import io
import shutil
import subprocess
import sys
import tarfile
from collections import Counter

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from databases import execute, make_engine
from harness import APPS, ROOT, need, wait_until
from tasking import LEASE, kill_at_once, on_servers, on_sqlite

from gsyncinvoke import ConfigError
from gsyncinvoke.tasks import ItemFailure, TaskQueue, include_name
from gsyncinvoke.tasks._admin import Admin
from gsyncinvoke.tasks._db import schema

FORMAT_1 = "54c62fc"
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
def released(tmp_path_factory):
    """The environment in which a process runs the code that wrote format 1."""
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", FORMAT_1, "gsyncinvoke"], capture_output=True
    )
    need(archive.returncode == 0, f"needs the commit {FORMAT_1}: git fetch --unshallow")
    path = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(path, filter="data")
    return {"PYTHONPATH": f"{path}:{APPS}"}


def run_python(sandbox, code, env=()):
    result = sandbox.run(sys.executable, "-c", code, env=dict(env))
    assert result.returncode == 0, result.stderr


def assert_has_this_format(shop):
    assert shop.sql("SELECT * FROM gsyncinvoke_schema") == [(schema.VERSION,)]
    inspector = sa.inspect(make_engine(shop.url))
    for table in schema.metadata.tables.values():
        assert {each["name"] for each in inspector.get_columns(table.name)} == set(table.c.keys())
        indexes = {each["name"] for each in inspector.get_indexes(table.name)}
        assert {name for name in indexes if not name.endswith("_key")} == {
            i.name for i in table.indexes
        }


def test_format_1_opens_whole_when_two_hosts_race(make_shop, url, sandbox, gate, released):
    shop = make_shop(url, lease=LEASE, processes=1)
    run_python(sandbox, FILL, released)
    shop.dispatcher(env=released)
    gate.wait_for()
    kill_at_once(sandbox.processes())
    assert shop.sql("SELECT * FROM gsyncinvoke_schema") == [(1,)]
    script = "import jobs, sqlalchemy, tools; tools.wait_at('gate'); jobs.tasks.get(1)"
    racers = [sandbox.start(sys.executable, "-c", script) for _ in range(2)]
    gate.wait_for(3)
    gate.open()
    assert [racer.wait() for racer in racers] == [0, 0]
    assert_has_this_format(shop)
    assert [(t.status, t.total, t.success, t.fail) for t in shop.tasks.search()][::-1] == [
        *(("done", 5, 3, 2), ("failed", 0, 0, 0), ("paused", 0, 0, 0), ("cancelled", 0, 0, 0)),
        *(("running", 10, 4, 0), ("pending", 0, 0, 0), ("pending", 0, 0, 0)),
    ]
    assert (shop.tasks.get(1).owner, len(shop.tasks.failures(1))) == ("商店 1", 2)
    assert shop.tasks.submit("Count", key="weekly") == 6
    shop.tasks.resume(3)
    shop.dispatcher()
    assert (shop.wait_for(5).success, shop.runs(5)) == (9, Counter(range(10)))
    shop.assert_each_ran_once(3, 2)
    shop.assert_each_ran_once(6, 2)
    assert shop.tasks.get(7).status == "pending"


def test_a_released_dispatcher_finishes_its_task_across_the_migration(
    shop, sandbox, gate, released
):
    run_python(
        sandbox, "import jobs; jobs.tasks.submit('Pair', {'n': 50, 'wait': [20, 21]})", released
    )
    script = (
        "from jobs import tasks, tools\n"
        "tasks.get(1); tools.wait_at('gate'); tasks.submit('Count', {'n': 3})"
    )
    old_web_worker = sandbox.start(sys.executable, "-c", script, env=released)
    old = shop.dispatcher(env=released)
    gate.wait_for(3)
    new = shop.submit(n=2)
    shop.dispatcher()
    shop.assert_each_ran_once(new, 2)
    gate.open()
    shop.assert_each_ran_once(1, 50)
    assert old_web_worker.wait() == 0
    shop.assert_each_ran_once(new + 1, 3)
    old.wait_for_output("Task Pair 1 is done")
    assert (shop.column(1, "attempt"), f"Count {new} started" in old.output) == (1, False)


def test_a_retry_by_a_released_process_keeps_locks_and_totals_right(shop, sandbox, gate, released):
    script = "from jobs import *; tasks.search(); tools.wait_at('gate'); tasks.retry(1)"
    old_web_worker = sandbox.start(sys.executable, "-c", script, env=released)
    gate.wait_for()
    shop.tasks.submit("Count", {"n": 2, "false": [1]}, lock="import")
    shop.submit(n=1)
    shop.dispatcher()
    wait_until(lambda: shop.column(1, "tallied") and shop.column(2, "tallied"))
    sandbox.write("mended", "")
    gate.open()
    assert old_web_worker.wait() == 0
    assert shop.wait_for(1).success == 2
    shop.wait_for(shop.tasks.submit("Count", lock="import"))
    stats = shop.tasks.stats()
    assert (stats.by_status["done"], stats.failed_items) == (3, 0)


KILLED = """
import os, sqlalchemy as sa, jobs
@sa.event.listens_for(sa.Engine, "after_cursor_execute")
def die(connection, cursor, statement, *_):
    if {!r} in statement:
        os.kill(os.getpid(), 9)
jobs.tasks.get(1)
"""


def test_a_migration_that_is_killed_is_finished_by_the_next(shop, sandbox, released):
    run_python(sandbox, FILL, released)
    for statement in ("ADD COLUMN", "DROP INDEX"):
        assert sandbox.run(sys.executable, "-c", KILLED.format(statement)).returncode == -9
        assert shop.sql("SELECT * FROM gsyncinvoke_schema") == [(1,)]
    assert len(shop.tasks.search()) == 7
    assert_has_this_format(shop)


@on_servers
def test_a_role_that_may_not_alter_tables_is_told_to_migrate(shop, sandbox, released):
    run_python(sandbox, FILL, released)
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
