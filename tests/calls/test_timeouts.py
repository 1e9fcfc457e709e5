import contextlib
import os
import signal
import socket
import subprocess
import time
import traceback
from collections import Counter

import pytest
import tools
from harness import is_alive, lines, wait_for_death, wait_until
from tools import BRIEF

from gsyncinvoke import InvokeTimeout, Status, WorkerLost


def sleep_past_a_real_budget(sync):
    """With the shortest budget in which this machine begins the call."""
    for budget in (0.1, 0.5, BRIEF):
        with pytest.raises(InvokeTimeout) as caught:
            sync.invoke(budget).sleep(1000)
        if caught.value.may_have_run:
            return caught.value
    raise AssertionError("the call never began")


def test_a_timeout_shows_where_the_call_was(shared, wide_margin):
    error = sleep_past_a_real_budget(shared(workers=1, kill_after=1000))
    assert isinstance(error, TimeoutError)
    assert error.status is Status.TIMEOUT
    assert "sleep" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]


@pytest.mark.parametrize(
    ("mode", "same_process", "same_driver"),
    [("reset", True, False), ("restart", False, False), ("keep", True, True)],
)
def test_after_timeout(serve, sandbox, mode, same_process, same_driver):
    sync = serve(workers=1, after_timeout=mode, kill_after=1000)
    before = sync.invoke().identity()
    with pytest.raises(InvokeTimeout):
        sync.invoke().time_out()
    after = sync.invoke().identity()
    assert (before["pid"] == after["pid"]) is same_process
    assert (before["driver"] == after["driver"]) is same_driver
    assert lines(sandbox.path / "stops") == ([] if same_driver else [before["driver"]])


def test_a_late_reply_reaches_nobody(serve, gate, impatient):
    def late(_):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        tools.expire()
        tools.wait_at("gate")
        return "late"

    sync = serve(workers=1, kill_after=100, after_timeout="keep")
    impatient()
    with pytest.raises(InvokeTimeout):
        sync.invoke().apply(late)
    assert sync.worker_info()[0].state == "busy"
    gate.open()
    assert [sync.invoke().echo(token) for token in range(100)] == list(range(100))
    assert sync.worker_info()[0].timeouts == 1


def test_run_times_across_the_deadline_have_one_outcome_each(serve):
    sync = serve(workers=1, after_timeout="keep", kill_after=1000)
    budget, outcomes = 0.02, Counter()
    # The budget hunts for the run time, so that the two keep crossing on a machine of any speed.
    while min(outcomes["value"], outcomes["timeout"]) < 50:
        step = outcomes.total() + 1
        assert step < 2000, outcomes
        try:
            assert sync.invoke(budget).sleep(0.02, step) == step
            outcomes["value"] += 1
            budget /= 1.01
        except InvokeTimeout:
            outcomes["timeout"] += 1
            budget *= 1.01
        assert sync.invoke().sleep(0.002, -step) == -step
    assert sync.worker_info()[0].restarts == 0


def _loop_under(kind):
    def loop(_):
        while True:
            with contextlib.suppress(kind):
                tools.expire()
                time.sleep(1000)

    return loop


def _defeat(how):
    def defeated(_):
        tools.expire(0.2)
        how()
        time.sleep(1000)

    return defeated


@pytest.mark.parametrize(
    ("method", "is_killed"),
    [
        (_loop_under(Exception), False),
        (_loop_under(BaseException), True),
        (_defeat(tools.hold_the_gil), True),
        (_defeat(lambda: signal.signal(signal.SIGALRM, signal.SIG_IGN)), True),
        (_defeat(lambda: signal.alarm(0)), True),
        (_defeat(lambda: signal.setitimer(signal.ITIMER_REAL, 0.001)), False),
    ],
)
def test_the_deadline_holds_whatever_the_method_does(serve, method, is_killed):
    sync = serve(workers=1, kill_after=0.5 if is_killed else 1000)
    for _ in range(2):
        pid = sync.invoke().identity()["pid"]
        # Only the worker's deadline is brought forward, so the caller outlasts the kill.
        with pytest.raises(WorkerLost if is_killed else InvokeTimeout):
            sync.invoke(1000).apply(method)
        assert (sync.invoke().identity()["pid"] != pid) is is_killed
    assert is_alive(pid) is not is_killed
    assert sync.worker_info()[0].timeouts == 2


def test_a_call_cannot_disarm_the_next_ones_alarm(shared, wide_margin):
    def disarm(_):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])

    sync = shared(workers=1, kill_after=1000)
    sync.invoke().apply(disarm)
    sleep_past_a_real_budget(sync)
    assert sync.invoke().echo(1) == 1


def test_a_swallowed_alarm_is_still_a_timeout(shared):
    def swallow(_):
        with contextlib.suppress(BaseException):
            tools.time_out()
        return "fine"

    with pytest.raises(InvokeTimeout):
        shared(workers=1, kill_after=1000).invoke().apply(swallow)


def test_the_next_call_does_not_read_an_interrupted_answer(shared, sandbox, background):
    address = str(sandbox.path / "vendor")

    def ask(question):
        def method(driver):
            if not hasattr(driver, "sock"):
                driver.sock = socket.socket(socket.AF_UNIX)
                driver.sock.connect(address)
            driver.sock.sendall(question)
            if question == b"first":
                tools.expire()
            return driver.sock.recv(100)

        return method

    sync = shared(workers=1, kill_after=1000)
    with socket.create_server(address, family=socket.AF_UNIX) as vendor:
        with pytest.raises(InvokeTimeout):
            sync.invoke().apply(ask(b"first"))
        with vendor.accept()[0] as first, contextlib.suppress(BrokenPipeError):
            first.sendall(first.recv(100))
        call = background(sync.invoke().apply, ask(b"second"))
        with vendor.accept()[0] as second:
            second.sendall(second.recv(100))
        assert call.result() == b"second"


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("mode", ["reset", "restart"])
def test_no_descendant_outlives_a_timeout(serve, sandbox, is_killed, mode):
    def spawn(_):
        tools.note("pids", subprocess.Popen(["sh", "-c", "sleep 600"]).pid)
        tools.note("pids", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        subprocess.run(["sh", "-c", 'sleep 600 & echo $! >> "$SANDBOX/pids"'])
        if is_killed:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        tools.time_out()

    sync = serve(workers=1, kill_after=0.2 if is_killed else 1000, after_timeout=mode)
    with pytest.raises(WorkerLost if is_killed else InvokeTimeout):
        sync.invoke(1000).apply(spawn)
    pids = list(map(int, lines(sandbox.path / "pids")))
    assert len(pids) == 3
    wait_for_death(*pids)


@pytest.mark.parametrize("delay", [0, 1])
def test_a_reset_spares_what_an_earlier_call_started(serve, prelude, delay):
    # As on a busy machine, where a forked worker waits for its first turn.
    prelude(f"import os, time\nos.register_at_fork(after_in_child=lambda: time.sleep({delay}))")
    sync = serve(workers=1, kill_after=1000)
    helper = sync.invoke().apply(lambda _: subprocess.Popen(["sleep", "600"]).pid)
    sync.invoke().sleep(0.1)
    with pytest.raises(InvokeTimeout):
        sync.invoke().time_out()
    sync.invoke().echo(1)
    assert is_alive(helper)


def test_a_stuck_worker_delays_no_other_call(serve, background, impatient):
    sync = serve(kill_after=1000)
    impatient()
    stuck = background(sync.invoke().hang, "gate")
    assert isinstance(stuck.exception(), InvokeTimeout)
    assert [sync.invoke().echo(n) for n in range(50)] == list(range(50))
    (busy,) = wait_until(lambda: [each for each in sync.worker_info() if each.state == "busy"])
    assert busy.action == "hang"
    os.kill(busy.pid, signal.SIGKILL)


def test_an_alarm_on_a_line_with_no_number_resets_the_driver(serve):
    def spin(_):
        tools.expire(0.02)
        for number in range(10**10):
            if number % 2:  # noqa: SIM102
                if number < 0:
                    print(number)

    sync = serve(workers=1, kill_after=1000)
    for _ in range(5):
        with pytest.raises(InvokeTimeout):
            sync.invoke().apply(spin)
        sync.invoke().echo(1)
    assert sync.worker_info()[0].restarts == 0
