import contextlib
import ctypes
import importlib
import itertools
import json
import os
import resource
import signal
import sys
import threading

import psutil
import pytest
import tools
from harness import APPS, freeze, lines, shared_buffers, wait_for_death, wait_until
from tools import BRIEF

import gsyncinvoke
from gsyncinvoke import ConfigError, InvokeTimeout, WorkerLost
from gsyncinvoke._caller.connections import Connection


@pytest.mark.parametrize(
    ("ending", "code", "words"),
    [
        (tools.segfault, -signal.SIGSEGV, "SIGSEGV"),
        (os.abort, -signal.SIGABRT, "SIGABRT"),
        (lambda: os._exit(3), 3, "code 3"),
        (lambda: os._exit(0), 0, "code 0"),
        (lambda: sys.exit(4), 4, "code 4"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), -signal.SIGKILL, "SIGKILL"),
    ],
)
def test_a_dying_worker_fails_its_own_call_alone(shared, gate, background, ending, code, words):
    sync = shared(workers=2)
    other = background(sync.invoke().hold, gate.path, "safe")
    gate.wait_for()
    (idle,) = [worker.pid for worker in sync.worker_info() if worker.is_available]
    with pytest.raises(WorkerLost, match=words) as caught:
        sync.invoke(1000).apply(lambda _: ending())
    assert (caught.value.pid, caught.value.exit_code) == (idle, code)
    assert sync.invoke().echo(1) == 1
    gate.open()
    assert other.result() == "safe"


def test_a_worker_that_is_replaced_before_its_caller_runs_on_is_still_named(serve, monkeypatch):
    sync, send = serve(workers=1), Connection.send
    (worker,) = sync.worker_info()

    def send_and_stall(connection, frame):
        send(connection, frame)
        wait_until(
            lambda: any(each.pid not in (None, 0, worker.pid) for each in sync.worker_info())
        )

    monkeypatch.setattr(Connection, "send", send_and_stall)
    with pytest.raises(WorkerLost) as caught:
        sync.invoke(1000).apply(lambda _: os._exit(3))
    assert (caught.value.pid, caught.value.exit_code) == (worker.pid, 3)


@pytest.mark.parametrize("strike", [freeze, lambda pid: os.kill(pid, signal.SIGKILL)])
def test_an_idle_worker_that_is_lost_fails_no_call(serve, strike):
    sync = serve(workers=1, kill_after=0.2)
    pid = sync.invoke().identity()["pid"]
    strike(pid)
    assert sync.invoke().identity()["pid"] != pid
    wait_for_death(pid)


@pytest.mark.parametrize("victims", [("supervisor",), ("standby", "supervisor")])
def test_a_killed_supervisor_is_replaced(serve, sandbox, gate, background, victims):
    sync = serve()
    for round_ in range(1, 4):
        in_flight = background(sync.invoke(1000).hold, gate.path)
        gate.wait_for(round_)
        wait_until(lambda: sandbox.processes("gsyncinvoke: standby"))
        old = [worker.pid for worker in sync.worker_info()]
        doomed = [each for name in victims for each in sandbox.processes(f"gsyncinvoke: {name}")]
        for strike in ("suspend", "kill"):
            for process in doomed:
                getattr(process, strike)()
        assert isinstance(in_flight.exception(), WorkerLost)
        assert sync.invoke().echo(round_) == round_
        wait_for_death(*old)


@pytest.mark.quick
def test_a_killed_supervisor_is_replaced_with_no_caller(serve, sandbox):
    serve()
    old = sandbox.pools()[0]["supervisor_pid"]
    os.kill(old, signal.SIGKILL)
    wait_until(lambda: [each for each in sandbox.workers("idle") if each["restarts"]])
    assert sandbox.pools()[0]["supervisor_pid"] != old


def test_max_calls_loses_no_call(serve, sandbox, background):
    sync = serve(workers=1, max_calls=2)
    calls = [background(sync.invoke(100).record, number) for number in range(50)]
    assert [call.result() for call in calls] == list(range(50))
    assert sorted(map(int, lines(sandbox.path / "calls"))) == list(range(50))
    wait_until(lambda: len(lines(sandbox.path / "stops")) == 25)


def test_max_memory_replaces_a_worker_between_calls(serve):
    def grow(driver):
        driver.ballast = b"x" * 300 * 2**20
        return os.getpid()

    sync = serve(workers=1, max_memory=200 * 2**20)
    pid = sync.invoke().identity()["pid"]
    assert sync.invoke().apply(grow) == pid
    assert sync.invoke().identity()["pid"] != pid


def test_a_message_that_has_been_read_does_not_count_against_max_memory(serve):
    sync = serve(workers=1, max_memory=150 * 2**20, max_message_size=2**28)
    pid = sync.invoke().identity()["pid"]
    data = bytes(200 * 2**20)
    assert sync.invoke().apply(lambda driver: len(data)) == len(data)
    assert sync.invoke().identity()["pid"] == pid


def test_failed_starts_back_off_and_recover(serve, sandbox, capfd):
    sync = serve(workers=1, kill_after=1000)
    broken = sandbox.write("broken", "")
    with pytest.raises(InvokeTimeout):
        sync.invoke().time_out()
    wait_until(lambda: len(lines(sandbox.path / "starts")) >= 6)
    times = list(map(float, lines(sandbox.path / "starts")))[1:6]
    pauses = [after - before for before, after in itertools.pairwise(times)]
    assert all(pause >= 0.1 * 2**n for n, pause in enumerate(pauses))
    broken.unlink()
    assert sync.invoke().echo(1) == 1
    assert "RuntimeError: the database is down" in capfd.readouterr().err


def test_start_timeout_says_where_the_start_was(serve, sandbox):
    sandbox.write("slow-start", "")
    with pytest.raises(ConfigError, match=r"(?s)start_timeout.*in on_worker_start"):
        serve(start_timeout=BRIEF)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("", "no SyncInvoker and no TaskQueue"),
        ("import nowhere", "(?s)faulty.py.*No module named 'nowhere'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit('no settings')", "no settings"),
        ("import tools; tools.segfault()", "(?s)SIGSEGV.*faulty.py"),
        ("SyncInvoker(); SyncInvoker()", "2 pools are named 'default'"),
        ("SyncInvoker(dict.fromkeys)", "TypeError"),
        ("SyncInvoker(lambda: 1)", "subclass of gsyncinvoke.Driver"),
        (
            "SyncInvoker(start_timeout=1); import time; time.sleep(1000)",
            "(?s)took over 1 s.*faulty",
        ),
        ("SyncInvoker().offload(int)()", "while its module was being imported"),
        ("class A(Driver): request = print\nSyncInvoker(A)", "another name"),
        ("with serving('faulty'): pass", "__name__"),
    ],
)
def test_a_module_that_cannot_be_served_says_why(sandbox, source, words):
    sandbox.write("faulty.py", f"from gsyncinvoke import *\n{source}")
    with pytest.raises(ConfigError, match=words), gsyncinvoke.serving("faulty"):
        pass


def test_the_log_says_what_happened_and_holds_no_argument(serve, sandbox, capfd):
    def hang(_):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        tools.expire(-1000)
        tools.hold_the_gil()

    sync = serve(workers=1, kill_after=1000)
    pids = []
    for action, argument, error in (
        ("time_out", "secret", InvokeTimeout),
        ("crash", "secret", WorkerLost),
        ("apply", hang, WorkerLost),
    ):
        pids.append(sync.invoke().identity()["pid"])
        with pytest.raises(error):
            getattr(sync.invoke(1000), action)(argument)
    pid = sync.invoke().identity()["pid"]
    log = capfd.readouterr().err
    assert f"Pool 'Kit' worker 0 (pid {pids[0]}) started" in log
    assert f"(pid {pids[0]}): 'time_out' timed out" in log
    assert f"(pid {pids[1]}) was killed by SIGSEGV in 'crash'" in log
    assert f"(pid {pids[2]}) is stuck in 'apply'" in log
    assert "in segfault" in log
    assert "in hang\n" in log + "\n"
    assert "secret" not in log
    assert [each.pid for each in sandbox.processes("gsyncinvoke: worker Kit 0")] == [pid]


def test_a_worker_that_gives_no_stack_is_killed_all_the_same(serve, capfd):
    def hang_in_silence(_):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        tools.expire()
        tools.hold_the_gil()

    sync = serve(workers=1, kill_after=0.1)
    with pytest.raises(WorkerLost, match="SIGKILL") as caught:
        sync.invoke(1000).apply(hang_in_silence)
    log = capfd.readouterr().err
    assert f"(pid {caught.value.pid}) is stuck in 'apply'" in log
    assert "in hang_in_silence" not in log


@pytest.mark.parametrize("then", ["a call", "scale"])
def test_a_worker_that_hangs_between_calls_is_replaced(serve, sandbox, gate, capfd, then):
    hung = sandbox.path / "hung"

    def hang_later():
        tools.wait_at("gate")
        # From here on no other thread gets the GIL.
        sys.setswitchinterval(1000)
        ctypes.PyDLL(None).creat(bytes(hung), 0o600)
        tools.hold_the_gil()

    sync = serve(workers=1 if then == "a call" else 2)
    pids = [each["pid"] for each in sync.broadcast().identity()]
    sync.broadcast().apply(
        lambda _: os.getpid() == pids[-1] and threading.Thread(target=hang_later).start()
    )
    gate.open()
    wait_until(hung.exists)
    if then == "a call":
        assert sync.invoke(60).identity()["pid"] not in pids
    else:
        assert sandbox.cli("scale", "Kit", 1, "--temp-dir", sandbox.temp).returncode == 0
    log = capfd.readouterr().err
    assert f"(pid {pids[-1]}) is stuck between calls" in log
    assert "in hang_later" in log


ENDS_WHEN_ASKED_FOR_ITS_STACK = """
import signal, tools
from gsyncinvoke import Driver
from gsyncinvoke import SyncInvoker
class Late(Driver):
    def on_worker_start(self, worker):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        signal.sigwait([signal.SIGUSR2])
sync = SyncInvoker(Late, workers=1, start_timeout=tools.BRIEF)
"""


def test_a_start_that_ends_just_too_late_has_failed(sandbox):
    sandbox.write("late.py", ENDS_WHEN_ASKED_FOR_ITS_STACK)
    with pytest.raises(ConfigError, match="start_timeout"), gsyncinvoke.serving("late"):
        pass


def test_as_on_macos_with_no_titles_and_no_kernel_kill(sandbox):
    # These libraries choose their platform when they are imported.
    pretend = "import ctypes, psutil, sys\nif sys.argv[0] == '-c': sys.platform = 'darwin'"
    sandbox.write("site/sitecustomize.py", pretend)
    (elsewhere := sandbox.path / "elsewhere").mkdir()
    sandbox.write(
        "main.py",
        "import kit, subprocess, sys\nfrom web import app\n"
        "kit.Kit.spawn = lambda _: [subprocess.Popen(['sleep', '600']).pid, list(sys.modules)]",
    )
    env = {"PYTHONPATH": f"{sandbox.path}/site:{APPS}", "TMPDIR": str(elsewhere)}
    server = sandbox.gunicorn(app="main:app", env=env)
    helper, modules = server.value("spawn")
    assert "setproctitle" not in modules
    pools = json.loads(sandbox.cli("status", "--json").stdout)["pools"]
    (pool,) = [each for each in pools if each["server_pid"] == server.pid]
    supervisor = psutil.Process(pool["supervisor_pid"])
    workers = [worker["pid"] for worker in pool["workers"]]
    # With the standby gone too, only the workers themselves can end their groups.
    freeze(supervisor.pid)
    for process in [*supervisor.children(), supervisor]:
        if process.pid not in workers:
            process.kill()
    wait_for_death(helper, *workers)
    assert server.value("echo", 1) == 1


def test_a_worker_out_of_descriptors_is_replaced_before_it_takes_a_large_call(serve):
    def exhaust(driver):
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while True:
                os.dup(0)
        return os.getpid()

    sync = serve(workers=1)
    pid = sync.invoke().apply(exhaust)
    assert sync.invoke().echo(b"a" * 100_000) == b"a" * 100_000
    assert sync.invoke().apply(lambda _: b"b" * 100_000) == b"b" * 100_000
    wait_for_death(pid)


def test_a_worker_that_has_left_keeps_no_message_in_memory(serve):
    sync = serve(workers=1, max_calls=1)
    sync.invoke().echo(bytes(2**20))
    assert shared_buffers(os.getpid()) == []


def test_serving_adds_variables_for_the_workers_alone(sandbox, monkeypatch):
    monkeypatch.setenv("KEPT", "kept")
    sys.modules.pop("kit", None)
    with gsyncinvoke.serving("kit", env={"COLOUR": "secret é", "PLACE": sandbox.path}):
        getenv = importlib.import_module("kit").sync.invoke().getenv
        seen = [getenv(name) for name in ("KEPT", "COLOUR", "PLACE")]
        assert seen == ["kept", "secret é", str(sandbox.path)]
        assert "COLOUR" not in os.environ


@pytest.mark.parametrize("env", [["A=1"], {"A": 1}, {"A": None}, {"A=": "1"}, {"A": "\0"}, {1: ""}])
def test_serving_refuses_what_cannot_be_a_variable(env):
    with pytest.raises(ConfigError, match="as strings"), gsyncinvoke.serving("kit", env=env):
        pass
