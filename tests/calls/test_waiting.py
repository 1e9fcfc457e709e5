import contextlib
import os
import signal
import socket
import sys
import time

import pytest
from harness import freeze, lines, wait_until
from tools import BRIEF

from gsyncinvoke import PoolBusy


def test_threads_are_served_in_order_of_arrival(serve, sandbox, gate, background):
    sync = serve(workers=1)
    calls = [background(sync.invoke().hold, gate.path)]
    gate.wait_for()
    for number in range(10):
        calls.append(background(sync.invoke().record, number))
        sandbox.wait_for_waiting(number + 1)
    gate.open()
    assert [call.result() for call in calls] == [None, *range(10)]
    assert lines(sandbox.path / "calls") == list(map(str, range(10)))


def _caller(sandbox, code):
    (runtime,) = sandbox.temp.glob("gsyncinvoke.*")
    prelude = "import os, signal, gevent, tools\nfrom kit import sync\ngevent.get_hub()\n"
    env = {"GSYNCINVOKE_RUNTIME": str(runtime)}
    return sandbox.start(sys.executable, "-c", prelude + code, env=env)


def test_processes_are_served_in_order_of_arrival(serve, sandbox, gate, background):
    # A process that is slow to take its turn is passed over. Here none is to count as slow.
    sync = serve(workers=1)
    sync.invoke().apply(lambda _: setattr(sys.modules["gsyncinvoke._worker.serve"], "_GRACE", 1000))
    patient = "from gsyncinvoke._caller import call_queue\ncall_queue._TICK = 1000\n"
    held = background(sync.invoke(60).hold, gate.path)
    gate.wait_for()
    callers = []
    for number in range(4):
        callers.append(_caller(sandbox, f"{patient}sync.invoke(60).record({number})"))
        sandbox.wait_for_waiting(number + 1)
    gate.open()
    assert [held.result(), *(caller.wait() for caller in callers)] == [None, 0, 0, 0, 0]
    assert lines(sandbox.path / "calls") == ["0", "1", "2", "3"]


def test_a_call_that_never_got_a_worker_never_runs(serve, sandbox, gate, background):
    sync = serve(workers=1)
    held = background(sync.invoke().hold, gate.path)
    gate.wait_for()
    with pytest.raises(PoolBusy, match="safe to retry"):
        sync.invoke(0.1).record("late")
    gate.open()
    held.result()
    assert sync.invoke().record("next") == "next"
    assert lines(sandbox.path / "calls") == ["next"]


@pytest.mark.parametrize("limit", [0, 2])
def test_max_waiting(serve, sandbox, gate, background, limit):
    sync = serve(workers=1, max_waiting=limit)
    calls = [background(sync.invoke().hold, gate.path, 1) for _ in range(limit + 1)]
    gate.wait_for()
    sandbox.wait_for_waiting(limit)
    with pytest.raises(PoolBusy, match="max_waiting"):
        sync.invoke(1000).echo(1)
    gate.open()
    assert [call.result() for call in calls] == [1] * (limit + 1)


def test_under_a_backlog_no_call_starts_too_late_to_finish(serve, sandbox, gate, background):
    sync = serve(workers=1)
    sync.invoke().sleep(BRIEF)
    background(sync.invoke(60).hold, gate.path)
    gate.wait_for()
    hopeless = [background(sync.invoke(2 * BRIEF).sleep, BRIEF) for _ in range(3)]
    sandbox.wait_for_waiting(3)
    hopeful = background(sync.invoke(60).sleep, 0, "ran")
    sandbox.wait_for_waiting(4)
    time.sleep(BRIEF)  # Spends half of their budget.
    gate.open()
    for call in hopeless:
        with pytest.raises(PoolBusy, match="too few for 'sleep'"):
            call.result()
    assert hopeful.result() == "ran"
    # With an idle worker, even a hopeless call is started.
    assert sync.invoke(1.2 * BRIEF).sleep(0, "ran") == "ran"


CANCELLED = """
from gevent import Timeout
def cancel(call):
    greenlet = gevent.spawn(call)
    gevent.sleep(0)
    {how}
    assert isinstance(greenlet.exception or greenlet.value, (Timeout, gevent.GreenletExit))
gevent.get_hub().NOT_ERROR += (Timeout,)
proxy, big = sync.invoke(), os.urandom(20 * 2**20)
cancel(lambda: proxy.hold("gate", big))
cancel(lambda: proxy.record("waiting"))
tools.note("gate", "")
assert proxy.echo("next") == "next"
cancel(lambda: proxy.echo(big))
assert proxy.echo(big[::-1]) == big[::-1]
"""


@pytest.mark.parametrize("how", ["greenlet.kill()", "greenlet.kill(Timeout())"])
def test_a_cancelled_caller_disturbs_nobody(serve, sandbox, how):
    serve(workers=1)
    assert _caller(sandbox, CANCELLED.format(how=how)).wait() == 0
    assert len(lines(sandbox.path / "finished")) == 1
    assert lines(sandbox.path / "calls") == []


# Each stops the process at the worst instruction of that stage.
STAGES = {
    "inside the lock": """
from gsyncinvoke._protocol import table
def lockf(*args, real=table.lockf):
    real(*args)
    strike()
table.lockf = lockf
""",
    "having claimed": """
from gsyncinvoke._caller.connections import Connections
def take(*args, real=Connections.take):
    strike()
    return real(*args)
Connections.take = take
""",
    "before its reply": """
from gsyncinvoke._caller.client import Client
def receive(*args, real=Client._receive):
    strike()
    return real(*args)
Client._receive = receive
""",
}
STRIKE = """
def strike(once=[]):
    if not once:
        once.append(1)
        tools.note("struck", "")
        os.kill(os.getpid(), {number})
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("stage", STAGES)
def test_a_caller_that_dies_or_freezes_holds_no_slot(serve, sandbox, stage, number):
    sync = serve(workers=1)
    code = (
        STRIKE.format(number=number) + STAGES[stage] + "assert sync.invoke(60).record('x') == 'x'"
    )
    caller = _caller(sandbox, code)
    wait_until(lambda: lines(sandbox.path / "struck"))
    assert [sync.invoke().echo(n) for n in range(20)] == list(range(20))
    if number == signal.SIGSTOP:
        wait_until(lambda: caller.signal(signal.SIGCONT) or caller.popen.poll() is not None)
        assert caller.wait() == 0
        assert lines(sandbox.path / "calls") == ["x"]


@pytest.mark.parametrize("strike", [freeze, lambda pid: os.kill(pid, signal.SIGKILL)])
def test_a_dead_or_frozen_waiter_is_passed_over(serve, sandbox, gate, background, strike):
    sync = serve(workers=1)
    background(sync.invoke(60).hold, gate.path)
    gate.wait_for()
    caller = _caller(sandbox, "sync.invoke(60).echo(1)")
    sandbox.wait_for_waiting(1)
    strike(caller.pid)
    behind = background(lambda: [sync.invoke().echo(n) for n in range(20)])
    gate.open()
    assert behind.result() == list(range(20))
    caller.signal(signal.SIGCONT)
    assert caller.wait() == (0 if strike is freeze else -signal.SIGKILL)


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1\r\n\r\n", b"gsi1\x01\x00", b"gsi1" + bytes(35)])
def test_garbage_or_half_a_frame_holds_no_worker_up(serve, sandbox, junk):
    sync = serve(workers=1)
    (address,) = sandbox.temp.glob("*/0.w0")
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(30)
        sock.connect(str(address))
        sock.sendall(junk)
        assert sync.invoke().echo(1) == 1
        assert sock.recv(1) == b""
    assert sync.worker_info()[0].restarts == 0


def test_with_no_waiting_allowed_a_lost_claim_is_still_taken_back(serve):
    sync = serve(workers=1, max_waiting=0, max_memory=2**40)
    assert [sync.invoke().echo(n) for n in range(200)] == list(range(200))
    assert sync._transport.table.claim(0)

    def answers():
        with contextlib.suppress(PoolBusy):
            return sync.invoke().echo(True)

    wait_until(answers)


def test_an_interrupt_that_looks_like_a_lost_connection_sends_nothing_again(serve, sandbox):
    worker = serve(workers=1, kill_after=1000).worker_info()[0].pid
    code = f"""
sync.invoke().echo(0)
os.kill({worker}, signal.SIGSTOP)
try:
    with gevent.Timeout(0.05, ConnectionResetError()):
        sync.invoke().record("once")
except ConnectionResetError:
    os.kill({worker}, signal.SIGCONT)
    sync.invoke().record("next")
"""
    assert _caller(sandbox, code).wait() == 0
    assert lines(sandbox.path / "calls") in (["once", "next"], ["next"])


def test_a_worker_outlives_a_call_that_is_cancelled_after_a_claim_was_taken_back(serve, sandbox):
    sync = serve(workers=1, kill_after=1000)
    worker = sync.invoke().identity()["pid"]
    freeze(worker)
    sync._transport.table.revoke(0)
    code = "with gevent.Timeout(0.2, False):\n    sync.invoke(60).echo(1)"
    assert _caller(sandbox, code).wait() == 0
    os.kill(worker, signal.SIGCONT)
    assert sync.invoke().identity()["pid"] == worker


def test_a_call_whose_claim_was_taken_back_does_not_wait_behind_another(
    serve, sandbox, gate, background
):
    sync = serve(workers=1, kill_after=1000)
    sync.invoke().echo(0)
    table, worker = sync._transport.table, sync.worker_info()[0].pid
    freeze(worker)
    calls = []
    for _ in range(2):
        table.revoke(0)
        calls.append(background(sync.invoke().hold, gate.path, 1))
        wait_until(
            lambda: (
                len(sync._transport._line.connections._open) == len(calls) and table.find_free() < 0
            )
        )
    os.kill(worker, signal.SIGCONT)
    gate.wait_for()
    sandbox.wait_for_waiting(1)
    gate.open()
    assert [call.result() for call in calls] == [1, 1]
    assert len(gate.arrivals()) == 2
