"""Callers that wait for one batched method are served by one run, and each gets its own answer."""

import asyncio
import functools
import os
import signal
import sys
import threading
import time

import numpy
import pytest
import tools
from harness import freeze, lines, wait_until
from tools import BRIEF

from gsyncinvoke import (
    ConfigError,
    Driver,
    InvokeTimeout,
    MessageTooLarge,
    SerializationError,
    SyncInvoker,
    WorkerLost,
    batched,
)
from gsyncinvoke._caller.invoker import client_of
from gsyncinvoke._protocol import slots
from gsyncinvoke.testing import inline


@pytest.fixture
def sizes(sandbox):
    return lambda: list(map(int, lines(sandbox.path / "batches")))


@pytest.fixture
def queue_up(sandbox, gate, background):
    """Makes the calls wait in this order behind a held worker, and then frees the worker."""

    def run(sync, *calls):
        background(sync.invoke(60).hold, gate.path)
        gate.wait_for()
        futures = []
        for call in calls:
            futures.append(background(*call))
            sandbox.wait_for_waiting(len(futures))
        gate.open()
        return futures

    return run


def test_a_lone_call_runs_at_once_wherever_it_is_made(shared):
    def check(sync):
        assert (sync.invoke().each(1), sync.invoke().each(inputs=[2])) == (1, [2])
        assert sync.invoke().double(numpy.arange(3)).tolist() == [0, 2, 4]
        assert sync.broadcast().each("b") == ["b"]
        with sync.session() as session:
            assert session.each("s") == "s"
        with pytest.raises(KeyError):
            sync.invoke().each(KeyError())
        with pytest.raises(TypeError, match="exactly one input"):
            sync.invoke().each(1, 2)

    check(sync := shared("batching", kill_after=1000))
    with inline(sync):
        check(sync)
    assert sys.modules["batching"].Model().each("direct") == "direct"


def test_waiting_calls_form_batches_and_others_keep_their_place(serve, sandbox, queue_up, sizes):
    def count_batches(_):
        return len(path.read_text().split())

    path = sandbox.path / "batches"
    proxy = (sync := serve("batching")).invoke(60)
    calls = [(proxy.each, number) for number in range(9)]
    calls.insert(5, (proxy.apply, count_batches))
    results = [each.result() for each in queue_up(sync, *calls)]
    assert (results, sizes()) == ([0, 1, 2, 3, 4, 2, 5, 6, 7, 8], [4, 4, 1])
    assert sync.worker_info()[0].calls == 11


def test_what_cannot_travel_fails_only_its_own_caller(serve, queue_up, sizes):
    class Fragile:
        def __reduce__(self):
            return int, ("x",)

    each = (sync := serve("batching", max_message_size=50_000)).invoke(60).each
    inputs = [Fragile(), lambda: threading.Lock(), lambda: Fragile(), 1]
    inputs += [
        lambda: bytes(60_000),
        lambda: tools.Frozen(7),
        lambda: bytes(40_000),
        lambda: bytes(40_000),
    ]
    futures = queue_up(sync, *[(each, value) for value in inputs])
    assert [type(each.exception() or each.result()) for each in futures] == [
        *(SerializationError, SerializationError, SerializationError, int),
        *(MessageTooLarge, tools.Frozen, bytes, bytes),
    ]
    assert [each.exception().may_have_run for each in futures[:3]] == [False, True, True]
    assert sizes() == [3, 4]


def test_a_batch_keeps_within_the_message_limit(serve, queue_up, sizes):
    each = (sync := serve("batching", max_message_size=250_000)).invoke(60).each
    inputs = [bytes([number]) * 100_000 for number in range(3)]
    assert [each.result() for each in queue_up(sync, *[(each, x) for x in inputs])] == inputs
    assert sizes() == [2, 1]


@pytest.mark.parametrize(
    ("action", "first", "error"),
    [
        ("drop_one", 0, ConfigError),
        ("endless", 0, ConfigError),
        ("each", lambda: 1 / 0, ZeroDivisionError),
        ("each", tools.time_out, InvokeTimeout),
        ("each", tools.segfault, WorkerLost),
    ],
)
def test_a_run_that_fails_fails_each_of_its_callers(shared, queue_up, action, first, error):
    method = getattr((sync := shared("batching", kill_after=1000)).invoke(1000), action)
    errors = [each.exception() for each in queue_up(sync, *[(method, x) for x in (first, 1, 2)])]
    assert [type(each) for each in errors] == [error] * 3
    assert len(set(map(id, errors))) == 3
    assert sync.invoke().each(1) == 1


def test_a_batch_that_never_started_is_sent_again(serve, background, sizes):
    sync = serve("batching", kill_after=1000)
    freeze(pid := sync.invoke().identity()["pid"])
    futures = [background(sync.invoke(1000).patient, number) for number in range(3)]
    wait_until(lambda: slots.stalled_claim(client_of(sync).table, 0, 1.0))
    os.kill(pid, signal.SIGKILL)
    assert ([each.result() for each in futures], sum(sizes())) == ([0, 1, 2], 3)


def test_the_others_are_answered_when_the_reader_gives_up(serve, sandbox, gate, sizes):
    async def main():
        first = asyncio.create_task(sync.ainvoke(1000).patient(lambda: tools.wait_at("gate")))
        hasty = asyncio.create_task(sync.ainvoke(BRIEF).patient(1))
        last = asyncio.create_task(sync.ainvoke(1000).patient(2))
        await asyncio.to_thread(gate.wait_for)
        first.cancel()
        with pytest.raises(InvokeTimeout):
            await hasty
        gate.open()
        return await last

    sync = serve("batching", cancel_abandoned=True)
    sync.invoke().echo(0)
    assert (asyncio.run(main()), sizes(), sync.worker_info()[0].timeouts) == (2, [3], 0)


def test_a_stalled_event_loop_holds_up_no_other_caller(shared, sandbox, gate, background):
    async def main():
        stalled = asyncio.create_task(sync.ainvoke(60).each("stalled"))
        await asyncio.to_thread(sandbox.wait_for_waiting, 1)
        other = background(sync.invoke(60).each, "other")
        sandbox.wait_for_waiting(2)
        gate.open()
        return other.result(), await stalled

    sync = shared("batching", kill_after=1000)
    background(sync.invoke(60).hold, gate.path)
    gate.wait_for()
    assert asyncio.run(main()) == ("other", "stalled")


def test_no_caller_gets_the_results_of_the_whole_batch(serve):
    def wrap(method):
        return functools.wraps(method)(lambda *args: str(method(*args)))

    class Wrapped(Driver):
        each = wrap(batched(4)(lambda self, inputs: inputs))

    with pytest.raises(ConfigError, match="Put @batched first"), inline(SyncInvoker(Wrapped)):
        pass
    sync = serve("batching")
    sync.invoke().apply(lambda driver: setattr(driver, "each", wrap(driver.each)))
    with pytest.raises(ConfigError, match="replaced or wrapped"):
        sync.invoke().each(1)


def test_max_wait_fills_a_batch_and_holds_up_no_other_call(shared, sandbox, sizes):
    async def main():
        filling = [asyncio.create_task(sync.ainvoke(1000).patient(n)) for n in range(2)]
        assert await sync.ainvoke().echo("other") == "other"
        assert (sizes(), sandbox.waiting()) == ([], 0)
        return await asyncio.gather(*filling, sync.ainvoke(1000).patient(2))

    sync = shared("batching", kill_after=1000)
    assert (asyncio.run(main()), sizes()) == ([0, 1, 2], [3])
    # A call waits for at most half of its budget.
    late = ("patient", None, ("alone",), {}), 2000, time.monotonic() - 999.9
    assert sync._caller.call(*late) == "alone"


@pytest.mark.parametrize(
    ("decorate", "words"),
    [
        (lambda: batched(Driver.on_request), "needs a size"),
        (lambda: batched(0), "max_size is 0"),
        (lambda: batched(2, -1), "max_wait is -1"),
        (lambda: batched(2)(lambda self, texts, language: []), "takes one list"),
    ],
)
def test_a_bad_use_is_named(decorate, words):
    with pytest.raises(ConfigError, match=words):
        decorate()
