"""The call as a state machine: events in, and what to wait for out."""

import sys
import time

import pytest

from gsyncinvoke import InvokeTimeout, WorkerLost
from gsyncinvoke._caller.call import MARGIN, Call, CallStage
from gsyncinvoke._core.settings import Settings
from gsyncinvoke._protocol import frames
from gsyncinvoke._protocol.codec import NOTHING
from gsyncinvoke._protocol.slots import ExitRecord

TICKET = 7


def make_call(queue_timeout=None):
    return Call(Settings("Users"), "find", True, NOTHING, None, 100.0, 5.0, queue_timeout)


def sent_call():
    call = make_call()
    call.sent(TICKET, 4321, call.deadline)
    return call


def reply(kind, flags=0, ticket=TICKET):
    return frames.REPLIES.unpack(frames.reply_header(0, kind, ticket, flags, 0))


def test_an_unsent_call_waits_until_its_deadline():
    call = make_call()
    call.time_passed(104.9)
    assert (call.stage, call.wake_at) == (CallStage.UNSENT, 105.0)
    call.time_passed(105.0)
    assert call.stage is CallStage.TOO_LATE


def test_with_a_queue_timeout_the_budget_starts_at_the_send(shared):
    assert make_call(queue_timeout=60).wake_at == 160.0
    shared(workers=1).invoke().echo(0)
    remaining = ("apply", None, (lambda driver: driver.request.remaining(),), {})
    caller = sys.modules["kit"].sync._caller
    assert 400 < caller.call(remaining, 500, time.monotonic() - 1000, queue_timeout=2000) < 500


def test_a_call_that_comes_back_unstarted_keeps_to_its_queue_timeout():
    call = make_call(queue_timeout=1)
    call.sent(TICKET, 4321, 105.0)
    call.received(reply(frames.STALE))
    assert (call.stage, call.wake_at) == (CallStage.UNSENT, 101.0)


def test_a_sent_call_waits_a_margin_longer_for_the_workers_own_answer():
    call = sent_call()
    call.time_passed(105.0)
    assert (call.stage, call.wake_at) == (CallStage.SENT, 105.0 + MARGIN)
    call.time_passed(105.0 + MARGIN)
    assert (type(call.error), call.error.may_have_run) == (InvokeTimeout, True)


@pytest.mark.parametrize(
    ("frame", "stage"),
    [
        (reply(frames.VALUE), CallStage.ANSWERED),
        (reply(frames.FAILURE), CallStage.ANSWERED),
        (reply(frames.STREAM, frames.PINNED), CallStage.HELD),
        (reply(frames.STALE), CallStage.UNSENT),
        (reply(frames.EXPIRED), CallStage.TOO_LATE),
        (reply(frames.VALUE, ticket=TICKET + 1), CallStage.FAILED),
        (reply(frames.STALE, ticket=TICKET - 1), CallStage.FAILED),
    ],
)
def test_what_a_frame_leads_to(frame, stage):
    call = sent_call()
    call.received(frame)
    assert call.stage is stage


def test_a_lost_connection_is_retried_only_on_proof_that_the_call_never_began():
    call = sent_call()
    call.disconnected(102.0, TICKET - 1)
    assert (call.stage, call.wake_at) == (CallStage.UNSENT, 105.0)

    for last_started, stage in ((TICKET - 1, CallStage.UNSENT), (TICKET, CallStage.FAILED)):
        call = sent_call()
        call.disconnected(102.0, TICKET + 5)
        assert call.stage is CallStage.DISCONNECTED
        call.exit_recorded(ExitRecord(-11, last_started))
        assert call.stage is stage
    assert (type(call.error), call.error.pid, call.error.exit_code) == (WorkerLost, 4321, -11)


@pytest.mark.parametrize(("lost_at", "given_up_at"), [(101.0, 102.0), (104.5, 105.0)])
def test_the_wait_for_an_exit_record_has_a_bound(lost_at, given_up_at):
    call = sent_call()
    call.disconnected(lost_at, TICKET)
    while call.stage is CallStage.DISCONNECTED:
        call.time_passed(now := call.wake_at)
    assert now == pytest.approx(given_up_at, abs=0.003)
    assert (type(call.error), call.error.exit_code) == (WorkerLost, None)


def test_a_worker_that_is_killed_after_the_deadline_is_a_timeout():
    call = sent_call()
    call.disconnected(105.01, TICKET)
    assert type(call.error) is InvokeTimeout
