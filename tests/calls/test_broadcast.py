"""One run on every worker."""

import os
import signal
import threading
import time

import psutil
import pytest
import tools
from harness import lines, wait_until

from gsyncinvoke import ConfigError, PoolBusy, WorkerLost


def index(driver):
    tools.note("calls", driver.worker.index)
    return driver.worker.index


def test_each_worker_runs_it_once(serve, sandbox):
    sync = serve(workers=4)
    assert sync.broadcast().apply(index) == [0, 1, 2, 3]
    assert sorted(lines(sandbox.path / "calls")) == ["0", "1", "2", "3"]
    assert sync.broadcast().echo(bytearray(2**20)) == [bytes(2**20)] * 4
    with pytest.raises(ConfigError, match="is a generator"):
        sync.broadcast().count(3)


def test_it_waits_for_a_busy_worker_in_order_and_holds_up_no_other(
    shared, sandbox, gate, background
):
    sync = shared()
    held = background(sync.invoke(60).hold, gate.path)
    gate.wait_for()
    results = background(sync.broadcast(60).apply, index)
    wait_until(lambda: lines(sandbox.path / "calls"))
    assert [sync.invoke().echo(n) for n in range(20)] == list(range(20))
    gate.open()
    assert (results.result(), held.result()) == ([0, 1], None)


def test_it_gets_its_turn_under_full_load(shared, background):
    def load():
        while not stop.is_set():
            sync.invoke(60).sleep(0.002)

    sync, stop = shared(), threading.Event()
    loads = [background(load) for _ in range(8)]
    try:
        both = [background(sync.broadcast(60).apply, index) for _ in range(10)]
        assert [each.result() for each in both] == [[0, 1]] * 10
    finally:
        stop.set()
    assert [each.result() for each in loads] == [None] * 8


@pytest.mark.parametrize(
    ("fault", "error"), [(lambda: 1 / 0, ZeroDivisionError), (tools.segfault, WorkerLost)]
)
def test_the_first_error_is_raised_after_all_have_ended(serve, sandbox, fault, error):
    def method(driver):
        if driver.worker.index == 0:
            tools.note("failed", "")
            fault()
        while not tools.exists("failed"):
            time.sleep(0.005)
        tools.note("finished", driver.worker.index)
        raise KeyError

    with pytest.raises(error):
        serve(workers=3).broadcast(60).apply(method)
    assert sorted(lines(sandbox.path / "finished")) == ["1", "2"]


def test_a_worker_that_stays_busy_never_runs_it(shared, sandbox, gate, background):
    sync = shared(workers=1, kill_after=1000)
    background(sync.invoke(60).hold, gate.path)
    gate.wait_for()
    with pytest.raises(PoolBusy) as caught:
        sync.broadcast(0.05).record("late")
    gate.open()
    assert (caught.value.may_have_run, sync.invoke().record("next")) == (False, "next")
    assert lines(sandbox.path / "calls") == ["next"]


def test_a_worker_that_is_starting_is_awaited(serve, sandbox, gate):
    sync = serve()
    sandbox.write("slow-start", "")
    os.kill(sync.worker_info()[0].pid, signal.SIGKILL)
    gate.wait_for()
    with pytest.raises(PoolBusy) as caught:
        sync.broadcast(tools.BRIEF).apply(index)
    assert (caught.value.may_have_run, lines(sandbox.path / "calls")) == (True, ["1"])


def test_a_worker_that_cannot_start_is_left_out(serve, sandbox):
    sync = serve()
    broken = sandbox.write("broken", "")
    os.kill(sync.worker_info()[0].pid, signal.SIGKILL)
    wait_until(lambda: len(lines(sandbox.path / "starts")) > 2)
    assert sync.broadcast(60).apply(index) == [1]
    broken.unlink()


def test_a_worker_outlives_any_number_that_gave_up(serve, gate, background):
    sync = serve(workers=1)
    held = background(sync.invoke(60).hold, gate.path)
    (pid,) = gate.wait_for()
    for _ in range(600):
        with pytest.raises(PoolBusy):
            sync.broadcast(1e-4).echo(0)
    before = psutil.Process().num_fds()
    last = background(sync.broadcast(60).identity)
    wait_until(lambda: psutil.Process().num_fds() > before)
    gate.open()
    assert (held.result(), last.result()[0]["pid"]) == (None, pid)
