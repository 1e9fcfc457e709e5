"""A worker exits as Python does."""

import gzip
import sys

import pytest
from harness import lines, wait_for_death

from gsyncinvoke import WorkerLost

SCRIPT = """
import gsyncinvoke, exiting
with gsyncinvoke.serving("exiting"):
    exiting.sync.invoke().leave_work()
"""


@pytest.mark.parametrize("occasion", ["stop", "max_calls"])
def test_files_threads_and_executors_are_finished(serve, sandbox, capfd, occasion):
    if occasion == "stop":
        log = sandbox.run(sys.executable, "-c", SCRIPT).stderr
    else:
        sync = serve("exiting", max_calls=1)
        (worker,) = sync.worker_info()
        sync.invoke().leave_work()
        wait_for_death(worker.pid)
        log = capfd.readouterr().err
    *work, last = lines(sandbox.path / "exit")
    assert (sorted(work), last) == (["process", "queued job", "running job", "thread"], "atexit")
    assert (lines(sandbox.path / "text"), lines(sandbox.path / "c")) == (["text"], ["from C"])
    assert gzip.decompress((sandbox.path / "zipped").read_bytes()) == b"zipped"
    assert list(sandbox.temp.glob("scratch*")) == []
    assert [line for line in log.splitlines() if "[INFO]" not in line] == []


def test_a_call_that_exits_is_not_held_up_by_a_thread(serve, sandbox):
    with pytest.raises(WorkerLost, match="code 4"):
        serve("exiting").invoke(1000).leave_an_endless_thread(then_exit=True)
    assert lines(sandbox.path / "text") == ["text"]
    assert lines(sandbox.path / "exit") == ["atexit"]


def test_the_log_blames_the_thread_that_holds_up_an_exit(serve, sandbox, capfd):
    sync = serve("exiting", max_calls=1)
    wait_for_death(sync.invoke().leave_an_endless_thread())
    log = capfd.readouterr().err
    assert "is stuck in its exit (a thread" in log
    assert "in never_ends" in log
    assert "stop hook" not in log
    assert lines(sandbox.path / "text") == ["text"]
