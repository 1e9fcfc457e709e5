"""Crashes, freezes, clocks and outages."""

import glob
import signal
import time
from collections import Counter

import psutil
import pytest
import sqlalchemy as sa
from databases import make_engine
from harness import CLI, freeze, lines, need, wait_for_death, wait_until
from tasking import LEASE, kill_at_once, on_any, on_servers, on_sqlite

from gsyncinvoke.tasks._db import items
from gsyncinvoke.tasks._db.leases import Lease
from gsyncinvoke.tasks._endings import NULL, TryError
from gsyncinvoke.tasks._run.task_runner import TaskRunner
from gsyncinvoke.tasks._store.database import Database


def take_task(database, task_id):
    """As a runner does, until it has started the first of two items."""
    runner = TaskRunner(database, None, task_id, lambda: None)
    runner._lease = Lease(runner.repeat, "holder", 1000, task_id)
    runner._options = database.config.options["Count"]
    source = runner._take(joins=False)
    source.report(lambda connection, _: items.add(connection, task_id, 0, ["0", "1"]))
    (item,) = source.commit([source.take(None)])
    return source, item


@on_any("postgresql")
def test_racers_leave_one_owner_through_a_long_item(leased_shop, sandbox, gate):
    shop = leased_shop
    dispatchers = [shop.dispatcher() for _ in range(4)]
    task_id = shop.submit("Pair", n=100, wait=[50])
    racer = sandbox.start(*CLI, "tasks", "run", task_id)
    gate.wait_for()
    late = shop.cli("run", task_id)
    assert (late.returncode, "live owner" in late.stderr) == (1, True)
    shop.let_leases_pass(5)
    gate.open()
    shop.assert_each_ran_once(task_id, 100)
    assert shop.column(task_id, "attempt") == 1
    winners = [each for each in dispatchers if f"Task Pair {task_id} started" in each.output]
    # The racer succeeds exactly if no dispatcher has won.
    assert racer.wait() == len(winners)


@pytest.mark.parametrize("victim", ["task ", "dispatcher", "worker Pair", "everything"])
@on_any("postgresql")
def test_a_kill_at_item_600_repeats_nothing(make_shop, url, sandbox, gate, victim):
    shop = make_shop(url, lease=LEASE if victim == "everything" else 1000)
    task_id = shop.submit("Pair", n=1000, wait=[600, 601])
    shop.dispatcher()
    gate.wait_for(2)
    kill_at_once(sandbox.processes("" if victim == "everything" else f"gsyncinvoke: {victim}"))
    gate.open()
    if victim == "everything":
        shop.dispatcher()
    info = shop.wait_for(task_id)
    in_doubt = [] if victim == "dispatcher" else [(600, True), (601, True)]
    assert [(each.item, each.in_doubt) for each in shop.tasks.failures(task_id)] == in_doubt
    assert (info.success, info.fail) == (1000 - len(in_doubt), len(in_doubt))
    assert shop.runs(task_id) == Counter(range(1000))


@on_any("sqlite")
def test_kills_at_any_moment_repeat_nothing(shop):
    def let_it_work():
        mark = shop.tasks.get(task_id).success + 300
        wait_until(lambda: shop.tasks.get(task_id).success > mark)

    # More than it can finish, however slowly this test keeps up.
    task_id = shop.submit("Pair", n=50_000, seconds=0.002)
    shop.dispatcher()
    for _ in range(3):
        let_it_work()
        kill_at_once([shop.runner()])
    let_it_work()
    shop.tasks.pause(task_id)
    info, runs = shop.wait_for(task_id, "paused"), shop.runs(task_id)
    in_doubt = {each.item for each in shop.tasks.failures(task_id) if each.in_doubt}
    assert info.fail == len(in_doubt) <= 6
    assert set(runs.values()) == {1}
    assert set(runs) | in_doubt == set(range(info.success + info.fail))


@on_any("mariadb")
def test_an_idempotent_task_runs_its_doubtful_items_again(shop, gate):
    task_id = shop.submit("Repeatable", n=1000, wait=[600, 601])
    shop.dispatcher()
    gate.wait_for(2)
    wait_until(lambda: shop.tasks.get(task_id).success == shop.runs(task_id).total() - 2)
    kill_at_once([shop.runner()])
    gate.open()
    assert shop.wait_for(task_id).success == 1000
    assert shop.runs(task_id) == Counter([*range(1000), 600, 601])


@on_any("sqlite")
def test_a_crash_while_listing_lists_again_but_not_for_ever(shop, sandbox, gate):
    task_id = shop.submit("Repeatable", n=6000, listing="wait")
    shop.dispatcher()
    for crashes in range(1, 6):
        gate.wait_for(crashes)
        kill_at_once([shop.runner()])
    assert "crashed 5 times" in shop.wait_for(task_id, "failed").memo
    gate.open()
    shop.tasks.retry(task_id)
    shop.assert_each_ran_once(task_id, 6000)


@on_any("postgresql")
def test_a_retry_after_the_crash_limit_does_not_repeat_a_started_item(shop, gate):
    task_id = shop.submit(n=10, wait=[5])
    shop.dispatcher()
    gate.wait_for()
    runner = shop.runner()
    with shop.locked():
        freeze(runner.pid)
    shop.sql("UPDATE gsyncinvoke_shares SET crashes = 5")
    kill_at_once([runner])
    assert "crashed 6 times" in shop.wait_for(task_id, "failed").memo
    gate.open()
    assert shop.tasks.retry(task_id) == 0
    assert (shop.wait_for(task_id).success, shop.runs(task_id)) == (9, Counter(range(10)))
    assert [(each.item, each.in_doubt) for each in shop.tasks.failures(task_id)] == [(5, True)]


@on_sqlite
def test_signals_to_every_process_harm_no_runner(mail, sandbox, gate):
    shop = mail(job={})
    task_id, job_id = shop.submit("Mail", n=10, wait=[5]), shop.submit("send", wait=[0])
    shop.dispatcher()
    gate.wait_for(2)
    for process in sandbox.processes("gsyncinvoke: "):
        for number in (signal.SIGUSR1, signal.SIGHUP, signal.SIGINT):
            process.send_signal(number)
    gate.open()
    shop.assert_each_ran_once(task_id, 10)
    assert (shop.wait_for(job_id).success, shop.column(task_id, "attempt")) == (1, 1)


@on_sqlite
def test_a_dispatcher_that_is_told_to_stop_takes_nothing_new(mail, gate):
    shop = mail(job={})
    running = shop.submit("Mail", n=1, wait=[0]), shop.submit("send", wait=[0])
    server = shop.dispatcher()
    gate.wait_for(2)
    server.signal(signal.SIGTERM)
    server.wait_for_output("The dispatcher is stopping")
    late = shop.submit("Mail"), shop.submit("send")
    gate.open()
    assert server.wait() == 0
    assert [shop.tasks.get(each).success for each in running] == [1, 1]
    assert [shop.column(each, "attempt") for each in late] == [0, 0]


@on_any("mariadb")
def test_a_frozen_owner_is_replaced_and_then_stops(leased_shop, gate):
    shop = leased_shop
    task_id = shop.submit(n=20, wait=[5])
    first = shop.dispatcher()
    gate.wait_for()
    owner = shop.runner()
    with shop.locked():
        freeze(owner.pid)
    shop.dispatcher()
    shop.wait_for(task_id)
    wait_until(lambda: shop.column(task_id, "counted") == "done")
    before = shop.sql("SELECT * FROM gsyncinvoke_tasks")
    gate.open()
    owner.resume()
    first.wait_for_output("has passed to another process")
    wait_for_death(owner.pid)
    assert shop.sql("SELECT * FROM gsyncinvoke_tasks") == before
    assert shop.runs(task_id) == Counter(range(20))
    assert [(each.item, each.in_doubt) for each in shop.tasks.failures(task_id)] == [(5, True)]


FREEZE_IN_A_WRITE = """
import os, signal
from os.path import exists
if os.environ.get("FREEZE"):
    import sqlalchemy as sa
    @sa.event.listens_for(sa.Engine, "after_cursor_execute")
    def freeze(connection, cursor, statement, *_):
        if "gsyncinvoke_failures (task_id" in statement and not exists("frozen"):
            open("frozen", "w").write(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_an_owner_frozen_in_a_transaction_loses_its_lock(leased_shop, sandbox):
    shop = leased_shop
    task_id = shop.submit(n=10, false=[3])
    shop.dispatcher(env={"FREEZE": "1", "PRELUDE": FREEZE_IN_A_WRITE})
    info = shop.wait_for(task_id)
    assert lines(sandbox.path / "frozen")
    assert (info.success, shop.runs(task_id)) == (9, Counter(range(10)))


def test_bookkeeping_waits_out_a_lock_longer_than_the_lease(leased_shop, gate):
    shop = leased_shop
    task_id = shop.submit("Pair", n=50, wait=[20, 21])
    for _ in range(2):
        shop.dispatcher()
    gate.wait_for(2)
    with shop.locked():
        gate.open()
        expiry = shop.lease_until() / 1000
        wait_until(lambda: time.time() > expiry + LEASE)
    shop.assert_each_ran_once(task_id, 50)


@on_servers
def test_bookkeeping_waits_out_a_restart(leased_shop, database, gate):
    shop = leased_shop
    task_id = shop.submit("Pair", n=50, wait=[20, 21])
    dispatchers = [shop.dispatcher() for _ in range(2)]
    gate.wait_for(2)
    expiry = shop.lease_until() / 1000
    database.stop()
    try:
        gate.open()
        wait_until(lambda: any("waits for the database" in each.output for each in dispatchers))
        wait_until(lambda: time.time() > expiry + LEASE)
    finally:
        database.start()
    shop.assert_each_ran_once(task_id, 50)


@on_servers
def test_bookkeeping_is_repeated_after_a_deadlock(shop, background):
    task_id = shop.submit()
    database = Database(shop.config, retries=True)
    source, item = take_task(database, task_id)
    source.record(item, TryError.final("no"))
    tries = []
    sa.event.listen(database.idle_connection().engine, "handle_error", tries.append)
    is_postgresql = shop.url.startswith("postgresql")
    blocked = (
        "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
        if is_postgresql
        else "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'INSERT INTO %gsync%'"
    )
    with make_engine(shop.url).connect() as rival:
        # Each server sacrifices the transaction that noticed first, or has written less.
        if is_postgresql:
            rival.exec_driver_sql("SET deadlock_timeout = '1h'")
        for number in range(20):
            rival.exec_driver_sql(
                "INSERT INTO gsyncinvoke_failures (task_id, number, item, error, in_doubt) "
                f"VALUES ({task_id}, {number}, '0', '0', false)"
            )
        saving = background(source.commit, [])
        wait_until(lambda: shop.sql(blocked))
        rival.exec_driver_sql(f"UPDATE gsyncinvoke_tasks SET priority = 1 WHERE id = {task_id}")
    saving.result()
    database.close()
    assert "eadlock" in str(tries[0].original_exception)
    assert (shop.tasks.get(task_id).fail, len(shop.tasks.failures(task_id))) == (1, 1)


def test_a_write_whose_answer_was_lost_counts_once(shop, monkeypatch):
    task_id = shop.submit()
    database = Database(shop.config, retries=True)
    answers = iter([False, True] * 30)

    def run(*arguments, real=database.run, **options):
        result = real(*arguments, **options)
        if not next(answers):
            raise sa.exc.OperationalError("", {}, ConnectionError("the answer was lost"))
        return result

    monkeypatch.setattr(database, "run", run)
    source, item = take_task(database, task_id)
    source.record(item, TryError.final("no"))
    (item,) = source.commit([source.take(None)])
    source.record(item, NULL)
    source.commit([])
    database.close()
    info = shop.tasks.get(task_id)
    assert (info.success, info.fail, len(shop.tasks.failures(task_id))) == (1, 1, 1)


@pytest.mark.parametrize(
    ("database", "offset"),
    [("sqlite", "+10m"), ("sqlite", "-10m"), ("postgresql", "+10m"), ("mariadb", "-10m")],
    indirect=["database"],
)
def test_a_wrong_clock_neither_steals_nor_delays(leased_shop, sandbox, gate, offset):
    shop = leased_shop
    library = need(glob.glob("/usr/lib/*/faketime/libfaketime.so.1"), "apt-get install faketime")
    task_id = shop.submit(n=10, wait=[5])
    shop.dispatcher()
    gate.wait_for()
    first = sandbox.processes()
    clock = {"LD_PRELOAD": library[0], "FAKETIME": offset}
    shop.dispatcher(env={**clock, "TZ": "Asia/Tokyo"})
    shop.let_leases_pass(2)
    assert shop.column(task_id, "attempt") == 1
    kill_at_once(first)
    assert shop.wait_for(task_id).success == 9
    assert shop.runs(task_id) == Counter(range(10))


@on_any("sqlite")
def test_a_cancelled_task_whose_owner_died_is_still_accounted_for(shop, gate):
    task_id = shop.submit(n=10, wait=[5])
    shop.dispatcher()
    gate.wait_for()
    shop.tasks.cancel(task_id)
    kill_at_once([shop.runner()])
    info = shop.wait_for(task_id, "cancelled")
    assert (info.success, info.fail) == (5, 1)


def test_nothing_outlives_its_dispatcher_while_the_database_is_locked(make_shop, sandbox, gate):
    shop = make_shop(lease=LEASE)
    shop.submit(n=10, wait=[5])
    server = shop.dispatcher()
    gate.wait_for()
    with shop.locked():
        gate.open()
        server.wait_for_output("waits for the database")
        kill_at_once([psutil.Process(server.pid), *sandbox.processes("gsyncinvoke: dispatcher")])
        sandbox.wait_until_clean()
