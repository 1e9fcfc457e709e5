"""The shared memory of large messages, which is mapped where that is safe."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import closing

import buffer_users
from buffer_users import write
from hypothesis import given
from hypothesis import strategies as st

from gsyncinvoke._protocol.shared_buffer import SharedBuffer


def in_another_process(*arguments):
    return subprocess.Popen([sys.executable, buffer_users.__file__, *arguments])


@given(st.lists(st.tuples(st.integers(0, 30_000), st.booleans(), st.booleans()), max_size=12))
def test_messages_of_any_size_follow_each_other(steps):
    with (
        closing(SharedBuffer.create(tempfile.gettempdir())) as one,
        closing(SharedBuffer(os.dup(one.fd))) as other,
    ):
        for number, (length, backwards, release) in enumerate(steps):
            sender, receiver = (other, one) if backwards else (one, other)
            size = write(sender, value := bytes([number]) * length)
            assert not receiver.release()
            assert receiver.load(size) == value
            if release:
                receiver.release()
            assert sender.holds_memory() is not release


def test_a_release_never_takes_pages_from_under_a_writer_or_a_reader(tmp_path):
    with closing(SharedBuffer.create(str(tmp_path))) as buffer:
        writer = in_another_process(
            "overwrite_again_and_again", f"/proc/{os.getpid()}/fd/{buffer.fd}"
        )
        while writer.poll() is None:
            buffer.release()
            # Time for the buffer to fill, so that the next write is a mapped one.
            with contextlib.suppress(subprocess.TimeoutExpired):
                writer.wait(0.002)
    assert writer.returncode == 0


def test_a_buffer_works_where_it_cannot_be_mapped():
    assert in_another_process("use_with_no_descriptor_to_spare").wait() == 0


def test_a_value_keeps_nothing_of_the_buffer(tmp_path):
    with closing(SharedBuffer.create(str(tmp_path))) as buffer:
        values = [
            buffer.load(write(buffer, pickle.PickleBuffer(bytearray(letter * 2**17))))
            for letter in (b"a", b"b", b"c")
        ]
        buffer.release()
    assert values == [letter * 2**17 for letter in (b"a", b"b", b"c")]
