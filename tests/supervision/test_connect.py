"""connect(): calling a server's pools from outside."""

import asyncio
import importlib
import os
import signal
import sys
import threading
from concurrent.futures import wait
from functools import partial
from pathlib import Path

import pytest
from harness import LOAD_PAUSE, Server, Site, free_port, lines, wait_for_death, wait_until
from manual import write_code

from gsyncinvoke import ConfigError, PoolUnavailable, SyncInvoker, WorkerLost, connect
from gsyncinvoke._protocol.runtime import Runtime


@pytest.fixture
def sync(sandbox):
    sys.modules.pop("kit", None)
    yield importlib.import_module("kit").sync
    del sys.modules["kit"]


def started(sandbox, *arguments, **options):
    server = sandbox.gunicorn(*arguments, **options)
    server.value("echo", 1)
    return server


def reload(server):
    old = server.web_workers(1)
    server.signal(signal.SIGHUP)
    wait_for_death(*old)


def record_until(stop, sync, thread):
    count = 0
    while not stop.is_set():
        assert sync.invoke(60).record(f"{thread}-{count}") == f"{thread}-{count}"
        count += 1
        stop.wait(LOAD_PAUSE)
    return count


def test_the_manuals_script_finds_the_server_unaided(sandbox):
    write_code(sandbox, "docs/reference/calls.rst")
    write_code(sandbox, "docs/reference/running.rst")
    (elsewhere := sandbox.path / "elsewhere").mkdir()
    server = Server(
        sandbox,
        lambda fd: ("gunicorn", "-b", f"fd://{fd}", "web:app"),
        env={"TMPDIR": str(elsewhere)},
    )
    server.get("/ping")
    script = (sandbox.path / "nightly.py").read_text()
    # Other tests' servers are running too.
    script = script.replace("connect()", f"connect(server_pid={server.pid})")
    assert sandbox.run(sys.executable, "-c", script).stdout == "144\n"


def test_reloads_fail_no_call_and_repeat_none(sandbox, sync, background):
    server, stop = started(sandbox), threading.Event()

    with connect(sandbox.temp):
        runs = [background(record_until, stop, sync, thread) for thread in range(6)]
        try:
            for _ in range(3):
                reload(server)
                wait_until(lambda: len(sandbox.pools()) == 1)
                assert sync.invoke().identity()["pid"] in [w["pid"] for w in sandbox.workers()]
        finally:
            stop.set()
        made = sum(run.result() for run in runs)
    assert len(ran := lines(sandbox.path / "calls")) == len(set(ran)) == made


def test_a_reload_lets_a_running_call_finish_and_moves_a_waiting_one(
    sandbox, sync, gate, background
):
    server = started(sandbox, pool={"workers": 1})
    with connect(sandbox.temp):
        running = background(sync.invoke(1000).hold, gate.path, "old")
        (old,) = gate.wait_for()
        waiting = background(sync.invoke(1000).identity)
        sandbox.wait_for_waiting(1)
        reload(server)
        assert waiting.result()["pid"] != old
        # Longer than a stopping server would give it.
        assert not wait([running], timeout=5.5).done
        gate.open()
        assert running.result() == "old"
        wait_for_death(old)


def test_it_keeps_no_server_from_stopping_and_moves_to_no_other(sandbox, sync, gate, background):
    server = started(sandbox)
    with connect(sandbox.temp):
        started(sandbox)
        running = background(sync.invoke(1000).hold, gate.path)
        gate.wait_for()
        server.signal(signal.SIGINT)
        assert server.wait() == 0
        assert isinstance(running.exception(), WorkerLost)
        with pytest.raises(PoolUnavailable):
            sync.invoke(1000).echo(1)
    with connect(sandbox.temp):
        assert sync.invoke().echo(1) == 1
    with pytest.raises(PoolUnavailable, match="is not running"):
        sync.invoke().echo(1)


def on_port(sandbox, port, who, *arguments):
    command = (
        "gunicorn",
        "-k",
        "gevent",
        "-c",
        "python:gsyncinvoke.conf",
        "-b",
        f"127.0.0.1:{port}",
    )
    process = sandbox.start(*command, *arguments, "web:app", env={"WHO": who})
    wait_until(Site(port).answers)
    return process


def test_it_follows_restarts_and_is_unavailable_between_them(sandbox, sync):
    (release := sandbox.path / "release-2").mkdir()
    server = on_port(sandbox, port := free_port(), "first")
    with connect(sandbox.temp, server.pid):
        assert sync.invoke().getenv("WHO") == "first"
        assert server.stop() == 0
        with pytest.raises(PoolUnavailable):
            sync.invoke(1000).echo(1)
        server = on_port(sandbox, port, "same address", "--chdir", release)
        assert sync.invoke().getenv("WHO") == "same address"
        # So that nothing removes its directory, or marks it as retired.
        for process in (killed := sandbox.processes()):
            process.suspend()
        for process in killed:
            process.kill()
        wait_for_death(*(process.pid for process in killed))
        with pytest.raises(PoolUnavailable):
            sync.invoke(1000).echo(1)
        on_port(sandbox, free_port(), "same directory", "--chdir", release)
        with connect(sandbox.temp):
            assert sync.invoke().getenv("WHO") == "same directory"
        assert sync.invoke().getenv("WHO") == "same directory"


def test_it_does_not_take_a_second_server_that_restarts_for_its_own(sandbox, sync):
    ports = free_port(), free_port()
    production, staging = map(partial(on_port, sandbox), ports, ("production", "staging"))
    with connect(sandbox.temp, production.pid):
        assert (production.stop(), staging.stop()) == (0, 0)
        on_port(sandbox, ports[1], "staging")
        with pytest.raises(PoolUnavailable):
            sync.invoke(1000).echo(1)
        on_port(sandbox, ports[0], "production again")
        assert sync.invoke().getenv("WHO") == "production again"


def test_usr2_fails_no_call_and_repeats_none(sandbox, sync, background):
    old, stop = on_port(sandbox, free_port(), "", "--pid", "pid"), threading.Event()
    with connect(sandbox.temp):
        runs = [background(record_until, stop, sync, thread) for thread in range(2)]
        try:
            old.signal(signal.SIGUSR2)
            old.wait_for_output("Booting worker", 2)
            new = int((sandbox.path / "pid.2").read_text())
            with connect(sandbox.temp):
                assert sync.invoke().echo(1) == 1
            assert old.stop() == 0
            assert sync.invoke().identity()["pid"] in [w["pid"] for w in sandbox.workers()]
        finally:
            stop.set()
        made = sum(run.result() for run in runs)
    os.kill(new, signal.SIGINT)
    assert len(ran := lines(sandbox.path / "calls")) == len(set(ran)) == made


def test_choosing_a_server(sandbox, sync):
    with pytest.raises(PoolUnavailable, match="Start the server"), connect(sandbox.temp):
        pass
    first = started(sandbox, env={"WHO": "first"})
    another = started(sandbox, pool={"name": "Another"})
    with connect(sandbox.temp):
        assert sync.invoke().getenv("WHO") == "first"
    second = started(sandbox, env={"WHO": "second"})
    with connect(sandbox.temp):
        assert SyncInvoker(name="Another").invoke().echo(1) == 1
        with pytest.raises(ConfigError, match=f"server_pid.*{first.pid}, {second.pid}"):
            sync.invoke().echo(1)
    with connect(sandbox.temp, second.pid):
        assert sync.invoke().getenv("WHO") == "second"
    with pytest.raises(PoolUnavailable, match=f"These do: {first.pid}"), connect(sandbox.temp, 1):
        pass
    with pytest.raises(ConfigError, match="server_pid is '1'"), connect(server_pid="1"):
        pass
    another.stop()
    with pytest.raises(ConfigError, match=f"server_pid.*{first.pid}"), connect(sandbox.temp):
        pass


def test_a_first_call_after_a_reload_finds_the_new_pool(sandbox, sync):
    server = started(sandbox)
    with connect(sandbox.temp):
        reload(server)
        wait_until(lambda: len(list(sandbox.temp.glob("gsyncinvoke.*"))) == 1)
        assert sync.invoke().echo(1) == 1


def test_a_broadcast_that_a_reload_interrupts_reaches_every_new_worker(
    sandbox, sync, gate, background
):
    server = started(sandbox)
    with connect(sandbox.temp):
        background(sync.invoke(1000).hold, gate.path)
        gate.wait_for()
        broadcast = background(sync.broadcast(1000).record, "cleared")
        wait_until(lambda: lines(sandbox.path / "calls"))
        (idle,) = sandbox.wait_for_workers("idle", 1)
        reload(server)
        # Its exit shows that the old pool is closing.
        wait_for_death(idle["pid"])
        gate.open()
        assert broadcast.result() == ["cleared"] * 2
        assert len(lines(sandbox.path / "calls")) == 1 + 2


def test_blocks_that_overlap_do_not_end_each_other(sandbox, sync, gate, background):
    def call_in_a_block():
        with connect(sandbox.temp):
            return sync.invoke(1000).hold(gate.path, "done")

    started(sandbox, pool={"workers": 1})
    with connect(sandbox.temp):
        sync.invoke().echo(1)
        calls = [background(call_in_a_block) for _ in range(2)]
        gate.wait_for()
        sandbox.wait_for_waiting(1)
    gate.open()
    assert [call.result() for call in calls] == ["done"] * 2


def test_a_block_that_follows_another_keeps_its_entry(sandbox, sync):
    async def two_blocks():
        for _ in range(2):
            with connect(sandbox.temp):
                # Some of these wait, so the loop watches the entry's socket.
                await asyncio.gather(*(sync.ainvoke().sleep(0.05) for _ in range(6)))
                locks = Path("/proc/locks").read_text().splitlines()
                held = [line for line in locks if f" {os.getpid()} " in line and inode in line]
        return held

    started(sandbox)
    (entries,) = [Runtime(path).entries(0) for path in sandbox.temp.glob("gsyncinvoke.*")]
    inode = f":{os.stat(entries).st_ino} "
    assert len(asyncio.run(two_blocks())) == 1
