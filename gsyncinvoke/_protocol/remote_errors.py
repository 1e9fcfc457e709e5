"""Exceptions on their way from a worker to a caller, with their tracebacks and causes."""

import copyreg
import io
import pickle
import traceback
from types import FunctionType, TracebackType
from typing import Any, NamedTuple

import cloudpickle
import tblib

from .._core.errors import RemoteError
from .._core.text import describe_error

_MAX_FRAMES = 100
_MAX_CAUSES = 10
_MAX_SUMMARY = 4000


class Failure(NamedTuple):
    """Each exception of a chain is pickled apart, so that a bad one spoils only itself."""

    pickled: bytes | None
    summary: str
    frames: dict[str, Any] | None
    cause: "Failure | None"
    is_direct_cause: bool


def pack(error: BaseException, limit: int, depth: int = 0) -> Failure:
    summary = describe_error(error)[:_MAX_SUMMARY]
    pickled = None
    # Raising KeyboardInterrupt or GreenletExit in the caller would stop the wrong thing.
    if isinstance(error, Exception):
        try:
            _Pickler(file := io.BytesIO(), 5).dump(error)
        except Exception as problem:
            summary += f" (it cannot be pickled: {describe_error(problem)})"
        else:
            if file.tell() <= limit:
                pickled = file.getvalue()
            else:
                summary += f" (it takes {file.tell()} bytes; max_message_size is {limit})"
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return Failure(
        pickled,
        summary,
        _last_frames(error.__traceback__),
        pack(cause, limit, depth + 1) if cause is not None and depth < _MAX_CAUSES else None,
        error.__cause__ is not None,
    )


def unpack(failure: Failure) -> Exception:
    error: Exception = RemoteError(failure.summary)
    if failure.pickled is not None:
        try:
            rebuilt = pickle.loads(failure.pickled)
        except Exception as problem:
            error = RemoteError(f"{failure.summary} (not rebuilt: {describe_error(problem)})")
        else:
            error = rebuilt if isinstance(rebuilt, Exception) else error
    if failure.cause is not None:
        link = "__cause__" if failure.is_direct_cause else "__context__"
        # Not setattr: a frozen dataclass can be an exception.
        BaseException.__setattr__(error, link, unpack(failure.cause))
    if failure.frames is None:
        return error
    return error.with_traceback(tblib.Traceback.from_dict(failure.frames).as_traceback())


def _last_frames(trace: TracebackType | None) -> dict[str, Any] | None:
    last = None
    for frame, line in reversed(list(traceback.walk_tb(trace))[-_MAX_FRAMES:]):
        # The alarm can land on a loop's jump, which has no line.
        last = TracebackType(last, frame, frame.f_lasti, line or frame.f_code.co_firstlineno)
    try:
        return None if last is None else dict(tblib.Traceback(last).to_dict())
    except Exception:
        return None


def _written_in_python(kind: type, *methods: str) -> bool:
    return any(isinstance(getattr(kind, name), FunctionType) for name in methods)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """By default an exception is rebuilt as ``cls(*args)``, which fails or garbles the message
    whenever ``__init__`` takes anything but ``args``. This goes round ``__init__``."""

    def reducer_override(self, value: object) -> Any:
        kind = type(value)
        if (
            isinstance(value, BaseException)
            and kind not in copyreg.dispatch_table
            and not _written_in_python(kind, "__reduce__", "__reduce_ex__")
        ):
            reduced: Any = value.__reduce__()
            maker, args, *rest = reduced
            if maker is kind:
                state = dict(rest[0] or {}) if rest else {}
                for name in copyreg._slotnames(kind):  # type: ignore[attr-defined]
                    if hasattr(value, name):
                        state[name] = getattr(value, name)
                return _rebuild, (kind, args), state or None, None, None, _restore
        return super().reducer_override(value)


def _rebuild(kind: Any, args: tuple[object, ...]) -> Any:
    base = kind
    while _written_in_python(base, "__new__", "__init__"):
        base = base.__base__
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error


def _restore(error: Any, state: dict[str, object]) -> None:
    if type(error).__setstate__ is not BaseException.__setstate__:
        error.__setstate__(state)
    else:
        for name, value in state.items():
            BaseException.__setattr__(error, name, value)
