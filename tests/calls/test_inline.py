import inspect
import os
import sys
import threading
from unittest import mock

import pytest
from harness import Server, lines

from gsyncinvoke import ConfigError, PoolUnavailable, SerializationError, SyncInvoker
from gsyncinvoke.testing import inline


@pytest.fixture
def kit(sandbox):
    import kit

    return kit


def test_calls_run_here_between_the_start_and_stop_hooks(kit, sandbox):
    with inline(kit.sync):
        identity = kit.sync.invoke().identity()
        assert identity["pid"] == kit.sync.worker_info()[0].pid == os.getpid()
        assert kit.outer() == (os.getpid(), os.getpid())
        with mock.patch.object(kit.Kit, "echo", return_value="mocked"):
            assert kit.sync.invoke().echo(1) == "mocked"
    assert lines(sandbox.path / "stops") == [identity["driver"]]
    with pytest.raises(PoolUnavailable):
        kit.sync.invoke().echo(1)


def test_what_would_fail_in_a_worker_fails_here(kit):
    with inline(kit.sync):
        rows = [1]
        assert kit.sync.invoke().echo(rows) is not rows
        with pytest.raises(SerializationError, match="lock"):
            kit.sync.invoke().echo(threading.Lock())
        with pytest.raises(ConfigError, match="its own pool"):
            kit.sync.invoke().apply(lambda _: kit.sync.invoke().echo(1))


def test_a_call_can_be_made_while_a_stream_is_open(kit):
    with inline(kit.sync):
        assert [kit.sync.invoke().echo(n) for n in kit.sync.invoke().count(3)] == [0, 1, 2]


FALL_BACK = """
import os, threading, gsyncinvoke, tools
from falling_back import getpid, sync

def in_a_thread(function):
    results = []
    (thread := threading.Thread(target=lambda: results.append(function()))).start()
    thread.join()
    return results[0]

assert getpid() == sync.invoke().pid() == in_a_thread(sync.invoke().pid) == os.getpid()
assert list(in_a_thread(sync.invoke().count)) == [0, 1]
with gsyncinvoke.serving("falling_back"):
    print(sync.invoke().pid())
assert sync.invoke().pid() == os.getpid()
if (child := os.fork()) == 0:
    raise SystemExit(sync.invoke().pid() != os.getpid())
assert os.waitpid(child, 0)[1] == 0
print(os.getpid(), child)
"""


def test_a_process_falls_back_only_while_it_has_no_pool(sandbox):
    result = sandbox.run(sys.executable, "-c", FALL_BACK)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    worker, script, child = result.stdout.split()
    # One driver for each thread and each process, and each is stopped once.
    for hook in ("starts", "stops"):
        assert sorted(lines(sandbox.path / hook)) == sorted([worker, child, *[script] * 3])


def test_a_gunicorn_worker_never_falls_back(sandbox):
    server = Server(sandbox, lambda fd: ("gunicorn", "-b", f"fd://{fd}", "falling_back:app"))
    assert server.get("/ping").body == b"PoolUnavailable"


def test_common_mistakes_say_what_to_do(kit):
    with pytest.raises(PoolUnavailable, match=r"(?s)fallback='inline'.*connect\(\).*inline\(pool"):
        kit.sync.invoke().echo(1)
    for mistake in (lambda: kit.sync.echo(1), lambda: kit.sync.invoke.echo(1)):
        with pytest.raises(AttributeError, match=r"pool\.invoke\(\)\.echo\(\.\.\.\)"):
            mistake()
    with pytest.raises(ConfigError, match=r"fallback is True\. Set it to 'inline'"):
        SyncInvoker(fallback=True)


def test_invoke_can_still_be_inspected_and_mocked(kit):
    assert str(inspect.signature(kit.sync.invoke)).startswith("(timeout: float = 15.0)")
    for owner in (kit.sync, SyncInvoker):
        with mock.patch.object(owner, "invoke", autospec=True, return_value="mocked"):
            assert kit.sync.invoke(5) == "mocked"
