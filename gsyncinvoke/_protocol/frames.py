"""Frames on a Unix socket.

One frame at most is in flight on a connection, and each fits the socket's buffer, so nobody ever
waits to send. A pickle too large for that goes through the connection's spool.
"""

import _socket
import errno
import os
import pickle
import struct
from typing import Any

from .._os import native
from .codec import Payload
from .shared_buffer import SharedBuffer

# Caller to worker.
CALL, NEXT = 1, 2
# Worker to caller. STALE and EXPIRED say that the call was not started.
VALUE, FAILURE, STALE, EXPIRED, STREAM, ITEM = range(3, 9)

LAST = 1

INLINE_LIMIT = 48 * 1024
NOTHING: Payload = ([b""], 0)

_MAGIC = b"gsi1"
_HEADER = struct.Struct("<4sBHqddQ")
_HEADER_SIZE = _HEADER.size
_LARGEST_FRAME = _HEADER_SIZE + INLINE_LIMIT
_DESCRIPTOR = struct.Struct("i")
_DESCRIPTOR_SPACE = _socket.CMSG_SPACE(_DESCRIPTOR.size)

# Kind, seat, ticket, two times, and the pickle (None: it is in the spool). The times are the
# deadline and the arrival in a call; a reply has the seconds that it ran in the first, and
# LAST for its seat if the worker is leaving.
Frame = tuple[int, int, int, float, float, bytes | None]


class BadFrame(ConnectionError):
    pass


def parse(data: bytes) -> Frame | None:
    """The one frame that `data` holds, or None while it is incomplete."""
    if len(data) < _HEADER_SIZE:
        if not _MAGIC.startswith(data[: len(_MAGIC)]):
            raise BadFrame("not a frame")
        return None
    magic, kind, seat, ticket, first, second, size = _HEADER.unpack_from(data)
    inline = size <= INLINE_LIMIT
    missing = _HEADER_SIZE + (size if inline else 0) - len(data)
    if magic != _MAGIC or missing < 0:
        raise BadFrame("not a frame")
    if missing:
        return None
    return kind, seat, ticket, first, second, data[_HEADER_SIZE:] if inline else None


class Channel:
    def __init__(self, sock: _socket.socket, directory: str) -> None:
        sock.setblocking(False)
        # macOS starts with 8 KiB.
        sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, 4 * INLINE_LIMIT)
        sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_RCVBUF, 4 * INLINE_LIMIT)
        self.sock = sock
        self.fd = sock.fileno()
        self.partial = b""
        self.spool: SharedBuffer | None = None
        self._unshared_spool: int | None = None
        self._directory = directory

    def pack(
        self, kind: int, seat: int, ticket: int, first: float, second: float, payload: Payload
    ) -> bytes:
        pieces, size = payload
        header = _HEADER.pack(_MAGIC, kind, seat, ticket, first, second, size)
        if size <= INLINE_LIMIT:
            return header + b"".join(pieces)
        if self.spool is None:
            self.spool = SharedBuffer.create(self._directory)
            self._unshared_spool = self.spool.fd
        self.spool.write(pieces, size)
        return header

    def send(self, frame: bytes) -> None:
        if self._unshared_spool is None:
            sent = self.sock.send(frame)
        else:
            descriptor = _DESCRIPTOR.pack(self._unshared_spool)
            sent = self.sock.sendmsg(
                [frame], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor)]
            )
            self._unshared_spool = None
        if sent < len(frame):
            raise BadFrame("the socket took only part of a frame")

    def receive(self) -> Frame | None:
        """The next frame, or None if it is not all here. OSError ends the connection."""
        try:
            data, extras, flags, _ = self.sock.recvmsg(_LARGEST_FRAME, _DESCRIPTOR_SPACE)
        except BlockingIOError:
            return None
        if flags & _socket.MSG_CTRUNC:
            # Going on would leave the two ends with different spools.
            raise OSError(errno.EMFILE, "No descriptor is free for a large message; see ulimit -n")
        if extras:
            self._adopt_spool(extras[0][2])
        if not data:
            raise ConnectionResetError("the other side closed the connection")
        data = self.partial + data
        frame = parse(data)
        self.partial = data if frame is None else b""
        return frame

    def load(self, body: bytes | None) -> Any:
        if body is not None:
            return pickle.loads(body)
        if self.spool is None:
            raise BadFrame("a large message came with no spool")
        return self.spool.load()

    def skip(self, body: bytes | None) -> None:
        """Leave a message unread, and let its memory be given back."""
        if body is None and self.spool is not None:
            self.spool.mark_read()

    def close(self) -> None:
        self.sock.close()
        if self.spool is not None:
            self.spool.close()
            self.spool = None

    def _adopt_spool(self, descriptors: bytes) -> None:
        for (fd,) in _DESCRIPTOR.iter_unpack(descriptors):
            if self.spool is None:
                os.set_inheritable(fd, False)
                self.spool = SharedBuffer(fd)
            else:
                native.close(fd)
                raise BadFrame("a second spool")
