"""The format of a frame: a header, and a pickle if it is small."""

import struct
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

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

# A larger pickle goes through the connection's shared buffer.
INLINE_LIMIT = 48 * 1024

_MAGIC = b"gsi2"
# One layout: as it is read, and with zeros for the fields that a request or a reply does not use.
_HEADER = struct.Struct(f"<4xBBHqdddQ{NAME_BYTES + 1}p")
_REQUEST = struct.Struct(f"<4sBxHqdd8xQ{NAME_BYTES + 1}p")
_REPLY = struct.Struct(f"<4sBB2xq16xdQ{NAME_BYTES + 1}x")
_HEADER_SIZE = _HEADER.size
LARGEST_FRAME = _HEADER_SIZE + INLINE_LIMIT


class Frame(NamedTuple):
    """A field that a kind of frame has no use for is 0."""

    kind: int
    flags: int
    entry: int  # the calling process
    ticket: int
    deadline: float
    arrival: float
    ran: float  # seconds, in a reply
    size: int  # of the pickle
    action: bytes  # so that it can be shown before the pickle is loaded
    body: bytes | None  # None: the pickle is in the shared buffer


class BadFrame(ConnectionError):
    """What arrived is not a frame, so the connection cannot be used any more."""


@lru_cache(maxsize=1024)
def action_name(action: str) -> bytes:
    return action.encode(errors="replace")[:NAME_BYTES]


# From kind, entry, ticket, deadline, arrival, size and action.
request_header: Callable[[int, int, int, float, float, int, bytes], bytes] = partial(
    _REQUEST.pack, _MAGIC
)
# From kind, flags, ticket, ran and size.
reply_header: Callable[[int, int, int, float, int], bytes] = partial(_REPLY.pack, _MAGIC)
_read_header = _HEADER.unpack_from
# Twice as fast as Frame(...).
_make_frame = partial(tuple.__new__, Frame)


def parse(data: bytes) -> Frame | None:
    """The one frame that `data` holds, or None while it is incomplete."""
    if len(data) >= _HEADER_SIZE and data[:4] == _MAGIC:
        fields, body = _read_header(data), data[_HEADER_SIZE:]
        if len(body) == (size := fields[7]):
            return _make_frame(fields + (body,))  # noqa: RUF005
        if size > INLINE_LIMIT and not body:
            return _make_frame((*fields, None))
        if len(body) < size <= INLINE_LIMIT:
            return None
    elif _MAGIC.startswith(data[:4]):
        return None
    raise BadFrame("not a frame")
