"""Shared memory for the large messages of one connection.

It dies with its connection, so a caller that gave up cannot touch a later call's bytes.

A copy through a mapping is over twice as fast as a system call, but touching a page that cannot be
had is a SIGBUS. So a buffer grows by ``pwrite``, where no room is an error, and only pages that it
already has are written through the mapping. A writer holds a lock that keeps `release` away.
"""

import contextlib
import mmap
import os
import pickle
from fcntl import LOCK_EX, LOCK_NB, LOCK_UN, lockf
from typing import Any

from .._os import native

# A pickle never starts with this byte, so writing it there marks the message as read.
_READ = b"\0"


class SharedBuffer:
    """One end's view of the memory. It holds one message at a time."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._mapping: mmap.mmap | None = None
        self._largest_recent = 0

    @classmethod
    def create(cls, directory: str) -> "SharedBuffer":
        # Unlike /dev/shm, a memfd is not held to a container's 64 MB.
        if hasattr(os, "memfd_create"):
            return cls(os.memfd_create("gsyncinvoke"))
        path = f"{directory}/{os.urandom(8).hex()}"
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)
        return cls(fd)

    def write(self, pieces: list[Any], size: int) -> None:
        """Raises BlockingIOError if the other end is releasing the memory just now."""
        # Before the lock: a mapping has a descriptor of its own, and closing an old one unlocks.
        self._map(size)
        lockf(self.fd, LOCK_EX | LOCK_NB)
        try:
            status = os.fstat(self.fd)
            if self._mapping is not None and size <= status.st_size <= status.st_blocks * 512:
                self._mapping.seek(0)
                for piece in pieces:
                    self._mapping.write(piece)
                return
            offset = 0
            for piece in pieces:
                rest = memoryview(piece)
                while rest:
                    written = os.pwrite(self.fd, rest, offset)
                    offset += written
                    rest = rest[written:]
        finally:
            lockf(self.fd, LOCK_UN)

    def load(self, size: int, files: Any = ()) -> Any:
        try:
            # No lock is needed: an unread message is never released. That does not hold for a
            # forked child that resumes its parent's load, so an unpickler must not yield to a fork.
            self._map(size)
            # Never in a local, where a traceback would keep it and its descriptor.
            if self._mapping is not None:
                return pickle.loads(memoryview(self._mapping)[:size], buffers=files)
            with self._open() as file:
                return pickle.load(file, buffers=files)
        finally:
            self.mark_read()

    def take_back(self, size: int) -> bytes:
        """A copy of the message that this end wrote, and that the other will never read."""
        with self._open() as file:
            data: bytes = file.read(size)
        self.mark_read()
        return data

    def mark_read(self) -> None:
        os.pwrite(self.fd, _READ, 0)

    def holds_memory(self) -> bool:
        return os.fstat(self.fd).st_size > 0

    def release_if_unused(self) -> bool:
        """Release it if no message since the last look needed half of it. Returns whether so."""
        needed, self._largest_recent = self._largest_recent, 0
        return os.fstat(self.fd).st_size > 2 * needed and self.release()

    def release(self) -> bool:
        """Give the memory back, unless the other end is writing, or has yet to read."""
        try:
            lockf(self.fd, LOCK_EX | LOCK_NB)
        except OSError:
            return False
        try:
            if is_read := os.pread(self.fd, 1, 0) == _READ:
                os.ftruncate(self.fd, 0)
            return is_read
        finally:
            lockf(self.fd, LOCK_UN)

    def unmap(self) -> None:
        # Not closed outright: a load that has yielded may still be reading it.
        self._mapping = None

    def close(self) -> None:
        self.unmap()
        native.close(self.fd)

    def _open(self) -> Any:
        os.lseek(self.fd, 0, os.SEEK_SET)
        return open(self.fd, "rb", closefd=False)

    def _map(self, size: int) -> None:
        """Leaves no mapping if the file is shorter, or no descriptor or address space is free."""
        self._largest_recent = max(self._largest_recent, size)
        if self._mapping is not None and len(self._mapping) >= size:
            return
        self.unmap()
        # On macOS the buffer is a real file, which Python flushes to the disk before it maps it.
        if hasattr(os, "memfd_create"):
            with contextlib.suppress(OSError, ValueError):
                self._mapping = mmap.mmap(self.fd, size)
