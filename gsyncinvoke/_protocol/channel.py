"""Frames on a Unix socket.

One frame at most is in flight on a connection, and each fits the socket's buffer, so nobody ever
waits to send. A pickle too large for that goes through the connection's shared buffer.
"""

import _socket
import errno
import os
import struct
from pickle import loads
from typing import Any

from .._os import native
from .codec import Payload
from .frames import INLINE_LIMIT, LARGEST_FRAME, BadFrame, Frame, parse
from .shared_buffer import SharedBuffer

_DESCRIPTOR = struct.Struct("i")
_DESCRIPTOR_SPACE = _socket.CMSG_SPACE(_DESCRIPTOR.size)


class Channel:
    """One end of a connection between a caller and a worker."""

    def __init__(self, sock: _socket.socket, directory: str) -> None:
        sock.setblocking(False)
        # macOS starts with 8 KiB.
        sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, 4 * INLINE_LIMIT)
        sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_RCVBUF, 4 * INLINE_LIMIT)
        self.sock = sock
        self.fd = sock.fileno()
        self.is_closed = False
        self.partial = b""
        self.buffer: SharedBuffer | None = None
        self._unshared_buffer: int | None = None
        self._directory = directory

    def stage(self, payload: Payload) -> bytes:
        """What follows the header: the pickle, or nothing once it is in the shared buffer."""
        pieces, size = payload
        if size <= INLINE_LIMIT:
            return b"".join(pieces)
        if self.buffer is None:
            self.buffer = SharedBuffer.create(self._directory)
            self._unshared_buffer = self.buffer.fd
        self.buffer.write(pieces, size)
        return b""

    def send(self, frame: bytes) -> None:
        if self._unshared_buffer is None:
            sent = self.sock.send(frame)
        else:
            descriptor = _DESCRIPTOR.pack(self._unshared_buffer)
            sent = self.sock.sendmsg(
                [frame], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor)]
            )
            self._unshared_buffer = None
        if sent < len(frame):
            raise BadFrame("the socket took only part of a frame")

    def receive(self) -> Frame | None:
        """The next frame, or None if it is not all here. OSError ends the connection."""
        try:
            data, extras, flags, _ = self.sock.recvmsg(LARGEST_FRAME, _DESCRIPTOR_SPACE)
        except BlockingIOError:
            return None
        if extras or flags or self.partial or not data:
            data = self._take_in(data, extras, flags)
        if (frame := parse(data)) is None:
            self.partial = data
        return frame

    def _take_in(self, data: bytes, extras: list[tuple[int, int, bytes]], flags: int) -> bytes:
        """For a read that brought anything but the start of a frame. Returns the frame so far."""
        if flags & _socket.MSG_CTRUNC:
            # Going on would leave the two ends with different buffers.
            raise OSError(errno.EMFILE, "No descriptor is free for a large message; see ulimit -n")
        if extras:
            self._adopt_buffer(extras[0][2])
        if not data:
            raise ConnectionResetError("the other side closed the connection")
        data, self.partial = self.partial + data, b""
        return data

    def has_data(self) -> bool:
        """Whether `receive` has a frame or the connection's end to report."""
        return self._peek() is not None

    def is_closed_by_peer(self) -> bool:
        return self._peek() == b""

    def _peek(self) -> bytes | None:
        try:
            return self.sock.recv(1, _socket.MSG_PEEK)
        except BlockingIOError:
            return None
        except OSError:
            return b""

    def load(self, frame: Frame) -> Any:
        if (body := frame.body) is not None:
            return loads(body) if body else None
        if self.buffer is None:
            raise BadFrame("a large message came with no shared buffer")
        return self.buffer.load(frame.size)

    def skip(self, frame: Frame) -> None:
        """Leave a message unread, and let its memory be given back."""
        if frame.body is None and self.buffer is not None:
            self.buffer.mark_read()

    def close(self) -> None:
        self.is_closed = True
        self.sock.close()
        if self.buffer is not None:
            self.buffer.close()
            self.buffer = None

    def _adopt_buffer(self, descriptors: bytes) -> None:
        for (fd,) in _DESCRIPTOR.iter_unpack(descriptors):
            if self.buffer is None:
                os.set_inheritable(fd, False)
                self.buffer = SharedBuffer(fd)
            else:
                native.close(fd)
                raise BadFrame("a second shared buffer")
