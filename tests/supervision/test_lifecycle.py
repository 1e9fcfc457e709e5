"""Signals to gunicorn and its processes."""

import contextlib
import os
import re
import signal
import sys

import psutil
import pytest
from harness import freeze, lines, load, need, wait_for_death, wait_until

from gsyncinvoke._launcher.readings import find_generations

EDITION = """
import kit
from web import app
kit.Kit.edition = lambda self: {}
"""


def supervisors(sandbox):
    return [pool["supervisor_pid"] for pool in sandbox.pools()]


def test_hup_runs_new_code_and_fails_no_call(sandbox):
    sandbox.write("main.py", EDITION.format(0))
    server = sandbox.gunicorn("-w", "2", app="main:app", env={"PYTHONDONTWRITEBYTECODE": "1"})
    with load(server):
        for edition in range(1, 6):
            old = server.web_workers(2)
            sandbox.write("main.py", EDITION.format(edition))
            server.signal(signal.SIGHUP)
            wait_for_death(*old)
            assert server.value("edition") == edition
    wait_until(lambda: len(sandbox.processes("gsyncinvoke:")) == 4)
    assert len(list(sandbox.temp.glob("gsyncinvoke.*"))) == 1
    assert "ERROR] gsyncinvoke" not in server.output


def test_hup_onto_a_broken_driver_keeps_the_old_generation(sandbox):
    server = sandbox.gunicorn()
    with load(server):
        before, old = supervisors(sandbox), server.web_workers(1)
        sandbox.write("broken", "")
        server.signal(signal.SIGHUP)
        wait_for_death(*old)
    assert "RuntimeError: the database is down" in server.output
    assert supervisors(sandbox) == before


@pytest.mark.parametrize("leaver", ["old", "new"])
def test_usr2_then_term_either_master(sandbox, leaver):
    sandbox.write("main.py", EDITION.format(1))
    server, site = sandbox.gunicorn_on_a_port("main:app", env={"PYTHONDONTWRITEBYTECODE": "1"})
    with load(site):
        sandbox.write("main.py", EDITION.format(2))
        server.signal(signal.SIGUSR2)
        wait_until(lambda: site.value("edition") == 2)
        (new,) = {pool["server_pid"] for pool in sandbox.pools()} - {server.pid}
        gone, staying = (server.pid, new) if leaver == "old" else (new, server.pid)
        os.kill(gone, signal.SIGTERM)
        wait_for_death(gone)
    assert site.value("edition") == (2 if leaver == "old" else 1)
    assert [pool["server_pid"] for pool in sandbox.pools()] == [staying]
    os.kill(staying, signal.SIGTERM)


def test_reload_picks_up_edits_and_survives_a_typo(sandbox):
    sandbox.write("edition.py", "import kit\nkit.Kit.edition = lambda self: 1")
    sandbox.write("conf.py", "import gsyncinvoke\ngsyncinvoke.attach(globals(), 'edition')")
    server = sandbox.gunicorn("--reload", config="conf.py")
    assert server.value("edition") == 1
    sandbox.write("edition.py", "import kit\nkit.Kit.edition = lambda self: 2")
    wait_until(lambda: server.value("edition") == 2)
    sandbox.write("edition.py", "def (")
    server.wait_for_output("SyntaxError")
    sandbox.write("edition.py", "import kit\nkit.Kit.edition = lambda self: 3")
    assert server.value("edition") == 3


@pytest.mark.parametrize("to_everyone", [False, True])
def test_term_lets_a_request_make_both_its_calls(sandbox, gate, background, to_everyone):
    server = sandbox.gunicorn()
    request = background(server.get, "/twice", gate=gate.path)
    gate.wait_for()
    for process in sandbox.processes() if to_everyone else [psutil.Process(server.pid)]:
        process.terminate()
    server.wait_for_output("Handling signal: term")
    gate.open()
    assert request.result().json == [1, 2]
    assert server.wait() == 0
    assert sandbox.leftovers() == []
    assert len(lines(sandbox.path / "stops")) == 2


@pytest.mark.parametrize("moment", ["starting", "in a call"])
def test_ctrl_c_stops_everything_quietly(sandbox, gate, background, moment):
    if moment == "starting":
        sandbox.write("slow-start", "")
    server = sandbox.gunicorn()
    background(server.call, "hold", gate.path, timeout=1000)
    gate.wait_for()
    os.killpg(server.pid, signal.SIGINT)
    assert server.wait() == 0
    assert sandbox.leftovers() == []
    assert "gsyncinvoke/" not in server.output


@pytest.mark.parametrize("moment", ["starting", "idle", "in a call"])
def test_a_killed_master_leaves_nothing(sandbox, gate, background, moment):
    if moment == "starting":
        sandbox.write("slow-start", "")
    server = sandbox.gunicorn()
    if moment == "idle":
        server.value("echo", 1)
    else:
        background(server.call, "hold", gate.path, timeout=1000)
        gate.wait_for()
    server.signal(signal.SIGKILL)
    sandbox.wait_until_clean()
    gate.open()
    assert sandbox.gunicorn().value("echo", 1) == 1


def test_the_next_start_clears_what_a_killed_server_left(sandbox):
    sandbox.gunicorn().value("echo", 1)
    everything = sandbox.processes()
    for strike in ("suspend", "kill"):
        for process in everything:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, strike)()
    wait_for_death(*(process.pid for process in everything))
    (left,) = sandbox.temp.glob("gsyncinvoke.*")
    assert sandbox.pools() == []
    assert sandbox.gunicorn().value("echo", 1) == 1
    assert not left.exists()


@pytest.mark.parametrize("strike", [freeze, lambda pid: os.kill(pid, signal.SIGKILL)])
def test_other_web_workers_outlive_one_that_holds_and_waits(sandbox, gate, background, strike):
    server = sandbox.gunicorn(pool={"workers": 1})
    for _ in range(3):
        background(server.call, "hold", gate.path)
    gate.wait_for()
    sandbox.wait_for_waiting(2)
    (victim,) = server.web_workers(1)
    strike(victim)
    server.signal(signal.SIGTTIN)
    gate.open()
    assert [server.value("echo", n) for n in range(20)] == list(range(20))
    if strike is freeze:
        os.kill(victim, signal.SIGCONT)


@pytest.mark.parametrize("victims", [("supervisor",), ("standby", "supervisor")])
def test_a_server_outlives_its_supervisor_and_still_stops_cleanly(sandbox, victims):
    server = sandbox.gunicorn()
    old = server.value("identity")["pid"]
    wait_until(lambda: sandbox.processes("gsyncinvoke: standby"))
    for name in victims:
        sandbox.processes(f"gsyncinvoke: {name}")[0].kill()
    wait_for_death(old)
    assert server.value("echo", 1) == 1
    assert server.stop() == 0
    sandbox.wait_until_clean()


@pytest.fixture
def small_disk(sandbox):
    (path := sandbox.path / "small").mkdir()
    mount = sandbox.run("mount", "-t", "tmpfs", "-o", "size=4m", "small", path)
    need(mount.returncode == 0, "needs root, to mount a small file system")
    yield path
    sandbox.run("umount", "--lazy", path)


@pytest.mark.parametrize("victims", [("supervisor",), ("standby", "supervisor")])
def test_a_supervisor_is_replaced_on_a_full_disk(sandbox, small_disk, victims):
    server = sandbox.gunicorn(env={"TMPDIR": str(small_disk)})
    old = server.value("identity")["pid"]
    with pytest.raises(OSError, match="No space"):
        (small_disk / "ballast").write_bytes(bytes(2**23))
    wait_until(lambda: sandbox.processes("gsyncinvoke: standby"))
    for name in victims:
        sandbox.processes(f"gsyncinvoke: {name}")[0].kill()
    wait_for_death(old)
    supervisor = psutil.Process(server.value("identity")["pid"]).ppid()
    (small_disk / "ballast").unlink()
    wait_until(
        lambda: (
            [each.manifest["supervisor_pid"] for each in find_generations(small_disk)]
            == [supervisor]
        )
    )
    assert server.stop() == 0
    assert list(small_disk.iterdir()) == []


def test_a_master_of_the_last_release_is_told_to_restart(sandbox):
    lifeline, _ = ends = os.pipe()
    status, theirs = os.pipe()
    boot = "from gsyncinvoke._supervisor.main import main; main()"
    arguments = ('{"version": "0.1.0"}', sandbox.temp, lifeline, theirs, *sys.path)
    sandbox.run(sys.executable, "-c", boot, *arguments, pass_fds=[lifeline, theirs])
    for fd in (*ends, theirs):
        os.close(fd)
    with open(status) as file:
        # Spaces are heartbeats, which every release skips.
        assert re.fullmatch(r' *\0\["failed", ".* 0.1.0, .*Restart the server.*"\]\n', file.read())
