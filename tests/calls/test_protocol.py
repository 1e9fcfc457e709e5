"""Framing, slot states and policies, without a process."""

import os
import pickle
import random
import socket
import tempfile
from collections import Counter
from itertools import pairwise

import pytest
from gsyncinvoke._caller.dice import Dice
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gsyncinvoke._os.control_socket import Inbox
from gsyncinvoke._os.supervised import Backoff
from gsyncinvoke._protocol import codec, frames
from gsyncinvoke._protocol.table import State, Table
from gsyncinvoke._supervisor.pool import first_call_limit

times = st.floats(allow_nan=False)
headers = st.tuples(st.integers(1, 8), st.integers(0, 1023), st.integers(0, 2**62), times, times)
near_the_limit = st.integers(frames.INLINE_LIMIT - 50, frames.INLINE_LIMIT + 50).map(bytes)


def cut(data, points):
    edges = sorted({0, len(data), *(point % len(data) for point in points)})
    return [data[a:b] for a, b in pairwise(edges)]


@pytest.fixture(scope="module")
def channels():
    ends = socket.socketpair()
    yield (pair := [frames.Channel(end, tempfile.gettempdir()) for end in ends])
    for channel in pair:
        channel.close()


@given(headers, st.binary() | near_the_limit | st.lists(st.text()), st.booleans())
def test_a_message_arrives_as_it_was_sent(channels, header, value, backwards):
    sender, receiver = channels[::-1] if backwards else channels
    sender.send(sender.pack(*header, codec.encode_result(value, 2**20, "test")))
    *received, body = receiver.receive()
    assert (tuple(received), receiver.load(body)) == (header, value)


@given(headers, st.binary(), st.lists(st.integers(0), max_size=5))
def test_a_frame_is_whole_only_with_its_last_piece(channels, header, value, points):
    sender, receiver = channels
    results = []
    for piece in cut(sender.pack(*header, codec.encode_result(value, 2**20, "test")), points):
        sender.sock.send(piece)
        results.append(receiver.receive())
    assert not any(results[:-1])
    assert pickle.loads(results[-1][-1]) == value


@given(headers, st.binary(min_size=1))
def test_garbage_before_or_after_a_frame_is_refused(channels, header, junk):
    frame = channels[0].pack(*header, frames.NOTHING)
    for data in (b"!" + junk + frame, frame + junk):
        with pytest.raises(frames.BadFrame):
            frames.parse(data)


def test_the_portable_spool(sandbox, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    sender, receiver = (frames.Channel(end, str(sandbox.temp)) for end in socket.socketpair())
    sender.send(
        sender.pack(frames.CALL, 0, 0, 0, 0, codec.encode_result(bytes(2**20), 2**21, "test"))
    )
    assert receiver.load(receiver.receive()[-1]) == bytes(2**20)
    assert list(sandbox.temp.iterdir()) == []
    sender.close()
    receiver.close()


@given(st.lists(st.integers(0), max_size=5))
def test_messages_and_traces_are_told_apart(points):
    inbox = Inbox()
    for piece in cut(b'one\n\0["ready", true]\ntwo\n\0["failed", "a\\nb"]\n', points):
        inbox.feed(piece)
    assert (inbox.messages, inbox.take_trace()) == ({"ready": True, "failed": "a\nb"}, "one\ntwo")


ROWS = st.integers(0, 2)


class Slots(RuleBasedStateMachine):
    """Callers, workers and the supervisor in any order. A claim is good until its row moves on."""

    def __init__(self):
        super().__init__()
        with tempfile.TemporaryDirectory() as directory:
            self.table = Table(f"{directory}/table", create=True)
        self.states = [State.EMPTY] * 3
        self.good = {}
        self.made = []

    def _move(self, row, state):
        self.states[row] = state
        self.good.pop(row, None)

    def _free_rows(self):
        return {row for row, state in enumerate(self.states) if state == State.IDLE} - set(
            self.good
        )

    @rule(row=ROWS)
    def become_free(self, row):
        self.table.free(row)
        self._move(row, State.IDLE)

    @rule(row=ROWS)
    def die(self, row):
        self.table.bury(row, -9)
        self._move(row, State.EMPTY)

    @rule(row=ROWS)
    def revoke(self, row):
        self.table.revoke(row)
        self.good.pop(row, None)

    @rule(start=ROWS)
    def claim(self, start):
        free, claim = self._free_rows(), self.table.claim(start)
        assert (claim is not None) == bool(free)
        if claim:
            assert claim[0] in free
            assert claim not in self.made
            self.good[claim[0]] = claim[1]
            self.made.append(claim)

    @precondition(lambda self: self.made)
    @rule(data=st.data())
    def deliver(self, data):
        row, ticket = data.draw(st.sampled_from(self.made))
        if self.states[row] == State.IDLE:
            began = self.table.begin(row, ticket, 0.0, 1.0)
            assert began == (self.good.get(row) == ticket)
            if began:
                self._move(row, State.BUSY)

    @invariant()
    def the_table_agrees(self):
        assert list(self.table.state[:3]) == self.states
        assert self.table.find_free() == min(self._free_rows(), default=-1)


TestSlots = Slots.TestCase


def test_backoff_doubles_to_a_limit_and_work_resets_it():
    backoff = Backoff()
    pauses = [backoff.after_death(started=False, worked=False, lived=0) for _ in range(8)]
    assert pauses == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5.0, 5.0]
    assert backoff.after_death(started=True, worked=True, lived=0) == 0


def test_first_workers_leave_at_even_intervals():
    assert [first_call_limit(100, row, 4) for row in range(4)] == [100, 75, 50, 25]
    assert {first_call_limit(1, row, 256) for row in range(256)} == {1}


@pytest.mark.parametrize("size", [1, 8, 9, 256])
def test_every_row_gets_its_share_of_the_calls(size):
    dice = Dice()
    dice._random = random.Random(1).random
    counts = Counter(dice.roll(size) for _ in range(size * 1000))
    assert set(counts) == set(range(size))
    assert 500 < min(counts.values()) <= max(counts.values()) < 1500
