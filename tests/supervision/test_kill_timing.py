"""When a child is killed and started again, on a clock that the test moves."""

import signal
import subprocess
from types import SimpleNamespace

import pytest
from harness import is_alive

from gsyncinvoke import ConfigError
from gsyncinvoke._core.settings import Settings
from gsyncinvoke._os.children import Child, SupervisedChild
from gsyncinvoke._protocol import slots
from gsyncinvoke._protocol.table import Table
from gsyncinvoke._supervisor.probe import Probe
from gsyncinvoke._supervisor.slot import Slot
from gsyncinvoke._supervisor.spec import Spec

READY = b'\0["ready", true]\n'
STACK = (b'  File "shop.py", line 3 in slow\n', b'  File "<string>", line 1 in <module>\n')


@pytest.fixture
def child():
    """A real process that answers nothing. The test puts its words in its inbox."""
    command = ["sh", "-c", "trap '' USR2; echo; exec sleep 600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        child = Child(process.pid)
        child.born = 0.0
        yield child
        process.kill()


@pytest.fixture
def children(child):
    return SimpleNamespace(forker=lambda *_, **__: None, start=lambda _: child)


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_stuck_workers_stack_is_awaited_for_a_second(children, child, tmp_path, caplog, is_whole):
    table = Table(str(tmp_path / "table"), create=True)
    config = SimpleNamespace(settings=Settings("shop"), factory=None, label=str)
    slot = Slot(table, 0, children, lambda *_: (config, None))

    def is_killed_at(now):
        slot.step(now, wanted=True, may_start=True, quiet=False)
        return child.killed

    assert not is_killed_at(0.0)
    child.inbox.feed(READY)
    worker = slots.WorkerSlot(table, 0)
    worker.begin(worker.free(), 1.0, 10.0)
    assert not any(map(is_killed_at, (9.9, 10.0, 10.1)))
    child.inbox.feed(STACK[0])
    assert not is_killed_at(10.8)
    child.inbox.feed(STACK[1] if is_whole else b"")
    assert is_killed_at(10.9) is is_whole
    assert is_killed_at(11.0)
    assert "line 3 in slow" in caplog.text


def test_a_slow_imports_stack_is_awaited(children, child):
    probe = Probe(Spec(["shop"]), children)
    child.inbox.feed(b'\0["bound", 10]\n')
    assert probe.result(9.9) is probe.result(10.1) is None
    child.inbox.feed(STACK[0])
    assert probe.result(10.9) is None
    child.inbox.feed(STACK[1])
    with pytest.raises(ConfigError, match=r"(?s)took over 10 s.*shop\.py"):
        probe.result(10.9)


@pytest.mark.parametrize("reason", ["is stopped by a signal", "has not stopped in time"])
def test_a_frozen_or_slow_child_is_killed_when_its_time_is_up(children, child, caplog, reason):
    supervised = SupervisedChild(children, longest_freeze=4.0)
    supervised.start("title", print, 0.0)
    if "signal" in reason:
        child.frozen_since = 1.0
    else:
        supervised.stop(by=5.0)
    assert supervised.enforce(4.9) == 5.0
    assert is_alive(child.pid)
    supervised.enforce(5.0)
    assert child.killed
    assert reason in caplog.text
    child.exit_code = -signal.SIGKILL
    assert (supervised.collect(6.0), supervised.collect(6.0)) == (child, None)
    assert supervised.not_before == 6.1
