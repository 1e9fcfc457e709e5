"""Frames and small policies, without a process."""

import os
import pickle
import socket
import tempfile
import tracemalloc
from collections import Counter
from datetime import date
from http import HTTPStatus
from itertools import chain, islice, pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gsyncinvoke import MessageTooLarge
from gsyncinvoke._caller.sender import pick_slots
from gsyncinvoke._os.children import Backoff
from gsyncinvoke._os.control_socket import Inbox
from gsyncinvoke._protocol import codec, frames
from gsyncinvoke._protocol.frames import REQUESTS, Channel
from gsyncinvoke._supervisor.pool import first_call_limit

times = st.floats(allow_nan=False)
# All the fields that follow the size.
headers = st.tuples(
    st.integers(1, 5),
    st.integers(0, 2**62),
    st.integers(0, 1023),
    times,
    times,
    st.binary(max_size=128),
)
near_the_limit = st.integers(codec.INLINE_LIMIT - 50, codec.INLINE_LIMIT + 50).map(bytes)


def pack(channel, header, value):
    body, size = channel.prepare(codec.encode(value, 2**21, "test"))
    return frames.request_header(size, *header) + body


def channel_pair(directory):
    return [Channel(end, directory, REQUESTS) for end in socket.socketpair()]


def cut(data, points):
    edges = sorted({0, len(data), *(point % len(data) for point in points)})
    return [data[a:b] for a, b in pairwise(edges)]


@pytest.fixture(scope="module")
def channels():
    yield (pair := channel_pair(tempfile.gettempdir()))
    for channel in pair:
        channel.close()


@settings(max_examples=40)
@given(headers, st.binary() | near_the_limit | st.lists(st.text()), st.booleans())
def test_a_message_arrives_as_it_was_sent(channels, header, value, backwards):
    sender, receiver = channels[::-1] if backwards else channels
    sender.send(pack(sender, header, value))
    assert (receiver.receive()[2:], receiver.load()) == (header, value)


@given(headers, st.binary(), st.lists(st.integers(0), max_size=5))
def test_a_frame_is_whole_only_with_its_last_piece(channels, header, value, points):
    sender, receiver = channels
    results = []
    for piece in cut(pack(sender, header, value), points):
        sender.sock.send(piece)
        results.append(receiver.receive())
    assert not any(results[:-1])
    assert (results[-1][2:], receiver.load()) == (header, value)


@given(headers, st.binary(min_size=1))
def test_garbage_before_or_after_a_frame_is_refused(channels, header, junk):
    frame = pack(channels[0], header, None)
    for data in (b"!" + junk + frame, frame + junk):
        channels[0].sock.send(data)
        with pytest.raises(frames.BadFrame):
            channels[1].receive()


sizes = st.sampled_from([0, 1, 2, 3, 4, 5, 9, 2**16 - 9, 2**16 - 1, 2**16, 2**16 + 1])
# Data that ends as the header of a huge string does.
look_alikes = st.builds(lambda size: bytes(size) + b"X\xff\xff\xff\x7f", sizes)
parts = st.none() | look_alikes | look_alikes.map(bytearray) | sizes.map(lambda size: "x" * size)


@given(st.lists(parts, max_size=5))
def test_the_limit_refuses_exactly_what_is_over_it(value):
    data, _ = codec.pack(codec.encode(value, 2**30, "test"))
    assert pickle.loads(data) == value
    assert codec.pack(codec.encode(value, len(data), "test"))[0] == data
    with pytest.raises(MessageTooLarge):
        codec.encode(value, len(data) - 1, "test")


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
            codec.encode(("echo", None, (), {"value": value}, ()), 2**20, "echo", [{0: value}])
        with pytest.raises(MessageTooLarge):
            codec.encode(value, 2**20, "echo")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_a_class_is_examined_once_however_many_instances_travel(monkeypatch):
    examined = []
    monkeypatch.setattr(codec, "find_reducer", lambda kind, _: examined.append(kind))
    # HTTPStatus has a metaclass, and is itself pickled by name.
    value = [(date.fromordinal(day), HTTPStatus.OK, HTTPStatus) for day in range(1, 100)]
    assert codec.unpack(*codec.pack(codec.encode(value, 2**20, "test"))) == value
    assert examined.count(date) == 1


def test_the_portable_shared_buffer(sandbox, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    sender, receiver = channel_pair(str(sandbox.temp))
    sender.send(pack(sender, (frames.CALL, 0, 0, 0, 0, b""), bytes(2**20)))
    assert receiver.receive()
    assert receiver.load() == bytes(2**20)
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
    picks = chain.from_iterable(pick_slots(SimpleNamespace(size=[size])))
    assert Counter(islice(picks, size * 320)) == dict.fromkeys(range(size), 320)
