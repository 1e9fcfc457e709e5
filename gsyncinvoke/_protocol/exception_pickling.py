"""Pickling one exception so that it keeps its class and its text, whatever it holds."""

import copyreg
import io
import pickle
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import cloudpickle

from .._core.text import type_name
from .codec import PICKLE_ERRORS, OverLimit, Pieces

_LONGEST_TEXT = 1000
# How far into its arguments and attributes an exception is searched for parts that can travel.
_DEEPEST = 4
_WIDEST = 100


class Dropped:
    """Stands in for a part of an exception that could not travel, and prints as that part did."""

    def __init__(self, part: object) -> None:
        self.dropped_type = type_name(type(part))
        if isinstance(part, (str, bytes, bytearray)):
            part = part[:_LONGEST_TEXT]
        elif isinstance(part, (tuple, list, dict, set)):
            part = f"<{self.dropped_type} of {len(part)} items>"
        self._texts = [self._text(show, part) for show in (str, repr)]

    def _text(self, show: Any, part: object) -> str:
        try:
            return str(show(part))[:_LONGEST_TEXT]
        except Exception:
            return f"<{self.dropped_type}>"

    def __str__(self) -> str:
        return self._texts[0]

    def __repr__(self) -> str:
        return self._texts[1]

    def __getattr__(self, name: str) -> Any:
        kind = vars(self).get("dropped_type")
        raise AttributeError(f"{name!r} is not available: this {kind} stayed in the worker")


def dumps(
    error: BaseException, members: Sequence[BaseException], limit: int
) -> tuple[bytes, list[str]]:
    """The pickle, and the names of the parts that were dropped. It only refers to `members`.

    Raises OverLimit or one of PICKLE_ERRORS if not even the class can travel.
    """
    salvage = _Salvage(members, limit)
    if (data := salvage.try_dumps(error)) is not None:
        return data, []
    return salvage.dumps(salvage.exception(error, "", 0), limit), salvage.dropped


def loads(data: bytes, members: Sequence[BaseException]) -> Any:
    return _Unpickler(data, members).load()


class _Unpickler(pickle.Unpickler):
    """Puts a group's members back in their places."""

    def __init__(self, data: bytes, members: Sequence[BaseException]) -> None:
        super().__init__(io.BytesIO(data))
        self._members = members

    def persistent_load(self, index: Any) -> Any:
        return self._members[index]


class _ErrorPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """By default an exception is rebuilt as ``cls(*args)``, which fails or garbles the message
    whenever ``__init__`` takes anything but ``args``. This goes round ``__init__``."""

    def __init__(self, file: Pieces, indexes: dict[int, int]) -> None:
        self._indexes = indexes
        super().__init__(file, 5)

    def persistent_id(self, value: object) -> int | None:
        return self._indexes.get(id(value))

    def reducer_override(self, value: object) -> Any:
        kind = type(value)
        if not isinstance(value, BaseException) or kind in copyreg.dispatch_table:
            return super().reducer_override(value)
        if not _written_in_python(kind, "__reduce__", "__reduce_ex__"):
            return _reduce(kind, *_parts(value))
        reduced = value.__reduce_ex__(5)
        if isinstance(reduced, str) or not all(type(arg) is str for arg in value.args):
            return reduced
        # urllib3's errors, for one, rebuild themselves with another text.
        return _rebuild_with_text, (*reduced[:2], value.args), *reduced[2:]


class _Remains:
    """Pickles as an exception with these arguments and attributes."""

    def __init__(
        self, kind: type, maker: Any, args: tuple[Any, ...], state: dict[str, Any]
    ) -> None:
        self._parts = kind, maker, args, state

    def __reduce__(self) -> Any:
        return _reduce(*self._parts)


class _Salvage:
    """Finds the parts of an exception that can travel, and fit in the limit together."""

    def __init__(self, members: Sequence[BaseException], limit: int) -> None:
        self._members = members
        self._indexes = {id(member): index for index, member in enumerate(members)}
        # The rest is for the class, and for what stands in for the dropped parts.
        self._limit = limit
        self._room = limit * 3 // 4
        self.dropped: list[str] = []

    def dumps(self, value: object, limit: int) -> bytes:
        _ErrorPickler(pieces := Pieces(limit), self._indexes).dump(value)
        # A value can pickle and then fail to load.
        loads(data := b"".join(pieces), self._members)
        return data

    def try_dumps(self, value: object, limit: int | None = None) -> bytes | None:
        try:
            return self.dumps(value, self._limit if limit is None else limit)
        except (OverLimit, *PICKLE_ERRORS):
            return None

    def exception(self, error: BaseException, path: str, depth: int) -> _Remains:
        maker, args, state = _parts(error)
        return _Remains(
            type(error),
            maker,
            tuple(self._part(arg, f"{path}args[{at}]", depth) for at, arg in enumerate(args)),
            {name: self._part(part, f"{path}{name}", depth) for name, part in state.items()},
        )

    def _part(self, part: Any, path: str, depth: int) -> Any:
        if (data := self.try_dumps(part, self._room)) is not None:
            self._room -= len(data)
            return part
        if depth < _DEEPEST:
            if isinstance(part, BaseException) and self.try_dumps(type(part)) is not None:
                return self.exception(part, f"{path}.", depth + 1)
            if type(part) in (tuple, list) and len(part) <= _WIDEST:
                parts = (self._part(each, f"{path}[{n}]", depth + 1) for n, each in enumerate(part))
                return type(part)(parts)
            if type(part) is dict and len(part) <= _WIDEST and self.try_dumps([*part]) is not None:
                return {
                    k: self._part(each, f"{path}[{k!r}]", depth + 1) for k, each in part.items()
                }
        self.dropped.append(f"{path} ({type_name(type(part))})")
        return Dropped(part)


def _written_in_python(kind: type, *methods: str) -> bool:
    return any(isinstance(getattr(kind, name), FunctionType) for name in methods)


def _parts(error: BaseException) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """What makes it, its arguments and its attributes, as its nearest base in C sees them."""
    base: Any = type(error)
    while _written_in_python(base, "__reduce__"):
        base = base.__base__
    maker, args, *rest = base.__reduce__(error)
    state = dict(rest[0] or {}) if rest else {}
    for name in copyreg._slotnames(type(error)):  # type: ignore[attr-defined]
        if hasattr(error, name):
            state[name] = getattr(error, name)
    return maker, args, state


def _reduce(kind: type, maker: Any, args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    # A class in C may have a maker of its own, as pydantic's ValidationError has.
    how = (_rebuild, (kind, args)) if maker is kind else (maker, args)
    return *how, state or None, None, None, _restore


def _rebuild_with_text(maker: Any, args: tuple[Any, ...], texts: tuple[str, ...]) -> Any:
    if isinstance(error := maker(*args), BaseException):
        BaseException.__setattr__(error, "args", texts)
    return error


def _rebuild(kind: Any, args: tuple[object, ...]) -> Any:
    base = kind
    while _written_in_python(base, "__new__", "__init__"):
        base = base.__base__
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error


def _restore(error: Any, state: dict[str, object]) -> None:
    # It may be written in C, as psycopg2's is, whose attributes are otherwise read-only.
    has_own = type(error).__setstate__ is not BaseException.__setstate__
    if has_own and not hasattr(error, "__dataclass_fields__"):
        error.__setstate__(state)
    else:
        for name, value in state.items():
            BaseException.__setattr__(error, name, value)
