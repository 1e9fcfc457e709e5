"""Retries, SlowDown, rates, threads, pausing and versions."""

import logging
from collections import Counter
from datetime import timedelta

import pytest
from databases import execute
from harness import lines, wait_until
from tasking import kill_at_once, on_any, on_sqlite
from tools import BRIEF

from gsyncinvoke import ConfigError
from gsyncinvoke.tasks import ItemFailure, SlowDown, Task, TaskQueue


def test_an_item_that_raises_is_retried_while_the_others_go_on(mail):
    shop = mail(task={"retries": 2, "retry_delay": 0.2})
    how = {"raise": [0], "raise_once": [1], "refuse": [2], "false": [3], "segfault": [9]}
    task_id = shop.submit("Mail", n=10, **how)
    shop.dispatcher()
    info = shop.wait_for(task_id)
    assert (info.success, info.fail) == (6, 4)
    assert shop.tasks.failures(task_id) == [
        ItemFailure(0, "ConnectionError: 503", False),
        ItemFailure(2, "no such address", False),
        ItemFailure(3, "do() returned False", False),
        ItemFailure(9, "WorkerLost: its worker was killed by SIGSEGV", True),
    ]
    tries = shop.tries(task_id)
    assert Counter(each.item for each in tries) == Counter([*range(10), 0, 0, 1])
    first, second, third = (each.time for each in tries if each.item == 0)
    assert (second - first >= 0.19, third - second >= 0.39) == (True, True)
    assert shop.sql("SELECT * FROM gsyncinvoke_retries") == []


@on_any("postgresql")
def test_distant_retries_hold_no_process_and_survive_a_crash(mail, sandbox):
    shop = mail(task={"retries": 1, "retry_delay": 3600})
    task_id = shop.submit("Mail", n=5, raise_once=[1], **{"raise": [3]})
    shop.dispatcher().wait_for_output("wait for their next try")
    assert shop.wait_for(task_id, "pending").success == 3
    wait_until(lambda: not sandbox.processes("gsyncinvoke: task "))
    kill_at_once(sandbox.processes())
    shop.let_an_hour_pass()
    shop.dispatcher()
    info = shop.wait_for(task_id)
    assert (info.success, info.fail) == (4, 1)
    assert Counter(each.item for each in shop.tries(task_id)) == Counter([*range(5), 1, 3])


@on_any("mariadb")
def test_a_retry_that_a_crash_cuts_off_is_in_doubt(mail, sandbox, gate):
    shop = mail(task={"retries": 5, "retry_delay": 3600})
    task_id = shop.submit("Mail", n=2, raise_once=[1])
    shop.dispatcher().wait_for_output("wait for their next try")
    shop.sql("UPDATE gsyncinvoke_tasks SET params = :p", p='{"wait": [1]}')
    shop.let_an_hour_pass()
    gate.wait_for()
    kill_at_once([shop.runner()])
    assert shop.wait_for(task_id).success == 1
    assert [(each.item, each.in_doubt) for each in shop.tasks.failures(task_id)] == [(1, True)]
    assert [each.item for each in shop.tries(task_id)] == [0, 1, 1]


@on_sqlite
def test_an_idempotent_item_that_overruns_is_retried(mail):
    shop = mail(task={"idempotent": True, "retries": 1, "retry_delay": 0})
    task_id = shop.submit("Mail", n=300, time_out=[200])
    shop.dispatcher()
    assert shop.wait_for(task_id).success == 299
    assert Counter(each.item for each in shop.tries(task_id)) == Counter([*range(300), 200])
    assert [(each.item, each.in_doubt) for each in shop.tasks.failures(task_id)] == [(200, False)]


@on_sqlite
def test_a_slow_idempotent_item_holds_up_no_other(mail, gate):
    shop = mail(task={"idempotent": True, "concurrency": 2})
    task_id = shop.submit("Mail", n=2000, wait=[1000], segfault=[1500])
    shop.dispatcher()
    wait_until(lambda: (info := shop.tasks.get(task_id)).success + info.fail == 1999)
    gate.open()
    assert shop.wait_for(task_id).success == 1999
    assert Counter(each.item for each in shop.tries(task_id)) == Counter([*range(2000), 1500, 1500])


@on_any("sqlite")
def test_slow_down_holds_back_every_item_and_uses_no_retry(mail):
    shop = mail()
    short = shop.submit("Mail", n=4, slow_down=[1], pause=0.5)
    long = shop.submit("Mail", n=4, slow_down=[1], pause=3600)
    dispatcher = shop.dispatcher()
    shop.assert_each_ran_once(short, 4)
    _, refused, again, *_ = tries = shop.tries(short)
    assert ([each.item for each in tries], again.time - refused.time >= 0.5) == (
        [0, 1, 1, 2, 3],
        True,
    )
    dispatcher.wait_for_output(f"Task Mail {long} waits, because it raised SlowDown")
    assert shop.wait_for(long, "pending").success == 1
    shop.let_an_hour_pass()
    shop.assert_each_ran_once(long, 4)


@pytest.mark.parametrize("threads", [1, 3])
@on_sqlite
def test_slow_down_in_the_start_hook_waits_as_often_as_it_takes(mail, sandbox, threads):
    shop = mail(task={"threads": threads})
    outage = sandbox.write("start-slow", "")
    task_id = shop.submit("Mail", n=4)
    shop.dispatcher().wait_for_output("because it raised SlowDown", 2)
    assert shop.column(task_id, "crashes") == 0
    outage.unlink()
    shop.assert_each_ran_once(task_id, 4)


@pytest.mark.parametrize(
    ("options", "status"), [({"retries": 1}, "failed"), ({"pause_after": 9}, "paused")]
)
@on_sqlite
def test_a_start_hook_that_keeps_failing(mail, sandbox, options, status):
    shop = mail(task=options)
    outage = sandbox.write("start-broken", "")
    task_id = shop.submit("Mail", n=2)
    shop.sql("UPDATE gsyncinvoke_tasks SET crashes = 4")
    dispatcher = shop.dispatcher()
    if status == "failed":
        dispatcher.wait_for_output("will try again")
        shop.wait_for(task_id, "pending")
        shop.let_an_hour_pass()
    assert "the provider is down" in shop.wait_for(task_id, status).memo
    outage.unlink()
    (shop.tasks.retry if status == "failed" else shop.tasks.resume)(task_id)
    shop.assert_each_ran_once(task_id, 2)


@on_any("postgresql")
def test_pause_after_stops_an_outage_and_resume_loses_nothing(mail, sandbox):
    shop = mail(task={"pause_after": 5, "retries": 5, "retry_delay": 0.5})
    outage = sandbox.write("outage", "")
    task_id = shop.submit("Mail", n=50)
    shop.dispatcher()
    info = shop.wait_for(task_id, "paused")
    assert ("5 failed tries in a row" in info.memo, "503" in info.memo) == (True, True)
    assert (len(shop.tries(task_id)), info.fail) == (5, 0)
    outage.unlink()
    shop.tasks.resume(task_id)
    shop.assert_each_ran_once(task_id, 50)
    assert shop.tasks.get(task_id).memo == ""


def test_two_dispatchers_share_one_rate(mail, gate):
    shop = mail(task={"rate": 20, "threads": 3}, processes=1)
    ids = [shop.submit("Mail", n=20) for _ in range(2)]
    for _ in ids:
        shop.dispatcher()
    for task_id in ids:
        shop.assert_each_ran_once(task_id, 20)
    # A busy machine can delay a start, but nothing can bring one forward.
    first = min(shop.tasks.get(task_id).started_at for task_id in ids)
    last = max(shop.tasks.get(task_id).ended_at for task_id in ids)
    assert (last - first).total_seconds() >= 39 / 20


@on_any("mariadb")
def test_a_low_rate_holds_no_process_and_reserves_nothing_until_it_has_workers(mail, gate):
    shop = mail(task={"rate": 1 / 3000})
    task_id = shop.submit("Mail", n=2)
    shop.dispatcher().wait_for_output("it keeps to its rate")
    assert shop.wait_for(task_id, "pending").success == 1
    ((before,),) = shop.sql("SELECT next_at FROM gsyncinvoke_rates")
    shop.sandbox.write("start-waits", "")
    shop.let_an_hour_pass()
    gate.wait_for()
    assert shop.sql("SELECT next_at FROM gsyncinvoke_rates")[0][0] < before
    gate.open()
    shop.assert_each_ran_once(task_id, 2)


@on_any("sqlite")
def test_threads_run_at_once_and_a_crash_leaves_only_theirs_in_doubt(mail, sandbox, gate):
    shop = mail(task={"threads": 4, "concurrency": 2, "retries": 3})
    task_id = shop.submit("Mail", n=100, wait=list(range(50, 58)))
    shop.dispatcher()
    pids = Counter(gate.wait_for(8))
    assert list(pids.values()) == [4, 4]
    victim = next(iter(pids))
    lost = sorted(
        each.item for each in shop.tries(task_id) if each.pid == victim and each.item >= 50
    )
    kill_at_once([each for each in sandbox.processes() if each.pid == victim])
    wait_until(lambda: shop.tasks.get(task_id).success == 92)
    gate.open()
    assert shop.wait_for(task_id).success == 96
    assert [(f.item, f.in_doubt) for f in shop.tasks.failures(task_id)] == [(n, True) for n in lost]
    assert Counter(each.item for each in shop.tries(task_id)) == Counter(range(100))


@on_sqlite
def test_a_thread_that_overruns_is_the_only_one_in_doubt(mail):
    shop = mail(task={"threads": 3, "item_timeout": BRIEF})
    task_id = shop.submit("Mail", n=50, hang=[0], seconds=0.2)
    shop.dispatcher()
    assert shop.wait_for(task_id).success == 49
    (failure,) = shop.tasks.failures(task_id)
    assert (failure.item, failure.in_doubt, "item_timeout" in failure.error) == (0, True, True)
    tries = shop.tries(task_id)
    assert (len(tries), tries[0].pid != tries[-1].pid) == (50, True)


@on_sqlite
def test_an_idempotent_item_that_kills_its_worker_fails_without_its_neighbours(mail):
    shop = mail(task={"threads": 4, "idempotent": True})
    task_id = shop.submit("Mail", n=8, segfault=[3], seconds=0.1)
    shop.dispatcher()
    assert shop.wait_for(task_id).success == 7
    assert [each.item for each in shop.tasks.failures(task_id)] == [3]


@on_any("sqlite")
def test_old_code_leaves_a_newer_task_and_takes_other_work(mail):
    old = mail(processes=1).submit("Mail", n=1)
    shop = mail(task={"version": 2}, processes=1)
    new = shop.tasks.submit("Mail", {"n": 1}, priority=9)
    first = shop.dispatcher(env={"SETUP": "{}"})
    shop.assert_each_ran_once(old, 1)
    assert (shop.tasks.get(new).status, shop.column(new, "attempt")) == ("pending", 0)
    assert "version 2" in shop.sandbox.cli("tasks", "run", new, env={"SETUP": "{}"}).stderr
    shop.dispatcher()
    shop.assert_each_ran_once(new, 1)
    assert f"Mail {new}" not in first.output


ODD = """
import contextlib, contextvars, itertools, socket, sqlite3, threading, tools
import gsyncinvoke
from gsyncinvoke.tasks import Task, TaskQueue

inside = contextvars.ContextVar("inside", default=0)

class Marks(gsyncinvoke.Integration):
    @contextlib.contextmanager
    def around(self, value):
        inside.set(inside.get() + 1)
        yield
        tools.note("left", value)

tasks = TaskQueue("sqlite:///odd.db", integrations=[Marks()])

@tasks.job
def surrounded():
    return inside.get()

@tasks.register(threads=3)
class OwnInstance(Task):
    def on_worker_start(self, worker):
        self.db = sqlite3.connect(":memory:")
    def on_worker_stop(self):
        self.db.close()
        tools.note("stops", threading.get_ident())
    def items(self):
        return [row[0] for row in self.db.execute("VALUES (?), (1), (1)", [inside.get()])]
    def do(self, item):
        return self.db.execute("SELECT 1").fetchone() == (item,) == (inside.get(),)

@tasks.register(max_items=6000)
class Endless(Task):
    def items(self):
        if self.params["size"] is None:
            return range(10**30)
        return itertools.repeat("x" * self.params["size"])
    def do(self, item):
        pass

ours, theirs = socket.socketpair()

@tasks.register
class GlobalSocket(Task):
    def items(self):
        return list("abc")
    def do(self, item):
        theirs.send(item.encode())
        if item == "a":
            tools.time_out()
        return ours.recv(1).decode() == item
"""


@pytest.fixture
def run_odd(sandbox):
    sandbox.write("odd.py", ODD)
    sandbox.env["GSYNCINVOKE_APP"] = "odd"
    queue = TaskQueue(f"sqlite:///{sandbox.path}/odd.db")

    def run(name, **params):
        code = f"import odd; print(odd.tasks.submit({name!r}, {params!r}))"
        task_id = int(sandbox.run("python", "-c", code).stdout)
        sandbox.cli("tasks", "run", task_id)
        return queue.get(task_id)

    return run


def test_each_thread_has_its_own_instance_inside_the_integrations(run_odd, sandbox):
    assert run_odd("OwnInstance").success == 3
    assert len(set(lines(sandbox.path / "stops"))) == 3
    assert run_odd("surrounded").result == 1
    assert lines(sandbox.path / "left") == ["None"] * 5


@pytest.mark.parametrize("size", [None, 1, 500_000])
def test_an_endless_listing_is_refused_and_leaves_nothing(run_odd, sandbox, size):
    info = run_odd("Endless", size=size)
    assert (info.status, "6,000 items" in info.memo, "max_items" in info.memo) == (
        "failed",
        True,
        True,
    )
    assert execute(f"sqlite:///{sandbox.path}/odd.db", "SELECT * FROM gsyncinvoke_items") == []


def test_an_answer_left_in_a_global_socket_reaches_no_later_item(run_odd):
    info = run_odd("GlobalSocket")
    assert (info.success, info.fail) == (2, 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"threads": 0}, "Bad.threads"),
        ({"rate": "100/s"}, "items a second"),
        ({"rate": 0}, "above 0"),
        ({"retries": -1}, "Bad.retries"),
        ({"retry_delay": float("nan")}, "Bad.retry_delay"),
        ({"pause_after": 0}, "Bad.pause_after"),
        ({"version": "2"}, "Bad.version"),
        ({"spread": 1}, "True or False"),
        ({"on_end": print}, "@tasks.job"),
    ],
)
def test_a_bad_option_is_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        TaskQueue().register(**options)(type("Bad", (Task,), {"items": list, "do": print}))


def test_slow_down_takes_seconds():
    given = (2, " 30", -0.2, timedelta(minutes=1))
    assert [SlowDown(each).seconds for each in given] == [2, 30, 0, 60]
    for bad in (None, "soon", float("nan"), float("inf")):
        with pytest.raises(ConfigError, match="number of seconds"):
            SlowDown(bad)


def test_an_attribute_that_looks_like_an_option_gets_a_warning(caplog):
    body = {"items": list, "do": print, "concurency": 4, "max_retries": 3, "rate": 5}
    own = {"threads": 2, "subject": "Hello", "batch_size": 10, "retry": lambda self: None}
    with caplog.at_level(logging.WARNING, "gsyncinvoke"):
        TaskQueue().register(threads=2)(type("Odd", (Task,), {**body, **own}))
    advice = [record.getMessage().rpartition("register")[2] for record in caplog.records]
    assert advice == ["(concurrency=4)?", "(retries=3)?", "(rate=5)?"]
