"""Values to pickles and back, with errors that name what cannot travel."""

import pickle
from typing import Any

import cloudpickle

from .._core.errors import MessageTooLarge, SerializationError
from .._core.text import describe_error, type_name

# The pieces of one pickle, and their size together. Large bytes and arrays are pieces of their
# own, which the pickler hands over without a copy.
Payload = tuple[list[Any], int]

_BLAME_DEPTH = 8
# These need nothing of cloudpickle, whose pickler costs more to build than they do to pickle.
_PLAIN = frozenset((type(None), bool, int, float, str))


class _Pieces(list[Any]):
    write = list.append


def encode_call(message: tuple[str, Any, tuple[Any, ...], dict[str, Any]], limit: int) -> Payload:
    action, target, args, kwargs = message
    is_plain = not kwargs and type(target) in _PLAIN and _PLAIN.issuperset(map(type, args))
    return _encode(message, is_plain, limit, "The call to", action)


def encode_result(value: object, limit: int, action: str) -> Payload:
    return _encode(value, type(value) in _PLAIN, limit, "The result of", action)


def _encode(value: object, is_plain: bool, limit: int, what: str, action: str) -> Payload:
    if is_plain and (size := len(data := pickle.dumps(value, 5))) <= limit:
        return [data], size
    pieces: list[Any] = _Pieces()
    try:
        cloudpickle.Pickler(pieces, 5).dump(value)
    except Exception as error:
        raise SerializationError(
            f"{what} {action!r} cannot travel: a value of type {_blame(value)} cannot be pickled "
            f"({describe_error(error)}). Pass plain data taken from it instead."
        ) from error
    if len(pieces) == 1:
        size = len(pieces[0])
    else:
        pieces = [pickle.PickleBuffer(piece).raw() for piece in pieces]
        size = sum(map(len, pieces))
    if size > limit:
        raise MessageTooLarge(
            f"{what} {action!r} takes {size} bytes, over the limit of {limit} bytes. "
            "Send less at a time, or raise max_message_size."
        )
    return pieces, size


def _blame(value: object, depth: int = 0) -> str:
    """The type of the outermost value that cannot be pickled and is not a mere container."""
    kind = type(value)
    if kind in (tuple, list, set, dict) and depth < _BLAME_DEPTH:
        parts: Any = value
        for part in parts.values() if kind is dict else parts:
            try:
                cloudpickle.dumps(part)
            except Exception:
                return _blame(part, depth + 1)
    # A proxy, such as Flask's `request`, gives its target's class.
    if value.__class__ is not kind:
        return f"{type_name(value.__class__)} (behind a {type_name(kind)})"
    return type_name(kind)


def unreadable(what: str, error: Exception) -> SerializationError:
    return SerializationError(
        f"{what} cannot be unpickled ({describe_error(error)}). Its type must be importable, and "
        "able to rebuild itself, in both the caller and the worker."
    )
