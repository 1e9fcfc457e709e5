"""What a queue stores and refuses, with no dispatcher."""

import json
import shutil
import sys
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sa
from databases import make_engine
from harness import ROOT

from gsyncinvoke import ConfigError
from gsyncinvoke.tasks import ItemFailure, Task, TaskNotFound, TaskQueue

pytestmark = pytest.mark.quick


def test_a_submitted_task_is_pending(shop):
    before = datetime.now(timezone.utc) - timedelta(seconds=1)
    task_id = shop.tasks.submit(sys.modules["jobs"].Count, {"n": 3}, owner="shop-1")
    info = shop.tasks.get(task_id)
    assert (info.id, info.name, info.params, info.owner) == (task_id, "Count", {"n": 3}, "shop-1")
    assert (info.status, info.total, info.success, info.fail, info.memo) == ("pending", 0, 0, 0, "")
    assert (
        before
        < info.created_at
        <= info.modified_at
        <= datetime.now(timezone.utc) + timedelta(seconds=1)
    )
    assert (info.started_at, info.ended_at) == (None, None)
    assert shop.tasks.get(str(task_id)) == info
    assert (info.key, info.lock, info.run_at, info.hosts, info.result) == (
        None,
        None,
        None,
        [],
        None,
    )
    options = {"key": "k", "lock": "l", "priority": -3, "run_at": before.replace(microsecond=0)}
    info = shop.tasks.get(shop.tasks.submit("Count", **options))
    assert {name: getattr(info, name) for name in options} == options


def test_search_is_exact_and_newest_first(shop):
    owners = ["a", "A", "a ", "á", "a", None]
    ids = [shop.tasks.submit("Count", owner=owner) for owner in owners]
    shop.tasks.pause(ids[0])

    def found(**wanted):
        return [ids.index(info.id) for info in shop.tasks.search(**wanted)]

    assert found(owner="a") == [4, 0]
    assert found(owner="a", status="paused") == found(status=" Paused") == [0]
    shop.tasks.cancel(ids[2])
    assert found(status=["paused", "canceled"]) == [2, 0]
    assert found(status=("pending", "paused"), name="Count", offset=3, limit=5) == [1, 0]
    assert found(name="count") == found(status=[]) == []
    assert found(offset=1, limit=2) == [4, 3]
    with pytest.raises(ConfigError, match="pending, running"):
        found(status="finished")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"task": "Missing"}, "this queue has Count, Pair"),
        ({"params": {"when": {1, 2}}}, "must be JSON"),
        ({"params": {"x": float("nan")}}, "must be JSON"),
        ({"params": {1: 2}}, "come back as a string"),
        ({"params": {"x": "é" * 2**19}}, "1 MiB"),
        ({"params": json.loads("[" * 200 + "]" * 200)}, "nested"),
        ({"owner": 7}, r"str\(owner\)"),
        ({"key": "x" * 256}, "255 characters"),
        ({"owner": "a\0"}, "NUL"),
        ({"run_at": datetime.now()}, "time zone"),
        ({"priority": "high"}, "whole number"),
        ({"connection": object()}, r"session.connection\(\)"),
    ],
)
def test_a_bad_submission_stores_nothing(make_shop, arguments, words):
    tasks = make_shop().tasks
    with pytest.raises(ConfigError, match=words):
        tasks.submit(**{"task": "Count", **arguments})
    assert tasks.search() == []


def test_parameters_up_to_the_limit_are_stored_whole(shop):
    params = {"x": "é" * (2**19 - 10)}
    assert shop.tasks.get(shop.tasks.submit("Count", params)).params == params


@pytest.mark.parametrize("verb", ["get", "failures", "pause", "resume", "cancel", "retry"])
def test_an_unknown_id(make_shop, verb):
    for task_id in (1, 0, 2**70, "x", None):
        with pytest.raises(TaskNotFound):
            getattr(make_shop().tasks, verb)(task_id)


def test_a_key_gives_one_unfinished_task(shop, background):
    calls = [background(shop.tasks.submit, "Count", key="k") for _ in range(8)]
    (first,) = {call.result() for call in calls}
    assert shop.tasks.submit("Count", key="K") != first
    shop.tasks.cancel(first)
    assert shop.tasks.submit("Count", key="k") != first
    assert len(shop.tasks.search()) == 3


@pytest.mark.parametrize("commit", [True, False])
def test_a_submission_can_join_a_transaction(shop, commit):
    shop.sql("CREATE TABLE orders (id INTEGER)")
    with make_engine(shop.url).connect() as connection:
        connection.execute(sa.text("INSERT INTO orders VALUES (1)"))
        ids = {shop.tasks.submit("Count", key="k", connection=connection) for _ in range(2)}
        if commit:
            connection.commit()
    assert len(ids) == 1
    assert len(shop.tasks.search()) == len(shop.sql("SELECT * FROM orders")) == commit


def test_a_connection_to_another_database_is_refused(shop, sandbox):
    other = make_engine(f"sqlite:///{sandbox.path}/other.db")
    with other.connect() as connection, pytest.raises(ConfigError, match=r"other\.db"):
        shop.tasks.submit("Count", connection=connection)


RACERS = """
import os, jobs, tools, gsyncinvoke.tasks._store.store
all(os.fork() for _ in range(4))
tools.wait_at("gate")
os.write(1, b"%d " % jobs.tasks.submit("Count"))
"""


@pytest.mark.slow
def test_several_processes_can_create_the_tables_at_once(shop, sandbox, gate, background):
    racers = background(sandbox.run, sys.executable, "-c", RACERS)
    gate.wait_for(5)
    gate.open()
    assert (len(set(racers.result().stdout.split())), racers.result().stderr) == (5, "")
    assert len(shop.tasks.search()) == 5


def test_a_newer_format_is_refused(shop, make_shop):
    shop.submit()
    shop.sql("UPDATE gsyncinvoke_schema SET version = 99")
    with pytest.raises(ConfigError, match=r"format 99.*Upgrade"):
        make_shop(shop.url).tasks.search()


@pytest.mark.slow
def test_a_database_of_format_1_opens_whole(make_shop, sandbox):
    shutil.copy(ROOT / "tests/fixtures/format-1.sqlite", sandbox.path / "tasks.db")
    shop = make_shop()
    found = [(t.id, t.name, t.status, t.total, t.success, t.fail) for t in shop.tasks.search()]
    assert found == [
        (6, "Count", "pending", 0, 0, 0),
        (5, "Count", "running", 10, 4, 0),
        (4, "Count", "cancelled", 0, 0, 0),
        (3, "Count", "paused", 0, 0, 0),
        (2, "Count", "failed", 0, 0, 0),
        (1, "Count", "done", 5, 3, 2),
    ]
    assert shop.tasks.get(1).owner == "商店 1"
    assert "no such shop" in shop.tasks.get(2).memo
    assert shop.tasks.failures(1) == [
        ItemFailure(1, "ValueError: bad item 1", False),
        ItemFailure(3, "WorkerLost: its worker was killed by SIGSEGV", True),
    ]
    assert shop.tasks.submit("Count", key="weekly") == 6
    shop.dispatcher()
    assert (shop.wait_for(5).success, sorted(shop.runs(5))) == (9, [5, 6, 7, 8, 9])
    shop.assert_each_ran_once(6, 2)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("tasks.db", "not a URL"),
        ("sqlite://", "in memory"),
        ("sqlite:////nowhere/tasks.db", "cannot write in /nowhere"),
        ("oracle://user:secret@/x", "postgresql://"),
        ("mysql+cymysql://user:secret@/x", "driver .* is missing"),
        ("postgresql+nonsense://user:secret@/x", "not one that SQLAlchemy knows"),
    ],
)
def test_a_bad_url_says_what_to_write(url, words):
    with pytest.raises(ConfigError, match=words) as caught:
        TaskQueue(url).search()
    assert "secret" not in str(caught.value)


async def _later(self, item):
    pass


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"do": Task.do}, "Define both"),
        ({"do": _later}, "never run"),
        ({"concurrency": 0}, "Bad.concurrency"),
        ({"item_timeout": None}, "Bad.item_timeout"),
        ({"idempotent": "no"}, "True or False"),
    ],
)
def test_a_bad_task_class_is_refused(body, words):
    with pytest.raises(ConfigError, match=words):
        TaskQueue().register(type("Bad", (Task,), {"items": list, "do": print, **body}))
