"""Poolers, locks, silent connections, limits and drivers."""

import contextlib
import os
import sys
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import sqlalchemy as sa
from databases import PgBouncer, PostgreSQL, Proxy, execute, make_engine
from harness import wait_until
from tasking import on_servers, on_sqlite

from gsyncinvoke import ConfigError
from gsyncinvoke._os import native
from gsyncinvoke.tasks import TaskNotFound
from gsyncinvoke.tasks._db import queries, sweep
from gsyncinvoke.tasks._db.channels import WakeupChannel
from gsyncinvoke.tasks._store import connecting, wakeup
from gsyncinvoke.tasks._store.database import Database
from gsyncinvoke.tasks._store.wakeup import Listener

on_postgresql = pytest.mark.parametrize("database", ["postgresql"], indirect=True)


@pytest.fixture
def pooled_url(database, url, sandbox):
    pooler = PgBouncer(database)
    yield pooler.url(sa.make_url(url).database)
    for process in sandbox.started:
        process.stop()
    pooler.remove()


@on_postgresql
def test_psycopg_3_works_behind_pgbouncer(mail, pooled_url):
    shop = mail(job={}, task={"concurrency": 2, "spread": True}, url=pooled_url)
    ids = [shop.submit("Mail", n=100) for _ in range(2)]
    dispatcher = shop.dispatcher()
    for job_id in [shop.submit("send") for _ in range(20)]:
        shop.wait_for(job_id)
    for task_id in ids:
        shop.assert_each_ran_once(task_id, 100)
    assert "ERROR" not in dispatcher.output
    assert shop.sql("SELECT pg_listening_channels()") == []
    assert shop.sql("SHOW lock_timeout") == [("0",)]


@contextlib.contextmanager
def unreadable(url):
    with make_engine(url).connect() as connection:
        is_mysql = connection.dialect.name == "mysql"
        connection.exec_driver_sql(f"LOCK TABLE gsyncinvoke_tasks{' WRITE' * is_mysql}")
        yield


def assert_a_read_gives_up(config):
    with contextlib.closing(Database(config)) as database:
        database.run(sweep.look)
        with unreadable(config.url), pytest.raises(sa.exc.OperationalError, match=r"(?i)lock"):
            database.run(sweep.look, lock_wait=0)


@on_servers
def test_a_wait_for_a_locked_table_has_a_bound(shop):
    assert_a_read_gives_up(shop.config)


@on_postgresql
def test_it_has_one_behind_pgbouncer_too(make_shop, pooled_url):
    assert_a_read_gives_up(make_shop(pooled_url).config)


@on_postgresql
def test_a_task_that_is_told_to_stop_does_not_wait_for_ever(leased_shop, sandbox, gate):
    leased_shop.submit(n=10, wait=[5])
    server = leased_shop.dispatcher()
    gate.wait_for()
    with unreadable(leased_shop.url):
        gate.open()
        assert server.stop() == 0
        sandbox.wait_until_clean()


@on_servers
def test_an_idle_queue_stops_while_the_database_is_down(mail, database, sandbox):
    dispatcher = mail(job={}, lease=3600).dispatcher()
    dispatcher.wait_for_output("The job workers are ready")
    database.stop()
    try:
        dispatcher.wait_for_output("The job runner waits for the database")
        assert dispatcher.stop() == 0
        sandbox.wait_until_clean()
    finally:
        database.start()
    assert "Traceback" not in dispatcher.output


@pytest.fixture
def proxy(database, sandbox):
    with contextlib.closing(Proxy(database.socket)) as made:
        yield made
        for process in sandbox.started:
            process.stop()


# A short lease would shorten the silence too, but might run out before each process has noticed it.
IMPATIENT = """
from gsyncinvoke.tasks._store import database
database._SHORTEST_SILENCE = database._LONGEST_SILENCE = 3
"""


@pytest.mark.parametrize(
    ("database", "driver"),
    [("postgresql", "postgres"), ("postgresql", "postgresql+pg8000"), ("mariadb", "mysql+mysqldb")],
    indirect=["database"],
)
def test_a_connection_that_goes_silent_is_replaced(mail, sandbox, url, proxy, gate, driver):
    shop, env = mail(job={}), sandbox.env
    remote = {
        "QUEUE": env["QUEUE"].replace(url, proxy.url(url, driver)),
        "PRELUDE": IMPATIENT,
    }
    task_id, job_id = shop.submit("Mail", n=10, wait=[5]), shop.submit("send", wait=[0])
    dispatcher = shop.dispatcher(env=remote)
    gate.wait_for(2)
    proxy.go_silent()
    dispatcher.wait_for_output("The dispatcher keeps trying")
    dispatcher.wait_for_output("waits for the database", 2)
    gate.open()
    shop.assert_each_ran_once(task_id, 10)
    shop.wait_for(job_id)
    shop.wait_for(shop.submit("Mail"))


@on_postgresql
def test_with_pg8000_an_outage_is_not_a_crash(make_shop, url, database, gate):
    name = sa.make_url(url).database
    shop = make_shop(f"postgresql+pg8000://test@/{name}?unix_sock={database.socket}")
    task_id = shop.submit(n=10, wait=[5])
    dispatcher = shop.dispatcher()
    gate.wait_for()
    database.stop()
    try:
        gate.open()
        dispatcher.wait_for_output("waits for the database")
    finally:
        database.start()
    shop.assert_each_ran_once(task_id, 10)


@pytest.mark.parametrize("database", ["mariadb"], indirect=True)
def test_a_value_over_max_allowed_packet_is_refused_by_name(shop, make_shop):
    task_id = shop.tasks.submit("Quote", {"text": "x", "repeat": 900_000})
    ((before,),) = shop.sql("SELECT @@max_allowed_packet")
    shop.sql(f"SET GLOBAL max_allowed_packet = {2**19}")
    try:
        with pytest.raises(ConfigError, match=r"params does not fit .* max_allowed_packet"):
            make_shop(shop.url).submit(x="x" * 900_000)
        shop.dispatcher()
        assert "Item number 1 does not fit" in shop.wait_for(task_id, "failed").memo
    finally:
        shop.sql(f"SET GLOBAL max_allowed_packet = {before}")


@on_servers
def test_a_statement_that_can_never_succeed_fails_the_task(shop):
    task_id = shop.submit(n=3, false=[1])
    shop.sql("ALTER TABLE gsyncinvoke_failures ADD CONSTRAINT never CHECK (number < 0)")
    shop.dispatcher()
    assert "The database refused" in shop.wait_for(task_id, "failed").memo
    assert shop.runs(task_id) == Counter([0, 1])


@on_postgresql
def test_a_connection_is_judged_by_its_server_and_not_by_its_address(shop, proxy):
    with make_engine(proxy.url(shop.url, "postgresql+psycopg2")).begin() as connection:
        shop.tasks.submit("Count", connection=connection)
    other, name = PostgreSQL(), sa.make_url(shop.url).database
    try:
        execute(other.url("postgres"), f"CREATE DATABASE {name}")
        with (
            make_engine(other.url(name)).begin() as connection,
            pytest.raises(ConfigError, match="leads to"),
        ):
            shop.tasks.submit("Count", connection=connection)
    finally:
        other.remove()
    assert len(shop.tasks.search()) == 1


FORKS = """
from gevent import monkey; monkey.patch_all()
import gevent, os, jobs
gevent.sleep(0)
first = jobs.tasks.submit("Count")
jobs.tasks.get(first)
if (pid := monkey.get_original("os", "fork")()) == 0:
    os._exit(jobs.tasks.get(jobs.tasks.submit("Count")).id)
_, status = monkey.get_original("os", "waitpid")(pid, 0)
print(os.waitstatus_to_exitcode(status), jobs.tasks.submit("Count"))
"""


def test_a_forked_child_of_a_gevent_process_can_use_the_queue(shop, sandbox):
    result = sandbox.run(sys.executable, "-c", FORKS)
    assert result.stdout.split() == ["2", "3"], result.stderr


@on_sqlite
def test_nothing_is_deprecated(mail):
    shop = mail(job={}, task={"retries": 1, "retry_delay": 0, "rate": 1000})
    ids = shop.submit("Mail", n=3, raise_once=[1]), shop.submit("send")
    dispatcher = shop.dispatcher(env={"PYTHONWARNINGS": "error"})
    assert [shop.wait_for(each).fail for each in ids] == [0, 0]
    assert (dispatcher.stop(), "Warning" in dispatcher.output) == (0, False)


@on_sqlite
def test_sqlite_syncs_each_commit_once_others_can_write(shop, monkeypatch):
    shop.submit()
    synced = []

    def sync(file):
        with shop.locked() as connection:
            synced.append(
                connection.exec_driver_sql("SELECT max(id) FROM gsyncinvoke_tasks").scalar()
            )
        assert os.path.samefile(file.name, shop.sandbox.path / "tasks.db-wal")

    monkeypatch.setattr(os, "fdatasync", sync)
    shop.tasks.get(shop.submit())
    assert synced == [2]
    # The first may be another process's, which has not synced it yet.
    assert [shop.tasks.submit("Count", key="once") for _ in range(2)] == [3, 3]
    assert synced == [2, 3, 3]


@on_sqlite
def test_a_sync_that_fails_is_reported_and_repeated(shop, monkeypatch):
    shop.submit()
    monkeypatch.setattr(os, "fdatasync", sync := mock.Mock(side_effect=[OSError(5, "EIO"), None]))
    with pytest.raises(sa.exc.OperationalError, match="disk I/O error"):
        shop.submit()
    shop.tasks.get(2)
    assert sync.call_count == 2


@on_sqlite
def test_on_other_systems_sqlite_syncs_in_full_by_itself(shop, monkeypatch):
    with contextlib.closing(Database(shop.config)) as database:
        monkeypatch.setattr(connecting, "sys", SimpleNamespace(platform="darwin"))
        pragmas = ("PRAGMA synchronous", "PRAGMA fullfsync")
        assert database.run(lambda c: [c.exec_driver_sql(p).scalar() for p in pragmas]) == [2, 1]


@on_sqlite
def test_a_submit_asks_for_sqlites_lock_more_often_than_a_long_change(shop, monkeypatch):
    shop.submit()

    def first_pause(work):
        with shop.locked(), mock.patch.object(native, "sleep", side_effect=KeyError) as sleep:
            with pytest.raises(KeyError):
                work()
            return sleep.call_args.args[0]

    changes = lambda: shop.tasks.cancel_all(name="Count"), lambda: shop.tasks.prune(timedelta(0))
    assert min(map(first_pause, changes)) > 10 * first_pause(shop.submit)


@contextlib.contextmanager
def listening(config, channel):
    """Yields what says whether a message has come since it was last asked."""
    database = Database(config, retries=True)
    with contextlib.closing(database), contextlib.closing(Listener(database, channel)) as listener:
        database.on_session = listener.listen

        def has_message():
            found = any(native.wait_readable(fd, 0) for fd in listener.descriptors())
            database.run(sweep.look)
            listener.clear()
            return found

        has_message.descriptors = listener.descriptors
        has_message()
        yield has_message


def test_a_submission_wakes_a_listener_on_this_host(mail):
    shop = mail(job={})
    with listening(shop.config, WakeupChannel.of_queue("default")) as has_message:
        shop.submit("Mail")
        assert not has_message()
        shop.submit("send")
        assert has_message()
        with make_engine(shop.url).begin() as connection:
            shop.tasks.submit("send", connection=connection)
            has_message()
        assert has_message()


@on_sqlite
def test_a_burst_of_submits_sends_two_messages_and_the_listener_looks_again(mail, monkeypatch):
    shop = mail(job={})
    monkeypatch.setattr(wakeup, "monotonic", lambda: 1000.0)
    listener = Listener(Database(shop.config), WakeupChannel.of_queue("default"))
    with contextlib.closing(listener), mock.patch.object(wakeup, "send", wraps=wakeup.send) as send:
        shop.submit("send")
        assert (listener.clear(), listener.longest_wait()) == (True, 1.0)
        for _ in range(20):
            shop.submit("send")
        assert (send.call_count, listener.clear(), listener.longest_wait()) == (2, True, 0.001)


@pytest.mark.parametrize("driver", ["postgresql+psycopg2", "postgresql+psycopg"])
@on_postgresql
def test_a_commit_wakes_a_listener_on_another_host(mail, url, proxy, driver):
    remote, shop = mail(url=proxy.url(url, driver)), mail(job={})
    with listening(remote.config, WakeupChannel.of_queue("default")) as has_message:
        with make_engine(url).begin() as connection:
            shop.tasks.submit("send", connection=connection)
            assert not has_message()
        for _ in range(2):
            wait_until(lambda: any(native.wait_readable(fd, 0) for fd in has_message.descriptors()))
            has_message()
            shop.submit("send")


def test_prune_deletes_old_tasks_whole_and_keeps_the_totals_right(shop):
    def totals():
        return {each[4:] for each in shop.read(queries.counts) if each.status != "paused"}

    old, recent, pending = shop.submit(n=3, false=[1]), shop.submit(n=1, false=[0]), shop.submit()
    shop.tasks.pause(pending)
    dispatcher = shop.dispatcher()
    wait_until(lambda: totals() == {("done", 2, 2, 2)})
    wait_until(lambda: shop.is_free(old) and shop.is_free(recent))
    dispatcher.stop()
    shop.sql(f"UPDATE gsyncinvoke_tasks SET ended_at = ended_at - 7200000 WHERE id = {old}")
    with make_engine(shop.url).begin() as connection:
        rows = [{"number": number} for number in range(10, 12_000)]
        connection.execute(
            sa.text(f"INSERT INTO gsyncinvoke_items VALUES ({old}, :number, '0')"), rows
        )
    assert shop.tasks.prune(timedelta.max) == 0
    assert shop.tasks.prune(timedelta(hours=1)) == 1
    with pytest.raises(TaskNotFound):
        shop.tasks.get(old)
    assert shop.sql("SELECT * FROM gsyncinvoke_items") == []
    assert shop.sql("SELECT task_id FROM gsyncinvoke_failures") == [(recent,)]
    assert totals() == {("done", 1, 0, 1), ("pruned", 1, 2, 1)}
    shop.tasks.retry(recent)
    assert (totals(), shop.tasks.prune(timedelta(0))) == (
        {("pending", 1, 0, 0), ("pruned", 1, 2, 1)},
        0,
    )
    with pytest.raises(ConfigError, match="timedelta"):
        shop.tasks.prune(30)
