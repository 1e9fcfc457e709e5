"""Each test runs in real workers and under `inline`, which must behave alike."""

import pytest
from harness import lines, wait_until

from gsyncinvoke import ActionNotFound, InvokeError, InvokeTimeout, Status, WorkerLost


@pytest.fixture
def sync(shared_or_inline):
    return shared_or_inline("hooked")


@pytest.fixture
def hooks(sandbox):
    return lambda: lines(sandbox.path / "hooks")


def test_hooks_surround_a_call(sync, hooks):
    assert sync.invoke().work(plan={}) == "worked"
    assert hooks() == ["on_request", "work", "after_request"]


def test_hooks_surround_an_offloaded_function(sync, hooks):
    def fail(plan):
        raise KeyError("x")

    reply = sync.offload(fail)(plan={"on_exception": "answer"})
    assert reply == ("InvokeError", Status.CALLBACK, "KeyError('x')")
    assert hooks() == ["on_request", "on_exception", "after_request"]


def test_on_request_can_refuse(sync, hooks):
    with pytest.raises(KeyError, match="on_request"):
        sync.invoke().work(plan={"on_request": "raise"})
    assert hooks() == ["on_request", "on_exception", "after_request"]


@pytest.mark.parametrize("hook", ["on_exception", "after_request"])
def test_a_hooks_own_exception_is_the_reply(sync, hook):
    with pytest.raises(KeyError, match=hook):
        sync.invoke().work(plan={"work": "raise", hook: "raise"})
    assert sync.invoke().work(plan={}) == "worked"


def test_re_raising_the_wrapper_gives_the_original(sync):
    with pytest.raises(KeyError, match="work"):
        sync.invoke().work(plan={"work": "raise"})


def test_an_invoke_error_is_not_wrapped(sync):
    assert sync.invoke().refuse(plan={"on_exception": "answer"}) == (
        "InvokeError",
        Status.TIMEOUT,
        "None",
    )
    with pytest.raises(InvokeError, match="refused") as caught:
        sync.invoke().refuse(plan={})
    assert caught.value.status is Status.TIMEOUT


def test_action_not_found_can_answer(sync):
    assert sync.invoke().anything(plan={"action_not_found": "answer"}) == "anything"
    with pytest.raises(ActionNotFound):
        sync.invoke().anything()


def test_the_request_describes_the_call(sync):
    *call, remaining = sync.invoke(500).describe(1, two=2)
    assert call == ["describe", (1,), {"two": 2}]
    assert 400 < remaining < 500


def test_hooks_surround_a_whole_stream(sync, hooks):
    rows = sync.invoke().rows(plan={"work": "raise", "on_exception": "answer"})
    assert (next(rows), hooks()) == (1, ["on_request"])
    assert list(rows) == [("InvokeError", Status.CALLBACK, "KeyError('work')")]
    assert hooks() == ["on_request", "work", "on_exception", "after_request"]


def test_on_exception_can_answer_a_timeout(serve):
    sync = serve("hooked", kill_after=1000)
    reply = sync.invoke().work(plan={"work": "hang", "on_exception": "answer"})
    assert reply == ("InvokeTimeout", Status.TIMEOUT, "None")


@pytest.mark.parametrize(
    ("plan", "is_killed"),
    [
        ({"on_request": "hang"}, False),
        ({"after_request": "hang"}, True),
        ({"work": "raise", "on_exception": "hang"}, False),
        ({"work": "hang", "on_exception": "hang"}, True),
        ({"work": "hang", "after_request": "hang"}, True),
    ],
)
def test_a_hanging_hook_is_a_timeout(serve, plan, is_killed):
    sync = serve("hooked", kill_after=0.3 if is_killed else 1000)
    # Only the worker's deadline is brought forward, so the caller outlasts the kill.
    with pytest.raises(WorkerLost if is_killed else InvokeTimeout):
        sync.invoke(1000).work(plan=plan)
    assert sync.invoke().work(plan={}) == "worked"
    wait_until(lambda: sync.worker_info()[0].timeouts == 1)
