"""Frames on a Unix socket: a header, and a pickle if it is small.

One frame at most is in flight on a connection, and each fits the socket's buffer, so nobody ever
waits to send. A larger pickle goes through the connection's shared buffer.
"""

import _socket
import errno
import os
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from pickle import loads
from typing import Any

from .codec import INLINE_LIMIT, Payload, unpack
from .files import MAX_FILES, Descriptor
from .shared_buffer import SharedBuffer
from .table import NAME_BYTES

# From a caller.
CALL = 1  # Run this message. In a session: one of its calls.
ASK = 2  # Reserve this worker's slot for me when it is my turn.
NEXT = 3  # Make the next item of a stream.
END = 4  # The session's block has ended.
ABORT = 5  # The stream is closed, or the session's block has failed.
# From a worker.
VALUE = 6
FAILURE = 7
STREAM = 8  # The method is a generator.
ITEM = 9
GRANT = 10  # Answers ASK, with the ticket.
STALE = 11  # Not started: the claim was taken back.
EXPIRED = 12  # Not started: the deadline has passed.

# The flags of a reply.
PINNED = 1  # The worker waits for another frame on this connection.
LEAVING = 2  # The worker takes no further call.

# The kind of a worker's frame, and its value. That of FAILURE is the exception, which is not
# raised on the way because a generator would turn a StopIteration into a RuntimeError.
Reply = tuple[int, Any]

# The headers. They are plain tuples, which are quicker to make and read than named ones.
# From a caller: magic, size of the pickle, kind, ticket, entry, deadline, arrival and action.
RequestHeader = tuple[bytes, int, int, int, int, float, float, bytes]
# From a worker: magic, size of the pickle, kind, ticket, flags and the seconds that the call ran.
ReplyHeader = tuple[bytes, int, int, int, int, float]

REQUESTS = struct.Struct(f"<4sQBqHdd{NAME_BYTES + 1}p")
REPLIES = struct.Struct("<4sQBqBd")
_MAGIC = b"gsi3"
# Each takes the fields that follow the magic.
request_header: Callable[[int, int, int, int, float, float, bytes], bytes] = partial(
    REQUESTS.pack, _MAGIC
)
reply_header: Callable[[int, int, int, int, float], bytes] = partial(REPLIES.pack, _MAGIC)

_LARGEST_FRAME = REQUESTS.size + INLINE_LIMIT
# For the files and the shared buffer.
_DESCRIPTOR_SPACE = _socket.CMSG_SPACE((MAX_FILES + 1) * array("i").itemsize)


class BadFrame(ConnectionError):
    """What arrived is not a frame, so the connection cannot be used any more."""


class Channel:
    """One end of a connection between a caller and a worker."""

    def __init__(self, sock: _socket.socket, directory: str, incoming: struct.Struct) -> None:
        """`incoming` is REQUESTS in a worker, and REPLIES in a caller."""
        sock.setblocking(False)
        # macOS starts with 8 KiB.
        sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, 4 * INLINE_LIMIT)
        sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_RCVBUF, 4 * INLINE_LIMIT)
        self.sock = sock
        self.fd = sock.fileno()
        self.is_closed = False
        self.buffer: SharedBuffer | None = None
        # The start of a frame whose end has not arrived.
        self.partial = b""
        self._directory = directory
        self._read_header = incoming.unpack_from
        self._header_size = incoming.size
        # Of the last frame that was received: its pickle, or else its size in the shared buffer.
        self._body: bytes | int = b""
        self._incoming_files: list[Descriptor] = []
        self._outgoing_files: Sequence[Descriptor] = ()

    def prepare(self, payload: Payload) -> tuple[bytes, int]:
        """Prepare the next `send`. Returns what follows its header, and the size for the header."""
        if isinstance(payload, bytes):
            return payload, len(payload)
        if payload.size <= INLINE_LIMIT:
            self._outgoing_files = payload.files
            return payload.pieces[0], payload.size
        if self.buffer is not None:
            self.buffer.write(payload.pieces, payload.size)
            self._outgoing_files = payload.files
            return b"", payload.size
        buffer = SharedBuffer.create(self._directory)
        try:
            buffer.write(payload.pieces, payload.size)
            self._outgoing_files = [Descriptor(os.dup(buffer.fd)), *payload.files]
        except BaseException:
            buffer.close()
            raise
        self.buffer = buffer
        return b"", payload.size

    def send(self, frame: bytes) -> None:
        if self._outgoing_files:
            try:
                fds = array("i", [each.fd for each in self._outgoing_files])
                sent = self.sock.sendmsg([frame], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)])
            finally:
                self._outgoing_files = ()
        else:
            sent = self.sock.send(frame)
        if sent < len(frame):
            raise BadFrame("the socket took only part of a frame")

    def receive(self) -> Any:
        """The next frame's header, or None if it is not all here. OSError ends the connection."""
        try:
            data, extras, flags, _ = self.sock.recvmsg(_LARGEST_FRAME, _DESCRIPTOR_SPACE)
            if extras or flags or self.partial:
                data = self._take_in(data, extras, flags)
            header = self._read_header(data)
        except BlockingIOError:
            return None
        except struct.error:
            return self._keep_partial(data)
        self._body = body = data[self._header_size :]
        if len(body) == header[1] and header[0] == _MAGIC:
            return header
        return self._receive_large(data, header)

    def _take_in(self, data: bytes, extras: list[tuple[int, int, bytes]], flags: int) -> bytes:
        """For a read that brought anything but the start of a frame. Returns the frame so far."""
        for _, _, fds in extras:
            for fd in array("i", fds):
                self._incoming_files.append(Descriptor(fd))
                os.set_inheritable(fd, False)
        if flags & _socket.MSG_CTRUNC:
            # Going on would leave the two ends with different buffers.
            raise OSError(errno.EMFILE, "No descriptor is free for this message; see ulimit -n")
        data, self.partial = data and self.partial + data, b""
        return data

    def _receive_large(self, data: bytes, header: Any) -> Any:
        size, received = header[1], len(data) - self._header_size
        if received < size <= INLINE_LIMIT or header[0] != _MAGIC:
            return self._keep_partial(data)
        if received or (self.buffer is None and not self._incoming_files):
            raise BadFrame("not a frame")
        if self.buffer is None:
            self.buffer = SharedBuffer(self._incoming_files.pop(0).detach())
        self._body = size
        return header

    def _keep_partial(self, data: bytes) -> Any:
        if not data:
            raise ConnectionResetError("the other side closed the connection")
        if not _MAGIC.startswith(data[: len(_MAGIC)]):
            raise BadFrame("not a frame")
        self.partial = data

    def load(self) -> Any:
        """The value in the last frame that was received."""
        if type(body := self._body) is bytes and not self._incoming_files:
            return loads(body)
        try:
            if isinstance(body, bytes):
                return unpack(body, self._incoming_files)
            assert self.buffer is not None
            return self.buffer.load(body, self._incoming_files)
        finally:
            self.drop_files()

    def skip(self) -> None:
        """Leave the last frame's value unread, and let its memory be given back."""
        self.drop_files()
        if isinstance(self._body, int) and self.buffer is not None:
            self.buffer.mark_read()

    def drop_files(self) -> None:
        """Close the last frame's files. It clears the list, which a traceback may still hold."""
        self._incoming_files.clear()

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

    def close(self) -> None:
        self.is_closed = True
        self._outgoing_files = ()
        self.drop_files()
        self.sock.close()
        if self.buffer is not None:
            self.buffer.close()
            self.buffer = None
