"""One worker for a block of calls."""

import contextlib
import os
import signal
import threading

import pytest
import tools
from harness import lines, wait_until
from tools import BRIEF

from gsyncinvoke import (
    ActionNotFound,
    ConfigError,
    InvokeError,
    InvokeTimeout,
    SerializationError,
    WorkerLost,
)


@pytest.fixture
def sync(serve_or_inline):
    return serve_or_inline("bank", after_timeout="keep")


@pytest.fixture
def hooks(sandbox):
    return lambda: lines(sandbox.path / "hooks")


def test_the_hooks_surround_the_block_once(sync, hooks):
    with sync.session() as db:
        before = db.identity()
        db.add(-10)
        db.add(amount=10)
        assert db.apply(lambda driver: driver.request.action) == "apply"
        db.commit()
    assert hooks() == ["on_request <session>", "after_request <session>"]
    assert (sync.invoke().entries(), sync.invoke().identity()) == ([-10, 10], before)


def test_an_error_in_one_call_does_not_end_the_session(sync, hooks):
    with sync.session() as db:
        db.add(-10)
        for error, call in (
            (ZeroDivisionError, lambda: db.apply(lambda _: 1 / 0)),
            (ActionNotFound, db.missing),
            (SerializationError, lambda: db.add(threading.Lock())),
            (SerializationError, lambda: db.apply(lambda _: threading.Lock())),
        ):
            with pytest.raises(error):
                call()
        assert db.apply(lambda _, data=bytes(2**20): data * 2) == bytes(2**21)
        assert db.entries() == [-10]
    assert hooks()[1:-1] == ["on_exception apply", "on_exception missing"]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_block_that_fails_leaves_no_transaction_open(sync, hooks, error):
    with pytest.raises(error), sync.session() as db:
        pid, driver = db.identity()
        db.add(-10)
        raise error
    assert sync.invoke().entries() == []
    assert hooks()[:3] == [
        f"{hook} <session>" for hook in ("on_request", "on_exception", "after_request")
    ]
    assert (sync.invoke().identity()[0], sync.invoke().identity()[1] == driver) == (pid, False)


def test_calls_can_be_made_while_a_stream_of_the_session_is_open(sync):
    with sync.session() as db:
        for amount in (1, 2):
            db.add(amount)
        for amount in db.each_entry():
            db.add(-amount)
        unfinished = db.each_entry()
        assert (next(unfinished), db.entries()) == (1, [1, 2, -1, -2])
    with pytest.raises(ConfigError, match="block has ended"):
        next(unfinished)


def test_misuse_is_refused_and_never_hangs(sync):
    with (block := sync.session()) as db:
        with pytest.raises(ConfigError, match="A second session"), sync.session():
            pass
        with pytest.raises(ConfigError, match="A broadcast"):
            sync.broadcast().entries()
        assert db.entries() == []
    with pytest.raises(ConfigError, match="block has ended"):
        db.entries()
    with pytest.raises(ConfigError, match="entered already"), block:
        pass
    assert sync.broadcast().entries() == [[]]


def test_on_request_can_refuse_a_session(sync, sandbox, hooks):
    sandbox.write("refuse", "")
    with pytest.raises(PermissionError), sync.session():
        raise AssertionError("the block must not run")
    assert hooks()[-1] == "after_request <session>"


def test_a_session_has_its_worker_to_itself(shared, sandbox, gate, background):
    sync = shared("bank")
    with sync.session(60) as db:
        db.add(-10)
        other = background(sync.invoke(60).entries)
        sandbox.wait_for_waiting(1)
        inside = background(db.apply, lambda _: tools.wait_at("gate"))
        gate.wait_for()
        assert sync.worker_info()[0].action == "apply"
        with pytest.raises(ConfigError, match="one at a time"):
            db.add(10)
        gate.open()
        inside.result()
        db.add(10)
        db.commit()
    assert other.result() == [-10, 10]


@pytest.mark.parametrize(
    ("fault", "error"),
    [(tools.time_out, InvokeTimeout), (tools.segfault, WorkerLost)],
)
def test_a_session_that_loses_its_worker_goes_to_no_other(serve, fault, error):
    sync = serve("bank", workers=2, after_timeout="keep", kill_after=1000)
    # Even a block that swallows every error must not end as if all were well.
    with pytest.raises(InvokeError, match="lost its worker") as left, sync.session(1000) as db:
        db.add(-10)
        with pytest.raises(error):
            db.apply(lambda _: fault())
        with pytest.raises(InvokeError, match="lost its worker") as refused:
            db.commit()
    assert (refused.value.may_have_run, left.value.may_have_run) == (False, True)
    assert sync.broadcast(60).commit() != []
    assert sync.invoke().entries() == []


def test_a_worker_that_dies_between_two_calls_fails_the_next(serve):
    sync = serve("bank", workers=2)
    with pytest.raises(WorkerLost, match="SIGKILL"), sync.session(1000) as db:
        os.kill(db.identity()[0], signal.SIGKILL)
        db.add(10)


def test_the_timeout_covers_the_time_between_calls(serve, hooks):
    sync = serve("bank", after_timeout="keep", kill_after=1000)
    with pytest.raises(InvokeTimeout, match="whole block"), sync.session(BRIEF) as db:
        db.add(-10)
        wait_until(lambda: "after_request <session>" in hooks())
        db.commit()
    assert sync.invoke().entries() == []


def test_a_session_whose_caller_dies_is_ended_at_once(shared, caller, gate):
    sync = shared(workers=1, kill_after=1000)
    before = sync.invoke().identity()
    other = caller("hold_a_session")
    gate.wait_for()
    other.signal(signal.SIGKILL)
    after = sync.invoke(60).identity()
    assert (after["pid"], after["driver"] == before["driver"]) == (before["pid"], False)


def test_scaling_down_lets_a_session_finish(serve, sandbox):
    sync = serve("bank", workers=2)
    with contextlib.ExitStack() as stack:
        while sync.worker_info()[1].state != "busy":
            stack.close()
            db = stack.enter_context(sync.session(100))
        db.add(-10)
        assert sandbox.cli("scale", "Bank", 1, "--temp-dir", sandbox.temp).returncode == 0
        db.add(10)
        db.commit()
    assert sync.invoke().entries() == [-10, 10]
