"""Callers in an event loop share the queue, the deadlines and the errors of all others."""

import asyncio
import inspect
import threading

import pytest
import tools
from harness import lines

from gsyncinvoke import ConfigError, InvokeTimeout, PoolBusy, WorkerLost


@pytest.fixture
def sync(shared_or_inline):
    return shared_or_inline(workers=1, kill_after=1000)


async def until(blocking_wait, *args):
    return await asyncio.to_thread(blocking_wait, *args)


def test_calls_functions_streams_and_sessions(sync, sandbox):
    def numbers():
        yield from (1, 2)

    async def main():
        assert await sync.ainvoke().echo(bytes(2**20)) == bytes(2**20)
        assert await asyncio.create_task(sync.ainvoke().echo(value=1)) == 1
        assert await asyncio.gather(*map(sync.ainvoke().echo, range(20))) == list(range(20))
        with pytest.raises(ZeroDivisionError):
            await sync.ainvoke().apply(lambda _: 1 / 0)
        assert await sync.ainvoke().apply(lambda _: asyncio.run(asyncio.sleep(0, 1))) == 1
        assert inspect.iscoroutinefunction(add := sync.aoffload(timeout=30)(lambda a, b: a + b))
        assert await add(1, b=2) == 3
        assert [n async for n in sync.aoffload(numbers)()] == [1, 2]
        assert [n async for n in await sync.ainvoke().count(3)] == [0, 1, 2]
        async for _ in sync.ainvoke().count(1000):
            break
        with pytest.raises(ConfigError, match="use `await`"):
            [n async for n in sync.ainvoke().echo([1])]
        async with sync.asession() as session:
            assert await session.identity() == await session.identity()
            assert [await session.echo(n) async for n in session.count(2)] == [0, 1]

    asyncio.run(main())
    assert lines(sandbox.path / "closed") == ["3", "1000", "2"]


def test_errors_are_the_same(shared):
    async def main():
        for action, error in (("time_out", InvokeTimeout), ("crash", WorkerLost)):
            with pytest.raises(error):
                await getattr(sync.ainvoke(1000), action)()

    sync = shared(workers=1, kill_after=1000)
    asyncio.run(main())


def test_tasks_and_threads_wait_in_one_order_with_no_thread_for_a_call(
    shared, sandbox, gate, background
):
    async def main():
        held = asyncio.create_task(sync.ainvoke(60).hold(gate.path))
        await until(gate.wait_for)
        with pytest.raises(PoolBusy):
            await sync.ainvoke(0.01).record("late")
        threads = threading.active_count()
        calls = [asyncio.create_task(sync.ainvoke(60).record(n)) for n in range(40)]
        await until(sandbox.wait_for_waiting, 40)
        assert threading.active_count() <= threads + 1
        in_a_thread = background(sync.invoke(60).record, 40)
        await until(sandbox.wait_for_waiting, 41)
        calls.append(asyncio.create_task(sync.ainvoke(60).record(41)))
        await until(sandbox.wait_for_waiting, 42)
        gate.open()
        await asyncio.gather(held, *calls, asyncio.wrap_future(in_a_thread))

    sync = shared(workers=1, kill_after=1000)
    asyncio.run(main())
    assert lines(sandbox.path / "calls") == list(map(str, range(42)))


def test_a_call_that_is_cancelled_while_it_waits_never_runs(shared, sandbox, gate, background):
    async def main():
        cancelled = asyncio.create_task(sync.ainvoke(60).record("cancelled"))
        await until(sandbox.wait_for_waiting, 1)
        cancelled.cancel()
        # The loop does not run, so the task has yet to hear of it when the worker becomes free.
        gate.open()
        held.result()
        assert sync.invoke().record("next") == "next"
        with pytest.raises(asyncio.CancelledError):
            await cancelled

    sync = shared(workers=1, kill_after=1000)
    held = background(sync.invoke(60).hold, gate.path)
    gate.wait_for()
    asyncio.run(main())
    assert lines(sandbox.path / "calls") == ["next"]


def test_a_cancelled_task_ends_its_session_and_its_abandoned_call(serve, gate):
    async def transfer():
        async with sync.asession(1000) as db:
            await db.add(-10)
            await db.apply(lambda _: tools.wait_at("gate"))

    async def main():
        task = asyncio.create_task(transfer())
        await until(gate.wait_for)
        task.cancel()
        return await sync.ainvoke(60).entries()

    sync = serve("bank", cancel_abandoned=True, kill_after=1000)
    assert asyncio.run(main()) == []


def test_one_loop_after_another_can_wait(shared):
    async def main():
        return await asyncio.gather(*(sync.ainvoke(60).sleep(0.001, n) for n in range(5)))

    sync = shared(workers=1, kill_after=1000)
    assert [asyncio.run(main()) for _ in range(5)] == [list(range(5))] * 5
