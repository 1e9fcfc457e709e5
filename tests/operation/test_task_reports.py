"""stats(), TaskCollector, and the commands that say what a queue is doing."""

import json
import re
from datetime import datetime, timedelta, timezone
from unittest import mock

import pytest
import sqlalchemy as sa
from databases import make_engine
from harness import CLI, ROOT, wait_until
from prometheus_client import CollectorRegistry

from gsyncinvoke import ConfigError
from gsyncinvoke.metrics import TaskCollector
from gsyncinvoke.tasks import TaskQueue
from gsyncinvoke.tasks._db import schema

NEWER = """
from jobs import Count, tasks

tasks.register(version=3)(type("Pair", (Count,), {"__module__": "__main__"}))
tasks.register(type("Unknown", (Count,), {}))
"""


def scrape(tasks):
    registry = CollectorRegistry()
    registry.register(TaskCollector(tasks))
    return {
        " ".join([sample.name.removeprefix("gsyncinvoke_"), *sample.labels.values()]): sample.value
        for family in registry.collect()
        for sample in family.samples
    }


def test_the_totals_follow_endings_retries_and_prunes(shop):
    def counts():
        stats = shop.tasks.stats()
        return {name: n for name, n in stats.by_status.items() if n}, stats.failed_items

    def wait_for_totals():
        query = "SELECT id FROM gsyncinvoke_tasks WHERE coalesce(counted, '') <> status"
        wait_until(lambda: not shop.sql(query))

    shop.tasks.submit("Count", run_at=datetime.now(timezone.utc) + timedelta(days=1))
    assert shop.tasks.stats().oldest_pending_seconds == 0
    task_id = shop.submit(n=5, false=[1, 2])
    shop.tasks.cancel(shop.submit())
    shop.sql(
        "UPDATE gsyncinvoke_tasks "
        "SET modified_at = modified_at - 3600000, wake_at = wake_at - 3600000"
    )
    assert 3600 <= shop.tasks.stats().oldest_pending_seconds < 4000
    assert (counts(), shop.tasks.stats().dispatchers) == (({"pending": 2, "cancelled": 1}, 0), 0)

    dispatcher = shop.dispatcher()
    shop.wait_for(task_id)
    assert counts() == ({"pending": 1, "done": 1, "cancelled": 1}, 2)
    wait_for_totals()
    assert scrape(shop.tasks) == {
        "tasks_up": 1,
        "dispatchers": 1,
        "oldest_pending_seconds": 0,
        "tasks pending": 1,
        "tasks running": 0,
        "tasks paused": 0,
        "tasks done": 1,
        "tasks failed": 0,
        "tasks cancelled": 1,
        "task_items success": 3,
        "task_items fail": 2,
    }

    shop.sandbox.write("mended", "")
    shop.tasks.retry(task_id)
    shop.wait_for(task_id)
    assert counts() == ({"pending": 1, "done": 1, "cancelled": 1}, 0)
    assert dispatcher.stop() == 0
    assert shop.tasks.prune(timedelta()) == 2
    assert counts() == ({"pending": 1}, 0)
    metrics = scrape(shop.tasks)
    assert (metrics["task_items success"], metrics["dispatchers"]) == (5, 0)


def test_a_database_that_is_down_is_a_metric(sandbox):
    assert scrape(TaskQueue(f"postgresql+psycopg2:///x?host={sandbox.path}")) == {"tasks_up": 0}
    with pytest.raises(ConfigError, match="Pass a TaskQueue"):
        TaskCollector("tasks")


def test_the_manuals_alerts_name_real_metrics(make_shop):
    rules = (ROOT / "docs/reference/metrics.rst").read_text().split("code:: yaml")[1]
    exported = {name.split()[0] for name in scrape(make_shop().tasks)}
    assert set(re.findall(r"gsyncinvoke_(\w+)", rules)) == exported | {"up"}


def test_show_says_what_a_task_waits_for(make_shop, url, sandbox, gate, cli):
    def waits_for(task_id):
        return json.loads(cli("show", task_id, "--json"))["waits_for"]

    shop = make_shop(url, processes=1)
    sandbox.write("newer.py", NEWER)
    unknown, newer = (int(shop.cli("-A", "newer", "submit", n).stdout) for n in ("Unknown", "Pair"))
    later = int(cli("submit", "Count", "--run-at", "2999-01-31 09:00Z"))
    first, second = (
        int(cli("submit", "Count", "--lock", "a", "--params", '{"n": 1, "wait": [0]}'))
        for _ in range(2)
    )
    assert waits_for(first) == "a dispatcher, because none is running"
    shop.dispatcher()
    gate.wait_for()
    assert waits_for(first) is None
    assert waits_for(second) == f"the lock 'a', which task {first} has"
    shop.sql(f"UPDATE gsyncinvoke_tasks SET modified_at = 0, wake_at = 0 WHERE id = {second}")
    assert shop.tasks.stats().oldest_pending_seconds < 3600
    assert waits_for(later) == "its start time, 2999-01-31 09:00:00 UTC"
    assert waits_for(unknown) == "a dispatcher that has Unknown, because no running one has it"
    assert "has version 3 of Pair" in waits_for(newer)
    watch = sandbox.start(*CLI, "tasks", "watch", later)
    watch.wait_for_output("waiting for its start time")
    assert "waits_for    a free process\n" in cli("show", shop.submit())


@pytest.mark.parametrize("spread", [False, True])
def test_a_task_whose_lease_has_run_out_is_said_to_be_silent(make_shop, sandbox, gate, cli, spread):
    shop = make_shop()
    source = f"from jobs import *\ntasks.register(spread={spread})(type('Wide', (Count,), {{}}))"
    sandbox.write("wide.py", source)
    sandbox.env["GSYNCINVOKE_APP"] = "wide"
    shop.cli("submit", "Wide", "--params", '{"n": 5000, "wait": [0]}')
    dispatcher = shop.dispatcher()
    gate.wait_for()
    assert "silent" not in cli("show", 1)
    # Only this process sees the later time, so nobody takes the task over.
    with mock.patch.dict(schema._CLOCKS, sqlite=str(2**50)):
        assert "its process is silent" in cli("show", 1)
    gate.open()
    assert dispatcher.stop() == 0


def test_a_time_past_the_calendar_can_be_shown(cli):
    cli("submit", "Count", "--run-at", "9999-12-31 23:59-10:00")
    assert "its start time, 9999-12-31 23:59:59 UTC" in cli("show", 1)


def test_jobs_and_schedules_on_the_command_line(make_shop, sandbox):
    shop = make_shop()
    sandbox.env["GSYNCINVOKE_APP"] = "operated"
    assert shop.cli("submit", "DoubleIt", "--param", "number=21").stdout == "1\n"
    assert shop.cli("run", 1).returncode == 0
    assert 'result       {"twice": 42}' in shop.cli("show", 1).stdout
    (job,) = json.loads(shop.cli("list", "--name", "double-it", "--json").stdout)
    assert (job["name"], job["result"]) == ("double_it", {"twice": 42})

    (schedule,) = json.loads(shop.cli("schedules", "--json").stdout)
    assert schedule["next_run"].endswith("-02-29T02:00:00+00:00")
    assert (schedule["name"], schedule["task"], schedule["last_run"]) == ("leap day", "Count", None)
    assert re.search(r"leap day +Count +0 3 29 2 \* +Europe/Berlin", shop.cli("schedules").stdout)


def test_migrate_creates_the_tables_once(shop, cli):
    assert cli("migrate") == "The tables are now up to date.\n"
    assert shop.sql("SELECT * FROM gsyncinvoke_tasks") == []
    assert cli("migrate") == "The tables were up to date already.\n"
    assert cli("migrate", "--sql") == "-- The tables are up to date.\n"


def test_the_printed_sql_is_all_that_a_database_needs(shop, cli):
    script = cli("migrate", "--sql")
    assert sa.inspect(make_engine(shop.url)).get_table_names() == []
    for statement in script.split(";\n")[:-1]:
        shop.sql(statement)
    assert cli("migrate") == "The tables were up to date already.\n"
    assert cli("submit", "Count") == "1\n"
