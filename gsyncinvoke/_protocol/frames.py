"""The format of a frame: a header, the action's name, and a pickle if it is small."""

import struct
from functools import lru_cache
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
_HEADER = struct.Struct("<4sBBHqdddQB")
_HEADER_SIZE = _HEADER.size
LARGEST_FRAME = _HEADER_SIZE + NAME_BYTES + INLINE_LIMIT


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


def request_header(
    kind: int, entry: int, ticket: int, deadline: float, arrival: float, size: int, action: bytes
) -> bytes:
    fields = _HEADER.pack(_MAGIC, kind, 0, entry, ticket, deadline, arrival, 0, size, len(action))
    return fields + action


def reply_header(kind: int, flags: int, ticket: int, ran: float, size: int) -> bytes:
    return _HEADER.pack(_MAGIC, kind, flags, 0, ticket, 0, 0, ran, size, 0)


def parse(data: bytes) -> Frame | None:
    """The one frame that `data` holds, or None while it is incomplete."""
    if len(data) < _HEADER_SIZE:
        if not _MAGIC.startswith(data[: len(_MAGIC)]):
            raise BadFrame("not a frame")
        return None
    magic, kind, flags, entry, ticket, deadline, arrival, ran, size, name = _HEADER.unpack_from(
        data
    )
    start = _HEADER_SIZE + name
    is_inline = size <= INLINE_LIMIT
    missing = start + (size if is_inline else 0) - len(data)
    if magic != _MAGIC or missing < 0 or name > NAME_BYTES:
        raise BadFrame("not a frame")
    if missing:
        return None
    action, body = data[_HEADER_SIZE:start], data[start:] if is_inline else None
    # Twice as fast as Frame(...).
    return tuple.__new__(
        Frame, (kind, flags, entry, ticket, deadline, arrival, ran, size, action, body)
    )
