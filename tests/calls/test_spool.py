"""The shared memory of large messages, which is mapped where that is safe."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import closing

from hypothesis import given
from hypothesis import strategies as st

from gsyncinvoke._protocol.shared_buffer import SharedBuffer

OVERWRITE_AGAIN_AND_AGAIN = """
import sys
from gsyncinvoke._protocol.shared_buffer import SharedBuffer

spool = SharedBuffer(int(sys.argv[1]))
for _ in range(300):
    # With its first byte 0, the message may be released at any moment.
    spool.write([bytes(2**22)], 2**22)
"""

USE_WITH_NO_DESCRIPTOR_TO_SPARE = """
import pickle, resource
from gsyncinvoke._protocol.shared_buffer import SharedBuffer

spool = SharedBuffer.create(".")
resource.setrlimit(resource.RLIMIT_NOFILE, (spool.fd + 1,) * 2)
for letter in "ab":
    data = pickle.dumps(letter * 2**20)
    spool.write([data], len(data))
    print(set(spool.load()), spool._mapping)
"""


@given(st.lists(st.tuples(st.integers(0, 30_000), st.booleans(), st.booleans()), max_size=12))
def test_messages_of_any_size_follow_each_other(steps):
    with (
        closing(SharedBuffer.create(tempfile.gettempdir())) as one,
        closing(SharedBuffer(os.dup(one.fd))) as other,
    ):
        for number, (size, backwards, release) in enumerate(steps):
            sender, receiver = (other, one) if backwards else (one, other)
            value = bytes([number]) * size
            data = pickle.dumps(value)
            sender.write([data[:5], data[5:]], len(data))
            receiver.release()
            assert receiver.load() == value
            if release:
                receiver.release()
            assert sender.holds_memory() is not release


def test_a_release_never_takes_pages_from_under_a_writer(tmp_path):
    with closing(SharedBuffer.create(str(tmp_path))) as spool:
        command = [sys.executable, "-c", OVERWRITE_AGAIN_AND_AGAIN, str(spool.fd)]
        with subprocess.Popen(command, pass_fds=[spool.fd]) as writer:
            while writer.poll() is None:
                # Leave time for a spool to fill, so that the next write is a mapped one.
                try:
                    writer.wait(0.005)
                except subprocess.TimeoutExpired:
                    spool.release()
    assert writer.returncode == 0


def test_a_spool_works_where_it_cannot_be_mapped(tmp_path):
    command = [sys.executable, "-c", USE_WITH_NO_DESCRIPTOR_TO_SPARE]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert output.splitlines() == ["{'a'} None", "{'b'} None"]


def test_a_value_keeps_nothing_of_the_spool(tmp_path):
    with closing(SharedBuffer.create(str(tmp_path))) as spool:
        values = []
        for letter in (b"a", b"b", b"c"):
            data = pickle.dumps(pickle.PickleBuffer(bytearray(letter * 2**17)), 5)
            spool.write([data], len(data))
            values.append(spool.load())
        spool.release()
    assert values == [letter * 2**17 for letter in (b"a", b"b", b"c")]
