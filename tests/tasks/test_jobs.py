"""Jobs, locks and on_end."""

import inspect
import signal
import sys
from collections import Counter
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from itertools import pairwise

import psutil
import pytest
from databases import make_engine
from harness import freeze, lines, wait_for_death, wait_until
from tasking import LEASE, kill_at_once, on_any, on_servers, on_sqlite

from gsyncinvoke import ConfigError
from gsyncinvoke._protocol.report import read_workers
from gsyncinvoke._protocol.runtime import Runtime
from gsyncinvoke._protocol.table import Table
from gsyncinvoke.tasks import ItemFailure, TaskQueue
from gsyncinvoke.tasks._db.schema import Stage


def job_runner(sandbox):
    (process,) = sandbox.processes("gsyncinvoke: job runner")
    return process


def test_jobs_run_in_warm_workers_while_tasks_fill_every_process(mail, gate):
    shop = mail(job={}, processes=1)
    shop.submit("Mail", n=1, wait=[0])
    shop.dispatcher()
    gate.wait_for()
    send = sys.modules["mailing"].send
    ids = [send.submit(n, result={"sum": Decimal(n)}) for n in range(30)]
    infos = [shop.wait_for(job_id) for job_id in ids]
    assert [info.result for info in infos] == [{"sum": Decimal(n)} for n in range(30)]
    assert {(i.name, i.total, i.success, i.fail, i.memo) for i in infos} == {("send", 1, 1, 0, "")}
    assert infos[0].created_at <= infos[0].started_at <= infos[0].ended_at
    assert shop.runs(0) == Counter(range(30))
    assert len({each.pid for each in shop.tries(0)}) <= 2


@on_sqlite
def test_a_queue_with_no_job_has_no_job_runner(mail, sandbox):
    shop = mail()
    shop.dispatcher()
    shop.wait_for(shop.submit("Mail"))
    assert sandbox.processes("gsyncinvoke: job") == []


def test_a_job_that_fails_costs_only_itself(mail, sandbox):
    shop = mail(job={"retries": 1, "retry_delay": 0})
    hows = ["raise", "refuse", "segfault", "time_out", "raise_once", "slow_down", "fine"]
    ids = [shop.submit("send", item=n, pause=0.1, **{how: [n]}) for n, how in enumerate(hows)]
    shop.dispatcher()
    failed = [shop.wait_for(job_id, "failed") for job_id in ids[:4]]
    assert [shop.wait_for(job_id).memo for job_id in ids[4:]] == [""] * 3
    assert {(info.success, info.fail) for info in failed} == {(0, 1)}
    assert [[f.in_doubt for f in shop.tasks.failures(job_id)] for job_id in ids[:4]] == [
        *([False], [False], [True], [True])
    ]
    assert shop.tasks.failures(ids[1]) == [ItemFailure(failed[1].params, "no such address", False)]
    assert (failed[0].memo, "SIGSEGV" in failed[2].memo) == ("ConnectionError: 503", True)
    assert Counter(each.item for each in shop.tries(0)) == Counter([*range(7), 0, 4, 5])
    assert (shop.tasks.retry(ids[2]), shop.tasks.get(ids[2]).status) == (0, "failed")
    shop.sql(f"UPDATE gsyncinvoke_tasks SET params = '{{}}' WHERE id = {ids[2]}")
    assert shop.tasks.retry(ids[2], in_doubt=True) == 1
    info = shop.wait_for(ids[2])
    assert (info.success, info.fail, shop.tasks.failures(ids[2])) == (1, 0, [])


@pytest.mark.parametrize("idempotent", [False, True])
@on_any("mariadb")
def test_a_killed_job_runner_leaves_only_running_jobs_in_doubt(mail, sandbox, gate, idempotent):
    shop = mail(job={"idempotent": idempotent})
    ids = [shop.submit("send", item=n, wait=[2, 3]) for n in range(10)]
    shop.dispatcher()
    workers = gate.wait_for(2)
    kill_at_once([job_runner(sandbox)])
    wait_for_death(*workers)
    gate.open()
    for n, job_id in enumerate(ids):
        in_doubt = n in (2, 3) and not idempotent
        shop.wait_for(job_id, "failed" if in_doubt else "done")
        assert [each.in_doubt for each in shop.tasks.failures(job_id)] == [True] * in_doubt
    assert Counter(each.item for each in shop.tries(0)) == Counter(
        [*range(10), *[2, 3] * idempotent]
    )


@on_any("postgresql")
def test_a_long_job_keeps_its_lease_and_a_frozen_host_loses_it(mail, sandbox, gate):
    shop = mail(job={}, lease=LEASE)
    job_id = shop.submit("send", wait=[0])
    shop.dispatcher()
    gate.wait_for()
    frozen = [*sandbox.processes("gsyncinvoke: dispatcher"), job_runner(sandbox)]
    shop.dispatcher()
    shop.let_leases_pass(1.6)
    assert shop.tasks.get(job_id).status == "running"
    with shop.locked():
        for process in frozen:
            freeze(process.pid)
    before = shop.wait_for(job_id, "failed")
    gate.open()
    for process in frozen:
        process.resume()
    shop.wait_for(shop.submit("send", item=1))
    assert (shop.tasks.get(job_id), len(shop.tries(0))) == (before, 2)


@on_servers
def test_a_lock_on_one_jobs_row_holds_up_no_other_and_puts_none_in_doubt(mail, gate):
    shop = mail(job={}, lease=LEASE)
    ids = [shop.tasks.submit("send", {"wait": [0]}, key=key) for key in "ab"]
    locked_before_its_turn = shop.submit("send", item=1)
    shop.dispatcher()
    gate.wait_for(2)
    with make_engine(shop.url).connect() as connection:
        assert shop.tasks.submit("send", key="b", connection=connection) == ids[1]
        for each in (ids[0], locked_before_its_turn):
            connection.exec_driver_sql(
                f"SELECT 1 FROM gsyncinvoke_tasks WHERE id = {each} FOR UPDATE"
            )
        gate.open()
        for later in [shop.submit("send", item=2) for _ in range(5)]:
            shop.wait_for(later)
        shop.let_leases_pass(2)
        assert shop.tasks.get(ids[0]).status == "running"
    assert [shop.wait_for(each).success for each in (*ids, locked_before_its_turn)] == [1, 1, 1]


SLOW_DATABASE = """
import time, sqlalchemy as sa
sa.event.listen(sa.Engine, "before_cursor_execute", lambda *_: time.sleep(0.01))
"""


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_a_job_of_a_newer_version_holds_up_no_other(mail, sandbox):
    shop = mail(job={"version": 2})
    newer = shop.submit("send")
    other = shop.submit("ended", task_id=newer)
    shop.dispatcher(env={"SETUP": '{"job": {}}', "PRELUDE": SLOW_DATABASE})
    shop.wait_for(other)
    assert shop.tasks.get(newer).status == "pending"


@pytest.mark.parametrize("how", ["overrun", "overrun_in_a_thread"])
@on_sqlite
def test_a_job_that_ignores_its_timeout_keeps_its_lock_until_it_is_killed(mail, sandbox, how):
    shop = mail(job={"item_timeout": LEASE})
    first = shop.tasks.submit("send", {how: [0]}, lock="x")
    second = shop.tasks.submit("ended", {"task_id": first}, lock="x")
    shop.dispatcher()
    shop.wait_for(first, "failed")
    wait_for_death(shop.tries(0)[0].pid)
    last_sign = (sandbox.path / "overruns").stat().st_mtime
    assert last_sign < shop.wait_for(second).started_at.timestamp()


def idle_job_workers(sandbox):
    (path,) = (each for each in sandbox.temp.glob("gsyncinvoke.*") if (each / "boards").exists())
    table = Table(Runtime(str(path)).table(0))
    wait_until(lambda: {each.state for each in read_workers(table)} == {"idle"})
    return [psutil.Process(each.pid) for each in read_workers(table)]


@on_sqlite
def test_a_job_keeps_its_lock_in_the_successor_of_the_worker_that_it_was_sent_to(mail, sandbox):
    shop = mail(job={"item_timeout": 1})
    code = "from gsyncinvoke.tasks._run import feeder; feeder._LONGEST_WAIT_TO_SEND = 30"
    shop.dispatcher(env={"PRELUDE": code})
    shop.wait_for(shop.tasks.submit("ended", {"task_id": 1}))
    for worker in (workers := idle_job_workers(sandbox)):
        freeze(worker.pid)
    first = shop.tasks.submit("send", {"overrun": [0]}, lock="x")
    second = shop.tasks.submit("ended", {"task_id": first}, lock="x")
    wait_until(lambda: shop.tasks.get(first).status == "running")
    kill_at_once(workers)
    shop.wait_for(first, "failed")
    wait_for_death(shop.tries(0)[0].pid)
    last_sign = (sandbox.path / "overruns").stat().st_mtime
    assert last_sign < shop.wait_for(second).started_at.timestamp()


def kill_the_idle_pool_of(runner, sandbox):
    freeze(runner.pid)
    workers = idle_job_workers(sandbox)
    kill_at_once([workers[0].parent(), *workers])
    runner.resume()


@on_any("sqlite")
def test_idle_job_workers_that_die_with_their_supervisor_are_replaced(mail, sandbox):
    shop = mail(job={})
    shop.dispatcher()
    shop.wait_for(shop.submit("send"))
    kill_the_idle_pool_of(job_runner(sandbox), sandbox)
    shop.wait_for(shop.submit("send", item=1))
    assert [each.item for each in shop.tries(0)] == [0, 1]


@on_any("sqlite")
def test_threads_that_die_with_their_supervisor_leave_their_items_in_doubt(mail, sandbox, gate):
    shop = mail(task={"threads": 2})
    task_id = shop.submit("Mail", n=3, wait=[0])
    shop.dispatcher()
    gate.wait_for()
    wait_until(lambda: shop.tasks.get(task_id).success == 2)
    kill_the_idle_pool_of(shop.runner(), sandbox)
    shop.wait_for(task_id)
    assert [(each.item, each.in_doubt) for each in shop.tasks.failures(task_id)] == [(0, True)]
    assert sorted(each.item for each in shop.tries(task_id)) == [0, 1, 2]


@on_any("mariadb")
def test_steering_a_job(mail, gate):
    shop = mail(job={})
    cancelled, paused, waiting = (shop.submit("send", item=n, wait=[0, 1]) for n in range(3))
    shop.dispatcher()
    gate.wait_for(2)
    assert (shop.tasks.cancel(cancelled), shop.tasks.pause(paused)) == (True, True)
    shop.tasks.pause(waiting)
    gate.open()
    assert (shop.wait_for(cancelled, "cancelled").success, shop.wait_for(paused).success) == (1, 1)
    assert shop.runs(0) == Counter([0, 1])
    shop.tasks.resume(waiting)
    shop.wait_for(waiting)


@on_any("sqlite")
def test_jobs_start_by_priority_and_keep_to_their_time_and_rate(mail):
    shop = mail(job={"rate": 1 / 3000}, job_workers=1)
    later = datetime.now(timezone.utc) + timedelta(hours=9)
    future = shop.tasks.submit("send", {"item": 9}, priority=9, run_at=later)
    ids = [shop.tasks.submit("send", {"item": n}, priority=n) for n in range(20)]
    other = shop.submit("ended", task_id=future)
    shop.dispatcher()
    shop.wait_for(other)
    shop.wait_for(ids[-1])
    assert shop.runs(0) == Counter([19])
    assert abs(shop.tasks.get(future).run_at - later) <= timedelta(milliseconds=1)


@on_sqlite
def test_hup_lets_a_job_finish_and_gives_the_next_new_code(mail, sandbox, gate):
    shop = mail(job={})
    sandbox.env.update(GSYNCINVOKE_APP="edited", SETUP="{}")
    code = "from mailing import *\n@tasks.job\ndef send(**how): act(0, 0, how); return {!r}"
    sandbox.write("edited.py", code.format("old"))
    running = shop.submit("send", wait=[0])
    server = shop.dispatcher()
    gate.wait_for()
    sandbox.write("edited.py", code.format("the new"))
    server.signal(signal.SIGHUP)
    server.wait_for_output("The dispatcher is stopping")
    assert shop.wait_for(shop.submit("send")).result == "the new"
    gate.open()
    assert shop.wait_for(running).result == "old"


@on_any("postgresql")
def test_on_end_is_submitted_once_for_each_ending(mail, sandbox, gate):
    shop = mail(job={}, task={"on_end": True})
    done = shop.tasks.submit("Mail", {"n": 1, "raise_once": [0]}, owner="shop")
    unstarted, running = shop.submit("Mail"), shop.submit("Mail", n=2, wait=[0])
    failed = shop.submit("Mail", n="many")
    shop.tasks.cancel(unstarted)
    shop.dispatcher()
    gate.wait_for()
    shop.tasks.cancel(running)
    kill_at_once(sandbox.processes(f"gsyncinvoke: task Mail {running}"))
    shop.wait_for(running, "cancelled")
    shop.wait_for(failed, "failed")
    shop.wait_for(done)
    wait_until(lambda: len(lines(sandbox.path / "ended")) == 4)
    assert sorted(lines(sandbox.path / "ended")) == [
        *(f"{done} done", f"{unstarted} cancelled", f"{running} cancelled", f"{failed} failed")
    ]
    shop.tasks.retry(done)
    shop.wait_for(done)
    jobs = shop.tasks.search(name="ended")
    assert Counter(j.params["task_id"] for j in jobs) == Counter(
        [done, done, unstarted, running, failed]
    )
    assert jobs[0].owner == "shop"


@on_sqlite
def test_a_task_cannot_submit_under_its_own_key_but_its_on_end_can(mail):
    shop = mail(job={}, task={"on_end": True})
    task_id = shop.tasks.submit("Mail", {"again": True, "resubmit": "k"}, key="k")
    shop.dispatcher().wait_for_output(f"Task {task_id} submitted Mail under its own key")
    shop.wait_for(task_id)
    following = shop.wait_for(shop.wait_for(shop.tasks.search(name="ended")[-1].id).result)
    assert (following.id > task_id, following.key) == (True, "k")


@on_any("mariadb")
def test_tasks_and_jobs_with_one_lock_run_in_turn(mail, gate):
    shop = mail(job={})

    def submit(name, lock="import", priority=0, **params):
        return shop.tasks.submit(name, params, lock=lock, priority=priority)

    tomorrow = datetime.now(timezone.utc) + timedelta(days=1)
    shop.tasks.submit("Mail", lock="import", run_at=tomorrow)
    first, dropped = submit("Mail", n=1, wait=[0]), submit("send")
    rest = [submit("send"), submit("Mail", priority=9), *(submit("send") for _ in range(4))]
    for _ in range(2):
        shop.dispatcher()
    gate.wait_for()
    shop.tasks.cancel(dropped)
    shop.tasks.cancel(first)
    assert shop.wait_for(submit("Mail", lock="Import")).lock == "Import"
    assert {shop.tasks.get(each).status for each in rest} == {"pending"}
    assert f"waits for task {first}" in shop.cli("run", rest[1]).stderr
    gate.open()
    infos = [shop.wait_for(each) for each in rest]
    assert all(a.ended_at <= b.started_at for a, b in pairwise(infos))


def test_a_task_that_is_paused_before_it_starts_lets_the_next_have_its_lock(shop):
    first, second = (shop.tasks.submit("Count", lock="import") for _ in range(2))
    shop.tasks.prune(timedelta(days=1))  # It sweeps first, as a dispatcher would.
    assert [shop.column(each, "stage") for each in (first, second)] == [Stage.READY, Stage.BLOCKED]
    shop.tasks.pause(first)
    shop.tasks.prune(timedelta(days=1))
    shop.tasks.resume(first)
    shop.tasks.prune(timedelta(days=1))
    assert [shop.column(each, "stage") for each in (first, second)] == [Stage.BLOCKED, Stage.READY]


@on_servers
def test_a_locked_row_whose_turn_has_come_holds_up_no_other_job(mail, gate):
    shop = mail(job={})
    first, second = (shop.tasks.submit("send", {"wait": [0]}, lock="x") for _ in range(2))
    shop.dispatcher()
    gate.wait_for()
    wait_until(lambda: shop.column(second, "stage") == Stage.BLOCKED)
    with make_engine(shop.url).connect() as connection:
        connection.exec_driver_sql(
            f"SELECT 1 FROM gsyncinvoke_tasks WHERE id = {second} FOR UPDATE"
        )
        gate.open()
        shop.wait_for(first)
        shop.wait_for(shop.tasks.submit("send", {"item": 1}, run_at=timedelta(milliseconds=1)))
    shop.wait_for(second)


@on_sqlite
def test_cancelling_a_task_from_before_on_end_was_added_submits_it(mail):
    task_id = mail().submit("Mail")
    shop = mail(job={}, task={"on_end": True})
    shop.tasks.cancel(task_id)
    assert [job.params for job in shop.tasks.search(name="ended")] == [{"task_id": task_id}]


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_an_older_task_that_commits_late_waits_for_the_lock(mail, gate):
    shop = mail(job={})
    shop.dispatcher()
    with make_engine(shop.url).begin() as connection:
        older = shop.tasks.submit("send", {"item": 1}, lock="k", connection=connection)
        shop.tasks.submit("send", {"wait": [0]}, lock="k")
        gate.wait_for()
    wait_until(lambda: shop.column(older, "stage") == Stage.BLOCKED)
    gate.open()
    shop.wait_for(older)
    assert [line[-1] for line in lines(shop.sandbox.path / "done")] == ["0", "1"]


def test_arguments_are_stored_by_name(tmp_path):
    tasks = TaskQueue(f"sqlite:///{tmp_path}/tasks.db")

    @tasks.job
    def odd(a, /, b=2, *rest, self=None, **more):
        """Its own words."""
        return a, b, rest, self, more

    assert (odd(1, self=3), odd.__doc__) == ((1, 2, (), 3, {}), "Its own words.")
    assert list(inspect.signature(odd).parameters)[:2] == ["a", "b"]
    stored = tasks.get(odd.submit(1, 3, 4, 5, self=6, x=7)).params
    assert stored == {"a": 1, "b": 3, "rest": [4, 5], "self": 6, "x": 7}
    with pytest.raises(TypeError, match="'a'"):
        odd.submit()
    for params in ({}, [1], {"b": 1}):
        with pytest.raises(ConfigError, match="do not fit odd"):
            tasks.submit(odd, params)
    assert len(tasks.search(name=odd)) == 1


async def _later():
    pass


@pytest.mark.parametrize(
    ("function", "words"), [(_later, "never run"), (lambda: 0, "with a name"), (5, "by keyword")]
)
def test_a_bad_job_is_refused(function, words):
    with pytest.raises(ConfigError, match=words):
        TaskQueue().job(function)
