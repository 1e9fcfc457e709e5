"""Values to pickles and back, with errors that name what cannot travel."""

import pickle
from collections import ChainMap
from contextvars import ContextVar
from itertools import islice
from pickle import dumps
from typing import Any, ClassVar

import cloudpickle

from .._core.errors import MessageTooLarge, SerializationError, quote
from .._core.integration import reduce_variable
from .._core.message import Message
from .._core.text import describe_error, type_name

# The pieces of one pickle, and their size together. Large bytes and arrays are pieces of their
# own, which the pickler hands over without a copy.
Payload = tuple[list[Any], int]

NOTHING: Payload = ([b""], 0)
# What a value's own code may raise while it is pickled or unpickled.
PICKLE_ERRORS = (Exception, SystemExit)

_BLAME_DEPTH = 8
_LONGEST_CAUSE = 500
_SCALARS = frozenset((type(None), bool, int, float))
_FRAME_HEADER = 9
# How many values of a message are looked at before it is pickled.
_FIRST_VALUES = 40
_SHORT_STRING = 2**14


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's, which also knows the context variables that integrations carry."""

    dispatch_table: ClassVar[Any] = ChainMap(
        {**cloudpickle.Pickler.dispatch_table.maps[0], ContextVar: reduce_variable},
        *cloudpickle.Pickler.dispatch_table.maps[1:],
    )


class OverLimit(BaseException):
    """Stops a pickler. Its argument is the size that the pickle has at least."""


class Pieces(list[Any]):
    """The file that a pickler writes to. It stops the pickler at `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self._is_data_next = False

    def write(self, piece: Any) -> None:
        if type(piece) is not bytes:
            piece = pickle.PickleBuffer(piece).raw()
        self.size += len(piece)
        # The pickler copies a large string whole, but it first writes how long the string is.
        coming = 0 if self._is_data_next else _announced_length(piece)
        self._is_data_next = coming > 0
        if self.size + coming > self.limit:
            raise OverLimit(self.size + coming)
        self.append(piece)


def _announced_length(piece: bytes) -> int:
    """Large data stands between a pickle's frames, after an opcode and 4 or 8 bytes of length."""
    start = 2 if piece[:1] == pickle.PROTO else 0
    if piece[start : start + 1] == pickle.FRAME:
        start += _FRAME_HEADER + int.from_bytes(piece[start + 1 : start + _FRAME_HEADER], "little")
    # Up to three bytes of opcodes get no frame.
    rest = len(piece) - start
    return 0 if rest < 5 else int.from_bytes(piece[-4 if rest < 9 else -8 :], "little")


def encode_call(message: Message, limit: int) -> Payload:
    action, target, args, kwargs, carried = message
    values = [*args]
    if kwargs or carried or target is not None:
        values += target, kwargs, carried
    return _encode(message, values, limit, action, False)


def encode_result(value: object, limit: int, action: str) -> Payload:
    return _encode(value, [value], limit, action, True)


def _add_first(values: list[Any], container: Any) -> bool:
    """Returns whether there was room for all that the container holds."""
    is_dict = type(container) is dict
    if len(values) + len(container) * (1 + is_dict) <= _FIRST_VALUES:
        values += container
        if is_dict:
            values += container.values()
        return True
    room = max(_FIRST_VALUES - len(values), 0)
    values += islice(container.values() if is_dict else container, room)
    return False


def _encode(value: object, values: list[Any], limit: int, action: str, is_result: bool) -> Payload:
    """`values` is what `value` holds.

    A few plain values need nothing of cloudpickle, whose pickler costs more to build than they do
    to pickle. A long string is refused here, because a pickler would first encode all of it.
    """
    try:
        is_plain = True
        for each in values:
            if (kind := type(each)) in _SCALARS:
                continue
            if kind is str:
                if len(each) > _SHORT_STRING:
                    if len(each) > limit:
                        raise OverLimit(len(each))
                    is_plain = False
            elif not ((kind is tuple or kind is dict or kind is list) and _add_first(values, each)):
                is_plain = False
        if is_plain:
            if (size := len(data := dumps(value, 5))) > limit:
                raise OverLimit(size)
            return [data], size
        _Pickler(pieces := Pieces(limit), 5).dump(value)
    except OverLimit as over:
        raise _too_large(over.args[0], limit, action, is_result) from None
    except PICKLE_ERRORS as error:
        raise SerializationError(
            f"{_subject(action, is_result)} cannot travel: a value of type {_blame(value, limit)} "
            f"cannot be pickled ({describe_error(error):.{_LONGEST_CAUSE}}). Pass plain data taken "
            "from it instead.",
            may_have_run=is_result,
        ) from error
    return pieces, pieces.size


def copy_pieces(payload: Payload) -> Payload:
    """A payload that stays as it is when the caller changes a bytearray or an array."""
    return [bytes(piece) for piece in payload[0]], payload[1]


def _subject(action: str, is_result: bool) -> str:
    return f"The {'result of' if is_result else 'call to'} {quote(action)}"


def _too_large(size: int, limit: int, action: str, is_result: bool) -> MessageTooLarge:
    return MessageTooLarge(
        f"{_subject(action, is_result)} takes {size} bytes or more, over the limit of {limit} "
        "bytes. Send less at a time, or raise max_message_size.",
        may_have_run=is_result,
    )


def _blame(value: object, limit: int, depth: int = 0) -> str:
    """The type of the outermost value that cannot be pickled and is not a mere container."""
    kind = type(value)
    if kind in (tuple, list, set, dict) and depth < _BLAME_DEPTH:
        parts: Any = value
        for part in parts.values() if kind is dict else parts:
            try:
                _Pickler(Pieces(limit), 5).dump(part)
            except OverLimit:
                break
            except PICKLE_ERRORS:
                return _blame(part, limit, depth + 1)
    # A proxy, such as Flask's `request`, gives its target's class.
    if value.__class__ is not kind:
        return f"{type_name(value.__class__)} (behind a {type_name(kind)})"
    return type_name(kind)


def unreadable(action: str, error: BaseException, *, is_result: bool) -> SerializationError:
    what = f"{'The result of' if is_result else 'An argument of the call to'} {quote(action)}"
    if isinstance(error, MemoryError):
        remedy = "The process is out of memory. Send less at a time."
    else:
        remedy = (
            "Its type must be importable, and able to rebuild itself, in both the caller and the "
            "worker."
        )
    problem = SerializationError(
        f"{what} cannot be unpickled ({describe_error(error):.{_LONGEST_CAUSE}}). {remedy}",
        may_have_run=is_result,
    )
    problem.__cause__ = error
    return problem
