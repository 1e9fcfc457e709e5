import contextlib
import os
import signal
import socket
import time
from unittest import mock

import psutil
import pytest
from harness import freeze, lines, wait_until

from gsyncinvoke import PoolBusy
from gsyncinvoke._caller.invoker import client_of
from gsyncinvoke._protocol import slots
from gsyncinvoke._worker import intake


def test_threads_are_served_in_order_of_arrival(shared, sandbox, gate, background):
    sync = shared(workers=1, kill_after=1000)
    calls = [background(sync.invoke().hold, gate.path)]
    gate.wait_for()
    for number in range(10):
        calls.append(background(sync.invoke().record, number))
        sandbox.wait_for_waiting(number + 1)
    gate.open()
    assert [call.result() for call in calls] == [None, *range(10)]
    assert lines(sandbox.path / "calls") == list(map(str, range(10)))


def test_processes_are_served_in_order_of_arrival(serve, caller, sandbox, gate, background):
    # A process that is slow to take its turn is passed over. Here none is to count as slow.
    sync = serve(workers=1)
    sync.invoke().apply(lambda _: mock.patch.object(intake, "_TURN_TIMEOUT", 1000).start() and None)
    held = background(sync.invoke(60).hold, gate.path)
    gate.wait_for()
    callers = []
    for number in range(4):
        callers.append(caller("record_and_pass_nobody_over", number))
        sandbox.wait_for_waiting(number + 1)
    gate.open()
    assert [held.result(), *(each.wait() for each in callers)] == [None, 0, 0, 0, 0]
    assert lines(sandbox.path / "calls") == ["0", "1", "2", "3"]


def test_a_call_that_never_got_a_worker_never_runs(shared, sandbox, gate, background):
    sync = shared(workers=1, kill_after=1000)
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
    def late(action, *args):
        """It has spent half of its budget of 2,000 s."""
        return sync._caller.call((action, None, args, {}), 2000, time.monotonic() - 1000)

    sync = serve(workers=1)
    sync.invoke().sleep(0.01)
    # The run is on record, and stands for one that took as long as the late calls have left.
    runs = client_of(sync)._queue.run_times["sleep"]
    assert runs.pop() >= 0.01
    runs.append(1000)
    background(sync.invoke(60).hold, gate.path)
    gate.wait_for()
    hopeless = [background(late, "sleep", 0) for _ in range(3)]
    sandbox.wait_for_waiting(3)
    hopeful = background(sync.invoke(2000).sleep, 0, "ran")
    sandbox.wait_for_waiting(4)
    gate.open()
    for call in hopeless:
        with pytest.raises(PoolBusy, match="too few for 'sleep'"):
            call.result()
    assert hopeful.result() == "ran"
    # With an idle worker, even a hopeless call is started.
    assert late("sleep", 0, "ran") == "ran"


@pytest.mark.parametrize("how", ["kill", "timeout"])
def test_a_cancelled_caller_disturbs_nobody(shared, caller, sandbox, how):
    shared(workers=1, kill_after=1000)
    assert caller("cancel_at_each_stage", how).wait() == 0
    assert len(lines(sandbox.path / "finished")) == 1
    assert lines(sandbox.path / "calls") == []


STAGES = ["inside the lock", "having claimed", "before its reply"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("stage", STAGES)
def test_a_caller_that_dies_or_freezes_holds_no_slot(shared, caller, sandbox, stage, number):
    sync = shared(workers=1, kill_after=1000)
    other = caller("strike_at", stage, int(number))
    wait_until(lambda: lines(sandbox.path / "struck"))
    assert [sync.invoke().echo(n) for n in range(20)] == list(range(20))
    if number == signal.SIGSTOP:
        wait_until(lambda: other.signal(signal.SIGCONT) or other.popen.poll() is not None)
        assert other.wait() == 0
        assert lines(sandbox.path / "calls") == ["x"]


@pytest.mark.parametrize("strike", [freeze, lambda pid: os.kill(pid, signal.SIGKILL)])
def test_a_dead_or_frozen_waiter_is_passed_over(shared, caller, sandbox, gate, background, strike):
    sync = shared(workers=1, kill_after=1000)
    background(sync.invoke(60).hold, gate.path)
    gate.wait_for()
    other = caller("record", 1)
    sandbox.wait_for_waiting(1)
    strike(other.pid)
    behind = background(lambda: [sync.invoke().echo(n) for n in range(20)])
    gate.open()
    assert behind.result() == list(range(20))
    other.signal(signal.SIGCONT)
    assert other.wait() == (0 if strike is freeze else -signal.SIGKILL)


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1\r\n\r\n", b"gsi3\x01\x00", b"gsi3" + bytes(45)])
def test_garbage_or_half_a_frame_holds_no_worker_up(shared, junk):
    sync = shared(workers=1, kill_after=1000)
    address, pid = client_of(sync).runtime.worker(0, 0), sync.worker_info()[0].pid
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(30)
        sock.connect(address)
        sock.sendall(junk)
        assert sync.invoke().echo(1) == 1
        assert sock.recv(1) == b""
    assert sync.invoke().identity()["pid"] == pid


def test_with_no_waiting_allowed_a_lost_claim_is_still_taken_back(serve):
    sync = serve(workers=1, max_waiting=0, max_memory=2**40)
    assert [sync.invoke().echo(n) for n in range(200)] == list(range(200))
    assert slots.claim(client_of(sync).table, 0)

    def answers():
        with contextlib.suppress(PoolBusy):
            return sync.invoke().echo(True)

    wait_until(answers)


def test_an_interrupt_that_looks_like_a_lost_connection_sends_nothing_again(
    shared, caller, sandbox, gate
):
    shared(workers=1, kill_after=1000)
    assert caller("interrupt_as_a_lost_connection").wait() == 0
    assert (len(gate.arrivals()), lines(sandbox.path / "calls")) == (1, ["next"])


def test_a_worker_outlives_a_call_whose_caller_has_gone_before_it_is_read(shared, caller):
    sync = shared(workers=1, kill_after=1000)
    freeze(worker := sync.invoke().identity()["pid"])
    assert caller("give_up_after_sending").wait() == 0
    os.kill(worker, signal.SIGCONT)
    assert sync.invoke().identity()["pid"] == worker


def test_a_caller_frozen_after_its_claim_does_not_wait_behind_a_busy_worker(
    serve, caller, sandbox, gate, background
):
    sync = serve(workers=1)
    other = caller("strike_at", "having claimed", int(signal.SIGSTOP))
    wait_until(lambda: psutil.Process(other.pid).status() == psutil.STATUS_STOPPED)
    held = background(sync.invoke(1000).hold, gate.path, 1)
    gate.wait_for()
    assert sandbox.cli("scale", "Kit", 2, "--temp-dir", sandbox.temp).returncode == 0
    other.signal(signal.SIGCONT)
    assert (other.wait(), held.done()) == (0, False)
    gate.open()
    assert (held.result(), sync.invoke().echo(2)) == (1, 2)
    assert lines(sandbox.path / "calls") == ["x"]


def test_a_call_whose_claim_was_taken_back_does_not_wait_behind_another(
    serve, sandbox, gate, background
):
    def has_sent():
        return slots.stalled_claim(table, 0, 1.0) and not sandbox.waiting()

    sync = serve(workers=1, kill_after=1000)
    table, worker = client_of(sync).table, sync.invoke().identity()["pid"]
    freeze(worker)
    calls = []
    for _ in range(2):
        # In the worker's place, which takes the claim back just before it sees the frame.
        slots.WorkerSlot(table, 0).free()
        calls.append(background(sync.invoke(60).hold, gate.path, 1))
        wait_until(has_sent)
    with client_of(sync)._queue.mutex:
        os.kill(worker, signal.SIGCONT)
    gate.wait_for()
    sandbox.wait_for_waiting(1)
    gate.open()
    assert [call.result() for call in calls] == [1, 1]
    assert len(gate.arrivals()) == 2


@pytest.mark.parametrize("program", ["first_calls", "threads_that_end"])
def test_greenlets_and_threads_of_a_patched_process(shared, caller, program):
    shared(workers=1, kill_after=1000)
    assert caller(program, module="patched").wait() == 0
