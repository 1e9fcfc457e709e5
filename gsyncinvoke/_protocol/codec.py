"""Values to pickles and back, with errors that name what cannot travel."""

import contextlib
import copyreg
import errno
import io
import os
import pickle
import sys
import traceback
from collections.abc import Sequence
from contextvars import ContextVar
from itertools import islice
from operator import getitem, methodcaller
from pickle import dumps
from typing import Any

import cloudpickle

from .._core.errors import MessageTooLarge, SerializationError, quote
from .._core.integration import reduce_variable
from .._core.text import describe_error, type_name
from .files import MAX_FILES, Descriptor, Reducer, find_reducer, reduce_file

# What a caller asks a worker to run: the action; the target (None: the driver's method of that
# name; a string: a function's "module:name"; else the function); the arguments; the keyword
# arguments; and one value for each of the pool's integrations.
Message = tuple[str, Any, tuple[Any, ...], dict[str, Any], tuple[Any, ...]]
# The action that opens a session.
SESSION = "<session>"
# The target of a batch, whose arguments are the pickled messages of its callers.
BATCH = ...

# A larger pickle does not fit in a frame.
INLINE_LIMIT = 48 * 1024
NOTHING = dumps(None)
# What a value's own code may raise while it is pickled or unpickled.
PICKLE_ERRORS = (Exception, SystemExit)

_CLOUDPICKLE: dict[type, Reducer] = cloudpickle.Pickler.dispatch_table.maps[0]
_OWN_REDUCER = methodcaller("__reduce_ex__", 5)
_BLAME_DEPTH = 8
_LONGEST_CAUSE = 500
_SCALARS = frozenset((type(None), bool, int, float))
_CONTAINERS = frozenset((dict, list, tuple))
_FRAME_HEADER = 9
# How many values of a message are looked at before it is pickled.
_FIRST_VALUES = 40
_SHORT_STRING = 2**14


class Parcel:
    """A pickle that needs more than a frame, because it is large or has files.

    Large bytes and arrays are pieces of their own, which the pickler hands over without a copy.
    """

    __slots__ = ("files", "pieces", "size")

    def __init__(self, pieces: list[Any], size: int, files: Sequence[Descriptor] = ()) -> None:
        self.pieces = pieces
        self.size = size
        self.files = files

    def __len__(self) -> int:
        return self.size


# As bytes, it fits in a frame.
Payload = bytes | Parcel
# A payload inside another message, as in a batch.
Packed = tuple[bytes, Sequence[Descriptor]]


def as_payload(data: bytes, files: Sequence[Descriptor] = ()) -> Payload:
    return Parcel([data], len(data), files) if files or len(data) > INLINE_LIMIT else data


def pack(payload: Payload) -> Packed:
    """The result stays as it is when the caller changes a bytearray or an array."""
    if isinstance(payload, bytes):
        return payload, ()
    return b"".join(payload.pieces), payload.files


def snapshot(payload: Payload) -> Payload:
    return as_payload(*pack(payload))


def unpack(data: Any, files: Sequence[Descriptor]) -> Any:
    return pickle.loads(data, buffers=files)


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


class _TooManyFiles(BaseException):
    """Stops a pickler."""


class _Pickler(dict[type, Reducer]):
    """Pickles one message with cloudpickle. It is also that pickler's table of reducers.

    A file's content is copied into the pickle where that is possible: text in a file that can be
    read, and an upload in memory. With `all_on_disk` it is not, for a message that was too large.
    """

    def __init__(self, limit: int, *, all_on_disk: bool = False) -> None:
        self.has_files = False
        self._limit = limit
        self._all_on_disk = all_on_disk
        self._files: list[Descriptor] = []
        self._stand_in: pickle.PickleBuffer | None = None

    def run(self, value: object) -> Payload:
        pickler = cloudpickle.Pickler.__new__(cloudpickle.Pickler)
        pickler.dispatch_table = self
        pickler.__init__(pieces := Pieces(self._limit), 5, self._is_in_band)
        try:
            pickler.dump(value)
        except BaseException as error:
            # The error may be kept, and must not keep the descriptors open.
            self._files.clear()
            pickler.clear_memo()
            traceback.clear_frames(error.__traceback__)
            raise
        if pieces.size > INLINE_LIMIT:
            return Parcel(pieces, pieces.size, self._files)
        return as_payload(b"".join(pieces), self._files)

    def __missing__(self, kind: type) -> Reducer:
        if kind is ContextVar:
            return reduce_variable
        if kind is Descriptor:
            return self._reduce_descriptor
        if kind is io.TextIOWrapper:
            return self._reduce_text_file
        if (reducer := _CLOUDPICKLE.get(kind) or copyreg.dispatch_table.get(kind)) is not None:
            return reducer
        if find_reducer(kind, True) is not None:
            self.has_files = True
            if (reducer := find_reducer(kind, self._all_on_disk)) is not None:
                return reducer
        if issubclass(kind, type):
            raise KeyError(kind)
        # The pickler would do the same without it, but would first ask again for each instance.
        return self.setdefault(kind, _OWN_REDUCER)

    def _reduce_text_file(self, file: io.TextIOWrapper) -> Any:
        """cloudpickle sends a readable one as a StringIO, and programs rely on that."""
        if file is sys.stdout or file is sys.stderr:
            return _CLOUDPICKLE[io.TextIOWrapper](file)
        with contextlib.suppress(pickle.PicklingError, ValueError, OSError):
            if not self._all_on_disk and os.fstat(file.fileno()).st_size <= self._limit:
                self.has_files = True
                return _reduce_to_stringio(file)
        return reduce_file(file)

    def _reduce_descriptor(self, descriptor: Descriptor) -> Any:
        """The pickle gets a buffer that is out of band, and `unpack` supplies the descriptor."""
        if len(self._files) == MAX_FILES:
            raise _TooManyFiles
        self._files.append(descriptor)
        self._stand_in = pickle.PickleBuffer(bytearray())
        return getitem, ((self._stand_in,), 0)

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        return buffer is not self._stand_in


def _reduce_to_stringio(file: io.TextIOWrapper) -> Any:
    """cloudpickle takes a position in bytes for one in characters, and an error moves the file."""
    position = file.tell()
    try:
        rebuild, (copy,) = _CLOUDPICKLE[io.TextIOWrapper](file)
        if position:
            copy.seek(max(0, copy.seek(0, io.SEEK_END) - len(file.read())))
    finally:
        file.seek(position)
    return rebuild, (copy,)


def encode(value: object, limit: int, action: str, values: list[Any] | None = None) -> Payload:
    """`value` is a result, or else a message that holds `values`.

    A few plain values need nothing of cloudpickle, whose pickler costs more to build than they do
    to pickle. A long string is refused here, because a pickler would first encode all of it.
    """
    is_plain = True
    found: list[Any] = [value] if values is None else values
    for each in found:
        if type(each) in _SCALARS:
            continue
        if (kind := type(each)) is str or kind is bytes:
            if len(each) > _SHORT_STRING:
                if len(each) > limit:
                    raise _too_large(len(each), limit, action, values is None)
                is_plain = False
        elif not (kind in _CONTAINERS and len(found) < _FIRST_VALUES and _add_first(found, each)):
            is_plain = False
    if is_plain and INLINE_LIMIT >= len(data := dumps(value, 5)) <= limit:
        return data
    return _encode_any(value, limit, action, values is None)


def encode_batch(value: object, *, has_files: bool) -> Payload:
    """For plain data around packed payloads, each of which has been held to the limit."""
    return _Pickler(sys.maxsize).run(value) if has_files else as_payload(dumps(value, 5))


def _add_first(values: list[Any], container: Any) -> bool:
    """Returns whether there was room for all that the container holds."""
    is_dict = type(container) is dict
    if len(values) + len(container) * (1 + is_dict) <= _FIRST_VALUES:
        values += container
        if is_dict:
            values += container.values()
        return True
    values += islice(container.values() if is_dict else container, _FIRST_VALUES - len(values))
    return False


def _encode_any(value: object, limit: int, action: str, is_result: bool) -> Payload:
    try:
        try:
            return (pickler := _Pickler(limit)).run(value)
        except OverLimit:
            if not pickler.has_files:
                raise
        return _Pickler(limit, all_on_disk=True).run(value)
    except OverLimit as over:
        raise _too_large(over.args[0], limit, action, is_result) from None
    except _TooManyFiles:
        raise too_many_files(action, is_result=is_result) from None
    except PICKLE_ERRORS as error:
        raise SerializationError(
            f"{_subject(action, is_result)} cannot travel: a value of type {_blame(value, limit)} "
            f"cannot be pickled ({describe_error(error):.{_LONGEST_CAUSE}}). Pass plain data taken "
            "from it instead.",
            may_have_run=is_result,
        ) from error


def _subject(action: str, is_result: bool) -> str:
    return f"The {'result of' if is_result else 'call to'} {quote(action)}"


def _too_large(size: int, limit: int, action: str, is_result: bool) -> MessageTooLarge:
    return MessageTooLarge(
        f"{_subject(action, is_result)} takes {size} bytes or more, over the limit of {limit} "
        "bytes. Send less at a time, or raise max_message_size.",
        may_have_run=is_result,
    )


def too_many_files(action: str, *, is_result: bool) -> MessageTooLarge:
    return MessageTooLarge(
        f"{_subject(action, is_result)} has more than {MAX_FILES} open files, which is the limit. "
        "Send fewer at a time.",
        may_have_run=is_result,
    )


def _blame(value: object, limit: int, depth: int = 0) -> str:
    """The type of the outermost value that cannot be pickled and is not a mere container."""
    kind = type(value)
    if kind in (tuple, list, set, dict) and depth < _BLAME_DEPTH:
        parts: Any = value
        for part in parts.values() if kind is dict else parts:
            try:
                _Pickler(limit).run(part)
            except (OverLimit, _TooManyFiles):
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
    elif isinstance(error, OSError) and error.errno == errno.EMFILE:
        remedy = "Send fewer files at a time, or raise ulimit -n."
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
