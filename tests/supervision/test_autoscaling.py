"""max_workers and idle_timeout. The policy runs against a simulated pool, on a made-up clock."""

import os
import random
import signal

import psutil
import pytest
from harness import lines, wait_for_death, wait_until

from gsyncinvoke import PoolBusy
from gsyncinvoke._supervisor.pool import Autoscaler, Load


def simulate(phases, *, run=0.05, start=0.02, smallest=2, largest=64, idle_timeout=10.0):
    """Each phase is (seconds, calls a second). Returns each phase's (time, size, waiting)."""
    dice, step, now = random.Random(1), 0.001, 0.0
    scaler = Autoscaler(smallest, largest, idle_timeout, 0, now)
    ready_at, ends, waiting, history = [0.0] * smallest, [], 0, []
    for seconds, rate in phases:
        history.append([])
        for tick in range(round(seconds / step)):
            now += step
            waiting += dice.random() < rate * step
            ends = [end for end in ends if end > now]
            ready = sum(at <= now for at in ready_at)
            while waiting and len(ends) < ready:
                waiting -= 1
                ends.append(now + run)
            if now >= scaler.next_sample:
                scaler.observe(Load(ready, len(ends), waiting), now)
                ready_at = (ready_at + [now + start] * scaler.size)[: scaler.size]
                history[-1].append((tick * step, scaler.size, waiting))
    return history


def test_a_tenfold_step_is_met_within_a_second_and_given_back():
    # The heavy phase keeps 10 workers busy on average.
    _, heavy, light = simulate([(5, 20), (60, 200), (25, 2)])
    settled = [(size, waiting) for time, size, waiting in heavy if time >= 1]
    assert all(10 < size <= 30 and waiting < size for size, waiting in settled)
    sizes = [size for time, size, _ in heavy if time >= 12]
    assert max(sizes) - min(sizes) <= max(sizes) // 4
    assert [size for time, size, _ in light if time < 5][-1] > 10
    assert light[-1][1] == 2


def test_slow_starts_do_not_run_away_with_the_size():
    (heavy,) = simulate([(4, 100)], start=3.0)
    assert {size for time, size, _ in heavy if time < 3} == {2, 4}


def test_a_queue_that_passes_at_once_starts_no_worker():
    scaler = Autoscaler(2, 8, 60.0, 0, 0.0)
    for waiting in (0, 50, 0, 0, 50, 0, 100, 60, 20, 0):
        scaler.observe(Load(2, 2, waiting), scaler.next_sample)
    assert scaler.size == 2


@pytest.mark.parametrize("preload", [False, True])
def test_a_pool_grows_for_waiting_callers_and_shrinks_under_light_traffic(
    serve, sandbox, gate, background, preload
):
    sync = serve(workers=1, max_workers=5, idle_timeout=0.3, preload=preload)
    sync.invoke().echo(1)
    supervisor = psutil.Process(sandbox.pools()[0]["supervisor_pid"])
    descriptors = psutil.Process().num_fds(), supervisor.num_fds()
    calls = [background(sync.invoke(1000).hold, gate.path, number) for number in range(8)]
    grown = gate.wait_for(5)
    sandbox.wait_for_waiting(3)
    assert sandbox.pools()[0]["size"] == len(sync.worker_info()) == 5
    gate.open()
    assert [call.result() for call in calls] == list(range(8))

    def has_given_everything_back():
        assert sync.invoke().echo(1) == 1
        is_small = len(sandbox.processes("gsyncinvoke: worker")) == 1
        now = psutil.Process().num_fds(), supervisor.num_fds()
        return is_small and now[0] <= descriptors[0] and now[1] <= descriptors[1]

    wait_until(has_given_everything_back)
    assert len(lines(sandbox.path / "finished")) == 8
    assert len(lines(sandbox.path / "stops")) >= len(grown) - 1
    assert [worker.restarts for worker in sync.worker_info()] == [0]


def test_growing_and_shrinking_loses_and_repeats_no_call(serve, sandbox, background):
    sync = serve(workers=1, max_workers=6, idle_timeout=0.01, preload=True)
    made = 0

    def call(token):
        return sync.invoke(60).apply(lambda kit: kit.sleep(0.02, kit.record(token)))

    def burst():
        nonlocal made
        tokens = range(made, made := made + 30)
        assert [each.result() for each in [background(call, n) for n in tokens]] == list(tokens)
        return len(lines(sandbox.path / "stops")) >= 10

    wait_until(burst)
    assert sorted(map(int, lines(sandbox.path / "calls"))) == list(range(made))


def test_refused_callers_make_a_pool_grow(serve, gate, background):
    sync = serve(workers=1, max_workers=2, max_waiting=0)
    background(sync.invoke(1000).hold, gate.path)
    gate.wait_for()
    calls = []

    def is_served():
        calls.extend(background(sync.invoke().echo, 1) for _ in range(5))
        return any(call.exception() is None for call in calls)

    wait_until(is_served)
    assert isinstance(calls[0].exception(), PoolBusy)


def test_scale_sets_the_smallest_size_and_a_takeover_keeps_the_grown_one(
    serve, sandbox, gate, background
):
    sync = serve(workers=1, max_workers=3, idle_timeout=1000)
    calls = [background(sync.invoke(1000).hold, gate.path) for _ in range(3)]
    grown = gate.wait_for(3)
    gate.open()
    assert [call.result() for call in calls] == [None] * 3
    os.kill(sandbox.pools()[0]["supervisor_pid"], signal.SIGKILL)
    wait_for_death(*grown)
    wait_until(lambda: [each["restarts"] for each in sandbox.workers("idle")] == [1] * 3)
    for size in (2, 4):
        result = sandbox.cli("scale", "Kit", size, "--temp-dir", sandbox.temp)
        assert f"to {size} workers" in result.stdout
        wait_until(lambda size=size: len(sandbox.processes("gsyncinvoke: worker")) == size)
