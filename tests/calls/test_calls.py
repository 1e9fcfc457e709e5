import contextlib
import inspect
import os
import signal
import sqlite3
import sys

import flask
import numpy
import psutil
import pytest
from harness import freeze, lines, need, shared_buffers, wait_until

import gsyncinvoke
from gsyncinvoke import (
    ActionNotFound,
    ConfigError,
    MessageTooLarge,
    PoolUnavailable,
    SerializationError,
    SyncInvoker,
)


def test_a_method_runs_in_another_process(shared):
    sync = shared()
    assert sync.invoke().echo(value={"a": [1, None]}) == {"a": [1, None]}
    assert sync.invoke().echo(None) is None
    identity = sync.invoke().identity()
    assert sync.worker_info()[identity["index"]].pid == identity["pid"] != os.getpid()


def test_idle_workers_take_turns(serve):
    sync = serve(workers=3)
    assert {sync.invoke().identity()["index"] for _ in range(200)} == {0, 1, 2}


def test_connections_are_kept(shared):
    sync = shared(workers=1, kill_after=1000)
    sync.invoke().echo(0)
    before = psutil.Process().net_connections("unix")
    for number in range(100):
        sync.invoke().echo(number)
    assert psutil.Process().net_connections("unix") == before


@pytest.mark.parametrize("size", [0, 48 * 1024 - 40, 48 * 1024, 2**20, 20 * 2**20])
def test_messages_of_any_size_arrive_whole(shared, size):
    sync = shared(workers=1, kill_after=1000)
    for data in (os.urandom(size), os.urandom(size // 2), bytearray(os.urandom(size))):
        assert sync.invoke().echo(data) == data


def test_a_large_array_is_the_callers_own(shared):
    sync = shared(workers=1, kill_after=1000)
    array = numpy.arange(2**18).reshape(512, 512)
    copies = [sync.invoke().echo(each) for each in (array, array.T, array[::2], array * 2)]
    copies[0][0, 0] = 0
    for copy, original in zip(copies, (array, array.T, array[::2], array * 2), strict=True):
        assert numpy.array_equal(copy, original)


def test_only_public_methods_can_be_called(shared, sandbox):
    proxy = shared().invoke()
    assert (proxy.static(), proxy.of_class(), proxy.cached()) == ("static", "Kit", "cached")
    hooks = [name for name in vars(gsyncinvoke.Driver) if not name.startswith("_")]
    for name in [
        "missing",
        "_private",
        "attribute",
        "opener",
        "a_property",
        "request",
        "mro",
        *hooks,
    ]:
        with pytest.raises(ActionNotFound, match=name):
            getattr(proxy, name)()
    assert lines(sandbox.path / "calls") == []
    assert [name for name in dir(proxy) if not name.startswith("_")] == []


def test_an_async_function_is_refused(shared):
    async def later():
        pass

    with pytest.raises(ConfigError, match="plain def"):
        shared().offload(later)()


def test_closures_travel(shared):
    sync, x = shared(), 20
    assert sync.offload(lambda y: x + y)(22) == 42
    assert sync.offload(os.getpid, timeout=5)() in [worker.pid for worker in sync.worker_info()]


def test_offload_keeps_the_signature():
    def thumbnail(png: bytes, size=3) -> bytes:
        """Smaller."""

    offloaded = SyncInvoker().offload(timeout=5)(thumbnail)
    assert inspect.signature(offloaded) == inspect.signature(thumbnail)
    assert (offloaded.__name__, offloaded.__doc__) == ("thumbnail", "Smaller.")


def test_a_decorated_function_keeps_its_module_globals(serve):
    serve()
    kit = sys.modules["kit"]
    connections = {kit.connect_once() for _ in range(100)}
    assert len(connections) == len({pid for pid, _ in connections}) == 2
    assert kit.connections == []
    outer_pid, inner_pid = kit.outer()
    assert outer_pid == inner_pid


def test_a_driver_cannot_call_its_own_pool(shared):
    with pytest.raises(ConfigError, match="its own pool"):
        shared().invoke().apply(lambda _: sys.modules["kit"].sync.invoke().echo(1))


def test_pools_can_call_each_other_and_take_a_factory(serve, sandbox):
    sandbox.write(
        "several.py",
        """
from gsyncinvoke import Driver
from gsyncinvoke import SyncInvoker
class Adder(Driver):
    def __init__(self, step):
        self.step = step
    def add(self, number):
        return number + self.step
class Front(Driver):
    def ask(self):
        return back.invoke().add(1)
back = SyncInvoker(lambda: Adder(10), workers=1)
sync = SyncInvoker(Front, workers=1)
""",
    )
    assert serve("several").invoke().ask() == 11
    assert sorted(pool["name"] for pool in sandbox.pools()) == ["Front", "default"]
    with pytest.raises(PoolUnavailable, match="this server has 'default', 'Front'"):
        SyncInvoker(name="other").offload(int)()


def test_what_cannot_travel_is_named(shared):
    sync = shared(workers=1, kill_after=1000)
    before = sync.worker_info()[0].calls
    with (
        flask.Flask("test").test_request_context(),
        pytest.raises(SerializationError, match=r"flask\.wrappers\.Request"),
    ):
        sync.invoke().echo({"request": flask.request})
    assert sync.worker_info()[0].calls == before
    with pytest.raises(SerializationError, match=r"sqlite3\.Cursor"):
        sync.invoke().apply(lambda _: [sqlite3.connect(":memory:").cursor()])


def test_an_argument_is_copied_when_the_call_is_made(shared, sandbox, gate, background):
    sync = shared(workers=1, kill_after=1000)
    background(sync.invoke(60).hold, gate.path)
    gate.wait_for()
    data, array = bytearray(2**20), numpy.zeros(2**18)
    call = background(sync.invoke(60).echo, (data, array))
    sandbox.wait_for_waiting(1)
    # A reading of the queue, which waits until the call has been put in it.
    with pytest.raises(gsyncinvoke.PoolBusy):
        sync.invoke(0.001).echo(0)
    data[:], array[:] = b"changed", 1
    gate.open()
    assert (call.result()[0], call.result()[1].any()) == (bytes(2**20), False)


def test_an_argument_that_is_sent_again_is_still_the_original(serve, background):
    sync = serve(workers=1, kill_after=1000)
    freeze(pid := sync.invoke().identity()["pid"])
    data = bytearray(2**20)
    call = background(sync.invoke(60).echo, data)

    def can_resize():
        with contextlib.suppress(BufferError):
            data.append(1)
            return True

    wait_until(lambda: shared_buffers(os.getpid()) and can_resize())
    data[:] = b"changed"
    os.kill(pid, signal.SIGKILL)
    assert call.result() == bytes(2**20)


def test_a_crashed_call_is_not_run_again_when_its_pid_is_reused(sandbox):
    need(os.geteuid() == 0, "needs root, for a PID namespace")
    namespace = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
    result = sandbox.run(
        *namespace, sys.executable, "-m", "reused_pid", env={"POOL": '{"workers": 1}'}
    )
    assert result.stdout == "WorkerLost\n", result.stderr
    assert len(lines(sandbox.path / "calls")) == 1


def test_a_message_over_the_limit_gives_both_sizes(serve):
    sync = serve(workers=1, max_message_size=5000)
    with pytest.raises(MessageTooLarge, match=r"call to 'echo' takes 60\d\d bytes.* 5000 bytes"):
        sync.invoke().echo(bytes(6000))
    with pytest.raises(MessageTooLarge, match=r"result of 'apply' takes 60\d\d bytes.* 5000 bytes"):
        sync.invoke().apply(lambda _: bytes(6000))
    assert sync.worker_info()[0].calls == 1


def test_worker_info_follows_a_call(shared, gate, background):
    sync = shared(workers=1, kill_after=1000)
    calls = sync.worker_info()[0].calls
    call = background(sync.invoke().hold, gate.path)
    (pid,) = gate.wait_for()
    (busy,) = sync.worker_info()
    assert (busy.pid, busy.state, busy.is_available, busy.action) == (pid, "busy", False, "hold")
    gate.open()
    call.result()
    (idle,) = sync.worker_info()
    assert (idle.state, idle.is_available, idle.action) == ("idle", True, None)
    assert idle.calls == calls + 1


def test_calls_fail_clearly_before_and_after_serving(sandbox):
    from kit import sync

    for _ in range(2):
        with pytest.raises(PoolUnavailable, match=r"-c python:gsyncinvoke\.conf"):
            sync.invoke().echo(1)
        with gsyncinvoke.serving("kit"):
            assert sync.invoke().echo(1) == 1
        assert sandbox.leftovers() == []
    assert len(lines(sandbox.path / "stops")) == 4


def test_a_forked_caller_has_its_own_connections(shared, sandbox):
    script = """
import multiprocessing, gsyncinvoke
from kit import sync
def echo_all(name):
    return all(sync.invoke().echo((name, n)) == (name, n) for n in range(300))
with gsyncinvoke.serving("kit"):
    assert echo_all("parent")
    with multiprocessing.get_context("fork").Pool(3) as pool:
        assert all(pool.map(echo_all, "abc"))
    assert echo_all("parent")
"""
    result = sandbox.run(sys.executable, "-c", script)
    assert result.returncode == 0, result.stderr


def test_a_process_forked_by_a_driver_never_answers(shared):
    sync = shared(workers=1, kill_after=1000)
    assert (
        sync.invoke().apply(lambda _: os.waitpid(pid, 0)[1] if (pid := os.fork()) else "child") == 0
    )
    assert sync.invoke().echo(1) == 1


def test_a_refusal_quotes_little_of_a_huge_value(serve_inline):
    class Talkative:
        def __reduce__(self):
            raise ValueError(huge)

    sync, huge = serve_inline(), "x" * 10**6
    for refused in (
        lambda: sync.invoke(huge),
        lambda: sync.offload(huge.encode()),
        lambda: SyncInvoker(workers=[huge] * 1000),
        lambda: SyncInvoker(name=huge + "\n"),
        lambda: getattr(sync.invoke(), huge)(),
        lambda: sync.invoke().echo(Talkative()),
    ):
        with pytest.raises((gsyncinvoke.Error, TypeError)) as caught:
            refused()
        assert len(str(caught.value)) < 2000


def test_a_breakpoint_in_a_worker_says_what_to_do(shared):
    with pytest.raises(ConfigError, match="no terminal for a debugger"):
        shared().invoke().apply(lambda _: breakpoint())
