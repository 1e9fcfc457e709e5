"""What other processes do with a shared buffer: `python -m buffer_users NAME [ARGUMENT]`."""

import contextlib
import os
import pickle
import resource
import sys

from gsyncinvoke._protocol.shared_buffer import SharedBuffer


def write(buffer, value):
    data = pickle.dumps(value, 5)
    buffer.write([data[:5], data[5:]], len(data))
    return len(data)


def overwrite_again_and_again(path):
    buffer = SharedBuffer(os.open(path, os.O_RDWR))
    for _ in range(40):
        with contextlib.suppress(BlockingIOError):
            assert buffer.load(write(buffer, bytes(2**21))) == bytes(2**21)


def use_with_no_descriptor_to_spare():
    buffer = SharedBuffer.create(".")
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    for letter in "ab":
        assert buffer.load(write(buffer, letter * 2**20)) == letter * 2**20
        assert buffer._mapping is None


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
