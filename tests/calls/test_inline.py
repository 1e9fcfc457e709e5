import os
import threading
from unittest import mock

import pytest
from harness import lines

from gsyncinvoke import ConfigError, PoolUnavailable, SerializationError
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
