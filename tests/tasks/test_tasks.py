"""Running tasks."""

import json
import signal
from collections import Counter
from datetime import datetime, timedelta, timezone
from itertools import pairwise

import pytest
from harness import lines, wait_until
from tasking import on_any

from gsyncinvoke import ConfigError
from gsyncinvoke.tasks import ItemFailure


def test_failed_items_are_recorded_and_can_be_retried(shop, sandbox):
    dispatcher = shop.dispatcher()
    task_id = shop.submit("Pair", n=100, false=[7], **{"raise": [3, 50]})
    info = shop.wait_for(task_id)
    assert (info.total, info.success, info.fail) == (100, 97, 3)
    assert info.created_at <= info.started_at <= info.ended_at
    assert lines(sandbox.path / "stops") == [str(task_id)] * 2
    assert shop.tasks.failures(task_id, offset=1) == [
        ItemFailure(7, "do() returned False", False),
        ItemFailure(50, "ValueError: bad item 50", False),
    ]
    sandbox.write("mended", "")
    assert shop.tasks.retry(task_id) == 3
    info = shop.wait_for(task_id)
    assert (info.total, info.success, info.fail) == (100, 100, 0)
    assert shop.runs(task_id) == Counter([*range(100), 3, 7, 50])
    assert (shop.tasks.failures(task_id), shop.tasks.retry(task_id)) == ([], 0)
    assert shop.sql("SELECT * FROM gsyncinvoke_items") == []
    for words in (
        " started",
        ": item number 4 of 100 failed: ValueError",
        " is done: 100 succeeded",
    ):
        dispatcher.wait_for_output(f"Task Pair {task_id}{words}")
    assert "ERROR" not in dispatcher.output


@on_any("sqlite")
def test_tasks_that_have_nothing_to_show(shop):
    all_fail, empty = shop.submit(n=3, false=[0, 1, 2]), shop.submit(n=0)
    raises, not_json = shop.submit(n=6000, listing="raise"), shop.submit(listing="object")
    shop.dispatcher()
    assert (shop.wait_for(all_fail).fail, shop.wait_for(empty).total) == (3, 0)
    assert "LookupError: no such shop" in shop.wait_for(raises, "failed").memo
    assert "Item number 1 must be JSON" in shop.wait_for(not_json, "failed").memo
    assert shop.runs(raises) == {}


@on_any("sqlite")
def test_an_item_that_crashes_or_hangs_fails_alone(shop):
    once = shop.submit("Hasty", n=6, segfault=[1], hang=[3])
    repeatable = shop.submit("Repeatable", n=6, segfault=[1])
    shop.dispatcher()
    assert shop.wait_for(once).success == 4
    assert shop.runs(once) == Counter(range(6))
    crashed, hung = shop.tasks.failures(once)
    assert (crashed.item, crashed.in_doubt, "SIGSEGV" in crashed.error) == (1, True, True)
    assert (hung.item, hung.in_doubt, "item_timeout" in hung.error) == (3, True, True)
    assert shop.wait_for(repeatable).success == 5
    assert shop.runs(repeatable) == Counter([*range(6), 1, 1])
    assert shop.tasks.retry(once) == 0
    assert shop.tasks.retry(once, in_doubt=True) == 2


@on_any("sqlite")
def test_a_task_that_keeps_crashing_fails(shop, sandbox):
    listing, starting = shop.submit(n=1, listing="segfault"), shop.submit(n=1, broken=True)
    shop.dispatcher()
    assert "SIGSEGV" in shop.wait_for(listing, "failed").memo
    assert "the mail server is down" in shop.wait_for(starting, "failed").memo
    assert len(lines(sandbox.path / "listings")) == 5


@on_any("postgresql")
def test_pause_resume_and_cancel(shop, gate):
    paused, cancelled = shop.submit(n=10, wait=[4]), shop.submit(n=10, wait=[2])
    shop.dispatcher()
    gate.wait_for(2)
    assert shop.tasks.pause(paused)
    assert shop.tasks.cancel(cancelled)
    gate.open()
    assert shop.wait_for(paused, "paused").success == 5
    assert shop.wait_for(cancelled, "cancelled").success == 3
    assert not shop.tasks.resume(cancelled)
    with pytest.raises(ConfigError, match="is cancelled"):
        shop.tasks.retry(cancelled)
    assert shop.tasks.resume(paused)
    shop.assert_each_ran_once(paused, 10)
    assert shop.runs(cancelled) == Counter(range(3))


@on_any("mariadb")
def test_resuming_before_the_pause_is_noticed_keeps_one_owner(shop, gate):
    task_id = shop.submit(n=10, wait=[4])
    shop.dispatcher()
    gate.wait_for()
    assert shop.tasks.pause(task_id)
    assert shop.tasks.resume(task_id)
    gate.open()
    shop.assert_each_ran_once(task_id, 10)


@on_any("mariadb")
def test_tasks_start_by_priority_then_age_and_not_before_their_time(make_shop, url, sandbox):
    shop = make_shop(url, processes=1)
    now = datetime.now(timezone(timedelta(hours=9)))
    never = shop.tasks.submit("Count", priority=9, run_at=now + timedelta(hours=1))
    ids = [shop.tasks.submit("Count", priority=priority, run_at=now) for priority in (0, 5, 0, 5)]
    shop.dispatcher()
    infos = [shop.wait_for(ids[at]) for at in (1, 3, 0, 2)]
    assert lines(sandbox.path / "listings") == [str(info.id) for info in infos]
    assert all(a.ended_at <= b.started_at for a, b in pairwise(infos))
    assert shop.tasks.get(never).status == "pending"


@on_any("sqlite")
def test_a_row_that_cannot_run_holds_up_no_other(shop):
    unknown, damaged, fine = (shop.submit(n=2) for _ in range(3))
    shop.sql(f"UPDATE gsyncinvoke_tasks SET name = 'Retired' WHERE id = {unknown}")
    shop.sql(f"UPDATE gsyncinvoke_tasks SET params = '{{' WHERE id = {damaged}")
    shop.dispatcher()
    assert "not JSON" in shop.wait_for(damaged, "failed").memo
    shop.assert_each_ran_once(fine, 2)
    assert (shop.tasks.get(unknown).status, shop.column(unknown, "attempt")) == ("pending", 0)
    shop.sql(f"UPDATE gsyncinvoke_tasks SET name = 'Count' WHERE id = {unknown}")
    shop.assert_each_ran_once(unknown, 2)


def test_any_text_is_stored_whole_and_shown_as_text(shop):
    owner = "优惠券 🎟 \"'; [red]x[/red] \x1b[2J %s :a"
    text = f"{owner} \0 \ud800"
    dispatcher = shop.dispatcher()
    task_id = shop.tasks.submit("Quote", {"text": text}, owner=owner)
    info = shop.wait_for(task_id)
    assert (info.params, info.owner) == ({"text": text}, owner)
    assert shop.tasks.failures(task_id) == [ItemFailure(text, f"ValueError: {text}{owner}", False)]
    assert json.loads(shop.cli("show", task_id, "--json").stdout)["failures"][0]["item"] == text
    for shown in (shop.cli("show", task_id).stdout, shop.cli("list").stdout, dispatcher.output):
        assert "优惠券 🎟 \"'; [red]x[/red] \\x1b[2J" in shown
        assert "\x1b" not in shown


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@on_any("sqlite")
def test_term_or_hup_leaves_nothing_in_doubt(shop, sandbox, gate, number):
    sandbox.write("conf.py", "import gsyncinvoke\ngsyncinvoke.attach(globals(), 'kit', 'jobs')")
    task_id = shop.submit("Pair", n=50, wait=[20, 21])
    server = sandbox.gunicorn(config="conf.py")
    gate.wait_for(2)
    server.get("/ping")
    server.signal(number)
    server.wait_for_output("The dispatcher is stopping")
    gate.open()
    if number == signal.SIGTERM:
        assert server.wait() == 0
        assert sandbox.leftovers() == []
        sandbox.gunicorn(config="conf.py")
    shop.assert_each_ran_once(task_id, 50)


def test_run_tasks_false_starts_no_dispatcher(make_shop, sandbox):
    make_shop()
    sandbox.write(
        "conf.py",
        "import gsyncinvoke\ngsyncinvoke.attach(globals(), 'kit', 'jobs', run_tasks=False)",
    )
    assert sandbox.gunicorn(config="conf.py").value("echo", 1) == 1
    assert sandbox.processes("gsyncinvoke: dispatcher") == []


def test_a_task_can_call_the_servers_pools(make_shop, sandbox):
    shop = make_shop()
    sandbox.env["GSYNCINVOKE_APP"] = "both"
    sandbox.write(
        "both.py", "import jobs, kit\njobs.Count.do = lambda _, n: kit.sync.invoke().record(n)"
    )
    assert shop.cli("run", shop.submit(n=1)).returncode == 0
    shop.dispatcher()
    assert shop.wait_for(shop.submit(n=2)).success == 2
    assert lines(sandbox.path / "calls") == ["0", "0", "1"]


VIEWS = """
from flask import request
import sqlalchemy, tools
from jobs import tasks
from flask_web import app

@app.get("/submit")
def submit():
    tools.note("submitting", "")
    if "joined" not in request.args:
        return [tasks.submit("Count")]
    with sqlalchemy.create_engine(tasks._config.url).begin() as connection:
        return [tasks.submit("Count", connection=connection)]

@app.get("/task")
def task():
    return [tasks.get(1).status]
"""


@pytest.mark.parametrize(
    ("database", "driver"),
    [("sqlite", "C"), ("postgresql", "C"), ("mariadb", "C"), ("mariadb", "Python")],
    indirect=["database"],
)
def test_a_view_that_waits_for_a_lock_blocks_no_other(make_shop, url, sandbox, background, driver):
    shop = make_shop(url if driver == "C" else url.replace("mysqldb", "pymysql"))
    shop.submit()
    sandbox.write("views.py", VIEWS)
    sandbox.write("conf.py", "import gsyncinvoke\ngsyncinvoke.attach(globals(), run_tasks=False)")
    server = sandbox.gunicorn(app="views:app", config="conf.py")
    assert server.get("/task").json == ["pending"]
    with shop.locked():
        submissions = [background(server.get, path) for path in ["/submit", "/submit?joined"] * 3]
        wait_until(lambda: len(lines(sandbox.path / "submitting")) == 6)
        for _ in range(20):
            assert server.get("/ping").status == 200
            assert server.get("/task").json == ["pending"]
        assert not any(each.done() for each in submissions)
    assert len({each.result().json[0] for each in submissions}) == 6


ODD = """
import functools, sqlite3, sys, jobs, kit, tools
from gsyncinvoke.tasks import Task

class One(Task):
    def items(self):
        return self.params["items"]

@jobs.tasks.register
class KeepsTheLock(One):
    def on_worker_start(self, worker):
        self.db = sqlite3.connect("tasks.db", timeout=30)
        self.db.execute("CREATE TABLE IF NOT EXISTS sent (id PRIMARY KEY)")
    def do(self, item):
        self.db.execute("INSERT INTO sent VALUES (?)", [item])
        self.db.commit()

@jobs.tasks.register
class CallsAPool(One):
    def do(self, item):
        kit.sync.invoke(tools.BRIEF).sleep(1000)

@jobs.tasks.register
class NeverRuns(One):
    async def later(self): pass
    def do(self, item):
        return self.later()

@jobs.tasks.register
class OwnInit(One):
    def __init__(self):
        super().__init__()
        self.wanted = self.params["items"]
    def do(self, item):
        return item in self.wanted

@jobs.tasks.register
class Exits(One):
    def do(self, item):
        sys.exit(item)
"""


@pytest.mark.parametrize(
    ("name", "items", "failures"),
    [
        ("KeepsTheLock", [1, 1, 2], [("UNIQUE", False)]),
        ("CallsAPool", [1], [("InvokeTimeout", True)]),
        ("NeverRuns", [1], [("did not run", False)]),
        ("OwnInit", [1], []),
        ("Exits", ["\x1b[31m"], [("exited with code 1", True)]),
    ],
)
def test_tasks_as_people_write_them(make_shop, sandbox, name, items, failures):
    shop = make_shop()
    sandbox.write("odd.py", ODD)
    sandbox.env["GSYNCINVOKE_APP"] = "odd"
    shop.cli("submit", name, "--params", json.dumps({"items": items}))
    result = shop.cli("run", 1)
    assert (result.returncode, "\x1b" in result.stderr) == (0, False), result.stderr
    for found, (words, in_doubt) in zip(shop.tasks.failures(1), failures, strict=True):
        assert (words in found.error, found.in_doubt) == (True, in_doubt)


def test_the_dispatcher_follows_a_deleted_sqlite_file(make_shop, sandbox):
    shop = make_shop()
    shop.dispatcher()
    shop.wait_for(shop.submit())
    for path in sorted(sandbox.path.glob("tasks.db*"), reverse=True):
        path.unlink()
    shop = make_shop()
    shop.assert_each_ran_once(shop.submit(n=2), 2)
