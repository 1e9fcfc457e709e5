"""Exceptions on their way from a worker to a caller, with their tracebacks, causes and members.

Attributes are set through BaseException itself, because a frozen dataclass can be an exception.
"""

import pickle
import traceback
from types import TracebackType
from typing import Any, NamedTuple

import tblib

from .._core.errors import InvokeError, RemoteError
from .._core.text import describe_error
from . import exception_pickling
from .codec import PICKLE_ERRORS, OverLimit, Payload, as_payload

_MAX_FRAMES = 100
_MAX_DEPTH = 20
_MAX_SUMMARY = 4000
_MAX_NAMED_PARTS = 10
# What a PackedError takes besides its parts.
_OVERHEAD = 100

_set = BaseException.__setattr__


class PackedError(NamedTuple):
    """One exception. Each is pickled apart, so that a bad one spoils only itself."""

    pickled: bytes | None
    summary: str
    dropped: list[str]
    frames: dict[str, Any] | None
    members: "list[PackedError]"
    cause: "PackedError | None"
    is_direct_cause: bool


def encode(error: BaseException, limit: int, *, may_have_run: bool) -> Payload:
    data = pickle.dumps((_Packer(limit).pack(error, 0), may_have_run), 5)
    # Its frames hold the arguments in a cycle, and an idle worker collects no garbage.
    _set(error, "__traceback__", None)
    return as_payload(data)


def decode(message: tuple[PackedError, bool]) -> Exception:
    error = _unpack(message[0], {})
    if isinstance(error, InvokeError):
        # The error may be from a nested call to another pool, and have that call's value.
        _set(error, "may_have_run", message[1])
    return error


class _Packer:
    """Packs an exception and all that it links to, within one limit for all of them.

    The exception itself comes first, and always has at least its summary.
    """

    def __init__(self, limit: int) -> None:
        self._limit = self._room = limit
        # None while that exception is being packed, which is how a cycle is cut.
        self._packed: dict[int, PackedError | None] = {}

    def pack(self, error: BaseException, depth: int) -> PackedError:
        self._packed[id(error)] = None
        summary = describe_error(error)[: min(_MAX_SUMMARY, max(self._limit // 8, _OVERHEAD))]
        self._room -= len(summary) + _OVERHEAD
        frames = self._frames(error.__traceback__)
        members = _members(error)
        pickled, dropped, packed_members = None, list[str](), []
        # Raising KeyboardInterrupt or GreenletExit in the caller would stop the wrong thing.
        if isinstance(error, Exception):
            try:
                pickled, dropped = exception_pickling.dumps(error, members, self._room)
                self._room -= len(pickled)
                packed_members = [self._member(member, depth + 1) for member in members]
            except OverLimit:
                pickled = None
                summary += f" (it does not fit in max_message_size, {self._limit} bytes)"
            except PICKLE_ERRORS as problem:
                summary += f" (it cannot be pickled: {describe_error(problem)})"
        is_direct = error.__cause__ is not None
        hides_context = error.__suppress_context__
        cause = error.__cause__ if is_direct else None if hides_context else error.__context__
        packed = self._packed[id(error)] = PackedError(
            pickled,
            summary,
            dropped[:_MAX_NAMED_PARTS],
            frames,
            packed_members,
            None if cause is None else self._linked(cause, depth + 1),
            is_direct,
        )
        return packed

    def _linked(self, error: BaseException, depth: int) -> PackedError | None:
        if id(error) in self._packed:
            return self._packed[id(error)]
        return self.pack(error, depth) if depth < _MAX_DEPTH and self._room > _MAX_SUMMARY else None

    def _member(self, error: BaseException, depth: int) -> PackedError:
        if (packed := self._linked(error, depth)) is not None:
            return packed
        summary = describe_error(error)[:_OVERHEAD]
        self._room -= len(summary) + _OVERHEAD
        if self._room < 0:
            raise OverLimit
        return PackedError(None, summary, [], None, [], None, False)

    def _frames(self, trace: TracebackType | None) -> dict[str, Any] | None:
        last = None
        for frame, line in reversed(list(traceback.walk_tb(trace))[-_MAX_FRAMES:]):
            # The alarm can land on a loop's jump, which has no line: None, or -1 in older Pythons.
            known = max(line or 0, 0) or frame.f_code.co_firstlineno
            last = TracebackType(last, frame, frame.f_lasti, known)
        try:
            frames = None if last is None else dict(tblib.Traceback(last).to_dict())
            size = len(pickle.dumps(frames, 5))
        except Exception:
            return None
        if size > self._room * 3 // 4:
            return None
        self._room -= size
        return frames


def _members(error: BaseException) -> tuple[BaseException, ...]:
    # By name, so that the backport for Python 3.10 counts too.
    is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__)
    return tuple(error.exceptions) if is_group else ()  # type: ignore[attr-defined]


def _unpack(packed: PackedError, known: dict[int, Exception]) -> Exception:
    if id(packed) not in known:
        error = known[id(packed)] = _rebuild(
            packed, [_unpack(member, known) for member in packed.members]
        )
        if packed.cause is not None:
            link = "__cause__" if packed.is_direct_cause else "__context__"
            _set(error, link, _unpack(packed.cause, known))
        if packed.frames is not None:
            _set(error, "__traceback__", tblib.Traceback.from_dict(packed.frames).as_traceback())
    return known[id(packed)]


def _rebuild(packed: PackedError, members: list[Exception]) -> Exception:
    if packed.pickled is None:
        return RemoteError(packed.summary)
    try:
        error = exception_pickling.loads(packed.pickled, members)
    except PICKLE_ERRORS as problem:
        return RemoteError(f"{packed.summary} (not rebuilt: {describe_error(problem)})")
    if not isinstance(error, Exception):
        return RemoteError(packed.summary)
    if packed.dropped:
        note = f"These parts could not travel from the worker: {', '.join(packed.dropped)}."
        if describe_error(error)[:_OVERHEAD] != packed.summary[:_OVERHEAD]:
            error = _with_text(error, packed.summary.partition(": ")[2])
        _set(error, "__notes__", [*vars(error).get("__notes__", ()), note])
    return error


def _with_text(error: Exception, text: str) -> Exception:
    """Its own `__str__` needs a part that was dropped, so a subclass of the same name has one."""
    kind: Any = type(error)
    try:
        members = {"__str__": lambda _: text, "__slots__": (), "__module__": kind.__module__}
        twin = type(kind)(kind.__name__, (kind,), {**members, "__qualname__": kind.__qualname__})
        _set(error, "__class__", twin)
    except Exception:
        pass  # A built-in class, or one that refuses subclasses. It keeps the text that it has.
    return error
