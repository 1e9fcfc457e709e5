"""Frames and small policies, without a process."""

import os
import pickle
import random
import socket
import tempfile
import tracemalloc
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gsyncinvoke import MessageTooLarge
from gsyncinvoke._caller.slot_picker import SlotPicker
from gsyncinvoke._os.control_socket import Inbox
from gsyncinvoke._os.supervised import Backoff
from gsyncinvoke._protocol import codec, frames
from gsyncinvoke._protocol.channel import Channel
from gsyncinvoke._supervisor.pool import first_call_limit

times = st.floats(allow_nan=False)
FIELDS = ("kind", "entry", "ticket", "deadline", "arrival", "action")
headers = st.tuples(
    st.integers(1, 5),
    st.integers(0, 1023),
    st.integers(0, 2**62),
    times,
    times,
    st.text(max_size=200).map(frames.action_name),
)
near_the_limit = st.integers(frames.INLINE_LIMIT - 50, frames.INLINE_LIMIT + 50).map(bytes)


def pack(channel, header, value):
    payload = codec.encode_result(value, 2**21, "test")
    return frames.request_header(*header[:-1], payload[1], header[-1]) + channel.stage(payload)


def cut(data, points):
    edges = sorted({0, len(data), *(point % len(data) for point in points)})
    return [data[a:b] for a, b in pairwise(edges)]


@pytest.fixture(scope="module")
def channels():
    ends = socket.socketpair()
    yield (pair := [Channel(end, tempfile.gettempdir()) for end in ends])
    for channel in pair:
        channel.close()


@settings(max_examples=40)
@given(headers, st.binary() | near_the_limit | st.lists(st.text()), st.booleans())
def test_a_message_arrives_as_it_was_sent(channels, header, value, backwards):
    sender, receiver = channels[::-1] if backwards else channels
    sender.send(pack(sender, header, value))
    frame = receiver.receive()
    assert (tuple(getattr(frame, name) for name in FIELDS), receiver.load(frame)) == (header, value)


@given(headers, st.binary(), st.lists(st.integers(0), max_size=5))
def test_a_frame_is_whole_only_with_its_last_piece(channels, header, value, points):
    sender, receiver = channels
    results = []
    for piece in cut(pack(sender, header, value), points):
        sender.sock.send(piece)
        results.append(receiver.receive())
    assert not any(results[:-1])
    assert pickle.loads(results[-1].body) == value


@given(headers, st.binary(min_size=1))
def test_garbage_before_or_after_a_frame_is_refused(channels, header, junk):
    frame = pack(channels[0], header, None)
    for data in (b"!" + junk + frame, frame + junk):
        with pytest.raises(frames.BadFrame):
            frames.parse(data)


sizes = st.sampled_from([0, 1, 2, 3, 4, 5, 9, 2**16 - 9, 2**16 - 1, 2**16, 2**16 + 1])
# Data that ends as the header of a huge string does.
look_alikes = st.builds(lambda size: bytes(size) + b"X\xff\xff\xff\x7f", sizes)
parts = st.none() | look_alikes | look_alikes.map(bytearray) | sizes.map(lambda size: "x" * size)


@given(st.lists(parts, max_size=5))
def test_the_limit_refuses_exactly_what_is_over_it(value):
    pieces, size = codec.encode_result(value, 2**30, "test")
    assert (pickle.loads(b"".join(pieces)), sum(map(len, pieces))) == (value, size)
    assert codec.encode_result(value, size, "test")[1] == size
    with pytest.raises(MessageTooLarge):
        codec.encode_result(value, size - 1, "test")


@pytest.mark.parametrize(
    "make",
    [
        lambda: "x" * 2**26,
        lambda: "é" * 2**26,
        lambda: [{"text": "é" * 2**26}],
        lambda: {"page": SimpleNamespace(text="x" * 2**26)},
        lambda: [bytes(2**26)],
        lambda: [bytes([n % 256]) * 2**10 for n in range(2**16)],
    ],
)
def test_refusing_stops_at_the_limit(make):
    value = make()
    tracemalloc.start()
    try:
        with pytest.raises(MessageTooLarge):
            codec.encode_call(("echo", None, (), {"value": value}, ()), 2**20)
        with pytest.raises(MessageTooLarge):
            codec.encode_result(value, 2**20, "echo")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_the_portable_shared_buffer(sandbox, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    sender, receiver = (Channel(end, str(sandbox.temp)) for end in socket.socketpair())
    sender.send(pack(sender, (frames.CALL, 0, 0, 0, 0, b""), bytes(2**20)))
    assert receiver.load(receiver.receive()) == bytes(2**20)
    assert list(sandbox.temp.iterdir()) == []
    sender.close()
    receiver.close()


@given(st.lists(st.integers(0), max_size=5))
def test_messages_and_traces_are_told_apart(points):
    inbox = Inbox()
    for piece in cut(b'one\n\0["ready", true]\ntwo\n\0["failed", "a\\nb"]\n', points):
        inbox.feed(piece)
    assert (inbox.messages, inbox.take_trace()) == ({"ready": True, "failed": "a\nb"}, "one\ntwo")


def test_backoff_doubles_to_a_limit_and_work_resets_it():
    backoff = Backoff()
    pauses = [backoff.after_death(started=False, worked=False, lived=0) for _ in range(8)]
    assert pauses == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5.0, 5.0]
    assert backoff.after_death(started=True, worked=True, lived=0) == 0


def test_first_workers_leave_at_even_intervals():
    assert [first_call_limit(100, slot, 4) for slot in range(4)] == [100, 75, 50, 25]
    assert {first_call_limit(1, slot, 256) for slot in range(256)} == {1}


@pytest.mark.parametrize("size", [1, 8, 9, 256])
def test_every_slot_gets_its_share_of_the_calls(size):
    picker = SlotPicker()
    picker._random = random.Random(1).random
    counts = Counter(picker.pick(size) for _ in range(size * 1000))
    assert set(counts) == set(range(size))
    assert 500 < min(counts.values()) <= max(counts.values()) < 1500
