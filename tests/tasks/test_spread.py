"""One task on several dispatchers."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections import Counter

import pytest
from databases import Proxy
from harness import freeze, lines, need, wait_until
from tasking import LEASE, kill_at_once, on_any, on_servers, on_sqlite

COUNT = 300


@pytest.fixture
def start(mail, gate):
    """Two dispatchers, each of whose workers waits at the gate in a first item."""

    def start(how=(), lease=1000, **options):
        shop = mail(
            task={"spread": True, **options}, job={} if "on_end" in options else None, lease=lease
        )
        shop.servers = [shop.dispatcher() for _ in range(2)]
        task_id = shop.submit("Mail", n=COUNT, wait=list(range(20, COUNT)), **dict(how))
        gate.wait_for(2)
        return shop, task_id

    return start


def assert_accounted_for(shop, task_id, in_doubt):
    info, failures = shop.wait_for(task_id), shop.tasks.failures(task_id)
    assert (info.success, info.fail, info.hosts) == (COUNT - in_doubt, in_doubt, [])
    assert [each.in_doubt for each in failures] == [True] * in_doubt
    assert Counter(each.item for each in shop.tries(task_id)) == Counter(range(COUNT))
    for table in ("items", "shares", "retries"):
        assert shop.sql(f"SELECT * FROM gsyncinvoke_{table}") == []


@on_any("mariadb")
def test_every_dispatcher_joins_and_the_task_ends_once(start, sandbox, gate):
    how = {"raise_once": [5, 100], "refuse": [7, 200]}
    shop, task_id = start(how, retries=1, retry_delay=0, on_end=True)
    assert shop.tasks.get(task_id).hosts == [os.uname().nodename] * 2
    gate.open()
    info = shop.wait_for(task_id)
    assert (info.success, info.fail) == (COUNT - 2, 2)
    assert wait_until(lambda: lines(sandbox.path / "ended")) == [f"{task_id} done"]
    assert len(shop.tasks.search(name="ended")) == 1
    shop.sql(f"UPDATE gsyncinvoke_tasks SET params = '{{}}' WHERE id = {task_id}")
    assert shop.tasks.retry(task_id) == 2
    shop.assert_each_ran_once(task_id, COUNT)


@on_any("mariadb")
def test_a_killed_holder_leaves_only_its_item_in_doubt(start, sandbox, gate):
    shop, task_id = start()
    kill_at_once(sandbox.processes("gsyncinvoke: task ")[:1])
    wait_until(lambda: shop.tasks.get(task_id).fail == 1)
    gate.open()
    assert_accounted_for(shop, task_id, 1)


@on_any("postgresql")
def test_a_frozen_holder_loses_its_share_and_then_stops(start, sandbox, gate):
    shop, task_id = start(lease=LEASE)
    runner = sandbox.processes("gsyncinvoke: task ")[0]
    frozen = [runner.parent(), runner]
    with shop.locked():
        for process in frozen:
            freeze(process.pid)
    gate.open()
    shop.wait_for(task_id)
    for process in frozen:
        process.resume()
    wait_until(lambda: any("passed to another process" in each.output for each in shop.servers))
    assert_accounted_for(shop, task_id, 1)


@pytest.mark.parametrize("verb", ["pause", "cancel"])
@on_any("sqlite")
def test_pause_and_cancel_reach_every_holder(start, gate, verb):
    shop, task_id = start()
    getattr(shop.tasks, verb)(task_id)
    gate.open()
    info = shop.wait_for(task_id, {"pause": "paused", "cancel": "cancelled"}[verb])
    assert info.success == len(shop.tries(task_id))
    assert len(gate.arrivals()) == 2
    if verb == "pause":
        shop.tasks.resume(task_id)
        assert_accounted_for(shop, task_id, 0)


@on_sqlite
def test_slow_down_holds_back_every_holder(start, gate):
    shop, task_id = start({"slow_down": list(range(20, COUNT)), "pause": 3600})
    gate.open()
    shop.wait_for(task_id, "pending")
    assert len(gate.arrivals()) == 2
    shop.sql("UPDATE gsyncinvoke_tasks SET params = '{}'")
    shop.let_an_hour_pass()
    shop.assert_each_ran_once(task_id, COUNT)


@on_sqlite
def test_a_holder_that_is_told_to_stop_gives_its_range_back(start, gate):
    shop, task_id = start()
    shop.servers[0].signal(signal.SIGTERM)
    shop.servers[0].wait_for_output("The dispatcher is stopping")
    gate.open()
    assert shop.servers[0].wait() == 0
    assert_accounted_for(shop, task_id, 0)


@on_servers
def test_a_restart_of_the_database_costs_no_item(start, database, gate):
    shop, task_id = start(lease=LEASE)
    database.stop()
    try:
        gate.open()
        for server in shop.servers:
            server.wait_for_output("waits for the database")
    finally:
        database.start()
    assert_accounted_for(shop, task_id, 0)


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def host(number, database):
    """A network namespace, whose only way out is a cable to a proxy for the database."""
    name, first = f"gsi{os.getpid()}n{number}", (os.getpid() * 2 + number) % 2**14 * 4
    near, far = (f"10.213.{first // 256}.{first % 256 + end}" for end in (1, 2))
    with contextlib.ExitStack() as stack:
        ip(f"netns add {name}")
        stack.callback(ip, f"netns delete {name}")
        ip(f"link add {name} type veth peer name eth0 netns {name}")
        stack.callback(ip, f"link delete {name}")
        ip(f"address add {near}/30 dev {name}")
        ip(f"link set {name} up")
        ip(f"-n {name} address add {far}/30 dev eth0")
        ip(f"-n {name} link set eth0 up")
        yield name, stack.enter_context(contextlib.closing(Proxy(database.socket, near)))


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_a_host_that_is_cut_off_leaves_only_its_item_in_doubt(mail, database, url, gate):
    need(os.geteuid() == 0 and shutil.which("ip"), "needs root, and apt-get install iproute2")
    shop = mail(task={"spread": True}, lease=LEASE)
    with host(0, database) as cut, host(1, database) as other:
        servers = [
            shop.dispatcher(
                *("ip", "netns", "exec", name),
                env={"QUEUE": shop.sandbox.env["QUEUE"].replace(url, proxy.url(url, "postgres"))},
            )
            for name, proxy in (cut, other)
        ]
        task_id = shop.submit("Mail", n=COUNT, wait=list(range(20, COUNT)))
        gate.wait_for(2)
        ip(f"link set {cut[0]} down")
        gate.open()
        shop.wait_for(task_id)
        ip(f"link set {cut[0]} up")
        servers[0].wait_for_output("passed to another process")
        assert [server.stop() for server in servers] == [0, 0]
    assert_accounted_for(shop, task_id, 1)


@on_sqlite
def test_a_run_in_the_foreground_finishes_a_spread_task(mail):
    shop = mail(task={"spread": True, "idempotent": True, "concurrency": 2})
    task_id = shop.submit("Mail", n=COUNT)
    assert shop.cli("run", task_id).returncode == 0
    assert_accounted_for(shop, task_id, 0)
