"""Shared memory for the large messages of one connection.

It dies with its connection, so a caller that gave up cannot touch a later call's bytes. It is read
and written, not mapped: running out of memory is then an error rather than a SIGBUS.
"""

import os
import pickle
from typing import Any

from . import native

# A pickle never starts with this byte, so writing it there marks the message as read.
_READ = b"\0"


class Spool:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    @classmethod
    def create(cls, directory: str) -> "Spool":
        # Unlike /dev/shm, a memfd is not held to a container's 64 MB.
        if hasattr(os, "memfd_create"):
            return cls(os.memfd_create("gsyncinvoke"))
        path = f"{directory}/{os.urandom(8).hex()}"
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)
        return cls(fd)

    def write(self, pieces: list[Any]) -> None:
        offset = 0
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                written = os.pwrite(self.fd, rest, offset)
                offset += written
                rest = rest[written:]

    def load(self) -> Any:
        try:
            with open(self.fd, "rb", closefd=False) as file:
                file.seek(0)
                return pickle.load(file)
        finally:
            self.mark_read()

    def mark_read(self) -> None:
        os.pwrite(self.fd, _READ, 0)

    def holds_memory(self) -> bool:
        return os.fstat(self.fd).st_size > 0

    def release(self) -> None:
        """Give the memory back, unless the other side has yet to read it."""
        if os.pread(self.fd, 1, 0) == _READ:
            os.ftruncate(self.fd, 0)

    def close(self) -> None:
        native.close(self.fd)
