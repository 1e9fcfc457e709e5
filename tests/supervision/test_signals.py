"""Signals that arrive at awkward moments, or reach more processes than the master."""

import os
import signal
from concurrent.futures import wait

import psutil
import pytest
from harness import Gate, Server, is_alive, lines, need, wait_for_death, wait_until

HELPER = """
import gsyncinvoke, os, tools
def when_ready(server):
    if os.fork() == 0:
        tools.wait_at("helper")
        os._exit(0)
gsyncinvoke.attach(globals())
"""


def dispatchers(sandbox, count):
    """The servers' pids by their dispatchers' pids, once there are that many and all run."""

    def settled():
        found = [(each, server.pid) for server in sandbox.servers() for each in server.dispatchers]
        is_settled = [each.state for each, _ in found] == ["running"] * count
        return is_settled and {each.pid: server for each, server in found}

    return wait_until(settled, f"{count} dispatchers")


def reload(server):
    old = server.web_workers(1)
    server.signal(signal.SIGHUP)
    wait_for_death(*old)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_during_the_first_start_is_handled_after_it(sandbox, gate, number):
    sandbox.write("slow-start", "")
    server = sandbox.gunicorn()
    gate.wait_for()
    server.signal(number)
    gate.open()
    server.wait_for_output(f"Handling signal: {number.name[3:].lower()}")
    assert server.value("echo", 1) == 1
    server.wait_for_output("Booting worker", 2 if number == signal.SIGHUP else 1)


def test_term_during_the_first_start_reaches_process_1(sandbox, gate):
    unshare = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
    need(sandbox.run(*unshare, "true").returncode == 0, "needs root, for a PID namespace")
    sandbox.write("slow-start", "")
    gunicorn = ("gunicorn", "-c", "python:gsyncinvoke.conf")
    server = Server(sandbox, lambda fd: (*unshare, *gunicorn, "-b", f"fd://{fd}", "web:app"))
    gate.wait_for()
    psutil.Process(server.pid).children()[0].terminate()
    assert server.wait() == 0
    assert sandbox.leftovers() == []


@pytest.mark.parametrize("ending", ["the start ends", "TERM"])
def test_the_master_keeps_working_during_a_slow_reload(sandbox, gate, ending):
    server = sandbox.gunicorn()
    first = server.value("identity")["pid"]
    (victim,) = server.web_workers(1)
    sandbox.write("slow-start", "")
    server.signal(signal.SIGHUP)
    gate.wait_for(2)
    os.kill(victim, signal.SIGKILL)
    wait_for_death(victim)
    stand_in = server.call("echo", 1)["web"]
    if ending == "the start ends":
        gate.open()
        wait_for_death(stand_in, first)
        assert server.value("identity")["pid"] in gate.arrivals()
    assert server.stop() == 0
    assert sandbox.leftovers() == []
    assert "Traceback" not in server.output


def test_hup_under_preload_warns_that_the_web_code_stays(sandbox):
    server = sandbox.gunicorn("--preload")
    server.value("echo", 1)
    assert "USR2" not in server.output
    reload(server)
    assert "leaves the old code in the web workers" in server.output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_after_hup_only_a_graceful_stop_waits_for_the_old_items(
    sandbox, gate, background, errand, number
):
    errand()
    server = sandbox.gunicorn("--graceful-timeout", "1000", app="errands:app")
    gate.wait_for()
    reload(server)
    server.signal(number)
    if number == signal.SIGTERM:
        wait_until(lambda: len(list(sandbox.temp.glob("gsyncinvoke.*"))) == 2, "the new one's end")
        assert not wait([background(server.wait)], timeout=0.3).done
        gate.open()
    assert server.wait() == 0
    assert len(lines(sandbox.path / "errands")) == (number == signal.SIGTERM)
    sandbox.wait_until_clean()


def test_another_fork_of_the_master_keeps_no_generation_alive(sandbox):
    sandbox.write("conf.py", HELPER)
    server = sandbox.gunicorn(app="errands:app", config="conf.py")
    (helper,) = (helper_gate := Gate(sandbox, "helper")).wait_for()
    old = [*dispatchers(sandbox, 1), server.value("identity")["pid"]]
    server.signal(signal.SIGHUP)
    wait_for_death(*old)
    assert is_alive(helper)
    helper_gate.open()


def test_hup_stops_the_old_dispatcher_while_an_old_request_goes_on(sandbox, gate, background):
    server = sandbox.gunicorn("--graceful-timeout", "1000", app="errands:app")
    (old,) = dispatchers(sandbox, 1)
    request = background(server.get, "/twice", gate=gate.path)
    gate.wait_for()
    (supervisor,) = [pool["supervisor_pid"] for pool in sandbox.pools()]
    server.signal(signal.SIGHUP)
    wait_for_death(old)
    assert old not in dispatchers(sandbox, 1)
    assert is_alive(supervisor)
    gate.open()
    assert request.result().json == [1, 2]


def test_winch_after_usr2_stops_the_old_dispatcher_until_web_workers_return(sandbox):
    _, site = sandbox.gunicorn_on_a_port("--daemon", "errands:app")
    ((dispatcher, old),) = dispatchers(sandbox, 1).items()
    try:
        os.kill(old, signal.SIGUSR2)
        (new,) = set(dispatchers(sandbox, 2).values()) - {old}
        os.kill(old, signal.SIGWINCH)
        wait_for_death(dispatcher)
        # The standby that takes over must not start it again.
        (supervisor,) = [p["supervisor_pid"] for p in sandbox.pools() if p["server_pid"] == old]
        os.kill(supervisor, signal.SIGKILL)
        wait_until(lambda: sum(each["restarts"] for each in sandbox.workers("idle")) == 2)
        assert list(dispatchers(sandbox, 1).values()) == [new]
        os.kill(old, signal.SIGTTIN)
        assert set(dispatchers(sandbox, 2).values()) == {old, new}
        assert site.value("echo", 1) == 1
    finally:
        for pid in {pool["server_pid"] for pool in sandbox.pools()}:
            os.kill(pid, signal.SIGINT)


def test_usr1_and_hup_to_every_process_end_none_of_ours(sandbox, gate, errand):
    errand()
    sandbox.gunicorn(app="errands:app")
    gate.wait_for()
    ours = sandbox.processes("gsyncinvoke:")
    for number in (signal.SIGUSR1, signal.SIGHUP):
        for process in ours:
            process.send_signal(number)
    assert len(sandbox.processes("gsyncinvoke: task ")) == 1
    gate.open()
    wait_until(lambda: lines(sandbox.path / "errands"))
    assert len(gate.arrivals()) == 1
    assert [worker["restarts"] for worker in sandbox.workers()] == [0, 0]
