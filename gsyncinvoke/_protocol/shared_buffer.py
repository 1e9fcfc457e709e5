"""Shared memory for the large messages of one connection.

It dies with its connection, so a caller that gave up cannot touch a later call's bytes.

A copy through a mapping is over twice as fast as a system call, but touching a page that cannot be
had is a SIGBUS. So a spool grows by ``pwrite``, where no room is an error, and only pages that it
already has are written through the mapping, under a lock that keeps `release` away.
"""

import contextlib
import fcntl
import mmap
import os
import pickle
from collections.abc import Iterator
from typing import Any

from .._os import native

# A pickle never starts with this byte, so writing it there marks the message as read.
_READ = b"\0"


class SharedBuffer:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._mapping: mmap.mmap | None = None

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
        if self._overwrite(pieces, size):
            return
        offset = 0
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                written = os.pwrite(self.fd, rest, offset)
                offset += written
                rest = rest[written:]

    def load(self) -> Any:
        try:
            # No lock is needed: an unread message is never released. That does not hold for a
            # forked child that resumes its parent's load, so an unpickler must not yield to a fork.
            size = os.fstat(self.fd).st_size
            self._map(size)
            # Never in a local, where a traceback would keep it and its descriptor.
            if self._mapping is not None:
                return pickle.loads(memoryview(self._mapping)[:size])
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
        """Give the memory back, unless the other side is writing, or has yet to read."""
        with self._try_lock() as is_locked:
            if is_locked and os.pread(self.fd, 1, 0) == _READ:
                os.ftruncate(self.fd, 0)

    def unmap(self) -> None:
        # Not closed outright: a load that has yielded may still be reading it.
        self._mapping = None

    def close(self) -> None:
        self.unmap()
        native.close(self.fd)

    def _overwrite(self, pieces: list[Any], size: int) -> bool:
        # Before the lock: a mapping has a descriptor of its own, and closing an old one unlocks.
        self._map(size)
        if (mapping := self._mapping) is None:
            return False
        with self._try_lock() as is_locked:
            status = os.fstat(self.fd)
            if not is_locked or not size <= status.st_size <= status.st_blocks * 512:
                return False
            mapping.seek(0)
            for piece in pieces:
                mapping.write(piece)
        return True

    def _map(self, size: int) -> None:
        """Leaves no mapping if the file is shorter, or no descriptor or address space is free."""
        if self._mapping is not None and len(self._mapping) >= size:
            return
        self.unmap()
        # On macOS the spool is a real file, which Python flushes to the disk before it maps it.
        if hasattr(os, "memfd_create"):
            with contextlib.suppress(OSError, ValueError):
                self._mapping = mmap.mmap(self.fd, size)

    @contextlib.contextmanager
    def _try_lock(self) -> Iterator[bool]:
        try:
            fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            yield False
            return
        try:
            yield True
        finally:
            fcntl.lockf(self.fd, fcntl.LOCK_UN)
