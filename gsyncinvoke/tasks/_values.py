"""Users' values on their way into the database and out.

JSON is stored as ASCII, so that it survives any character set, and so do NUL and lone surrogates.

A value that holds a UUID, Decimal, datetime or date is stored as "+" and then JSON. No JSON starts
with "+", so no plain value can be taken for one. In that JSON, such a part is an object like
{"$date": "2030-01-31"}, and a key of the user's that starts with "$" gets a second "$".
"""

import json
import re
from collections.abc import Callable
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from operator import attrgetter
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from .._core.errors import ConfigError, quote
from ._model import TaskNotFound, TaskStatus

LARGEST_VALUE = 2**20
LONGEST_LABEL = 255
_DEEPEST = 100
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_MILLISECOND = timedelta(milliseconds=1)
_FIRST_STAMP, _LAST_STAMP = -62135596800000, 253402300799999
# Of the types that JSON lacks, only an Enum reaches an encoder.
_COMPACT: dict[str, Any] = {"separators": (",", ":"), "default": attrgetter("value")}
_ENCODER = json.JSONEncoder(allow_nan=False, **_COMPACT)
_TYPED = "+"
_UNSTORABLE = re.compile(r"[\0\ud800-\udfff]")


def to_json(value: object, what: str) -> str:
    """The text to store. `what` names the value in an error."""
    check = _Check(what)
    try:
        check.visit(value, 0)
        if check.is_typed:
            value = _add_tags(value)
        text = _ENCODER.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"{what} must be JSON: {error}. Use only dict, list, str, int, float, bool, None, "
            "UUID, Decimal, datetime and date."
        ) from None
    if len(text) > LARGEST_VALUE:
        # The limit is on UTF-8, which can be a third as long as ASCII with escapes.
        plain = json.dumps(value, ensure_ascii=False, **_COMPACT)
        if len(plain.encode(errors="surrogatepass")) > LARGEST_VALUE:
            raise _too_large(what)
    return _TYPED + text if check.is_typed else text


def parse_json(text: str) -> Any:
    """The value that `to_json` stored. Raises ValueError if the text is damaged."""
    try:
        if text.startswith(_TYPED):
            return json.loads(text[1:], object_hook=_remove_tags)
        return json.loads(text)
    except (ArithmeticError, AttributeError, RecursionError, TypeError) as error:
        raise ValueError(str(error)) from None


def from_json(text: str) -> Any:
    """For showing. A damaged value is shown as it is stored."""
    try:
        return parse_json(text)
    except ValueError:
        return text


def display_json(value: object, **options: Any) -> str:
    """Ordinary JSON, for people and other programs. A UUID, Decimal or time becomes a string."""
    return json.dumps(
        value, default=lambda v: v.isoformat() if isinstance(v, date) else str(v), **options
    )


class _Check:
    """A walk over a value, which stops as soon as the value is certain to be too large."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._room = LARGEST_VALUE
        self.is_typed = False

    def visit(self, value: object, depth: int) -> None:
        if depth > _DEEPEST:
            raise ValueError(f"it is nested more than {_DEEPEST} deep")
        if isinstance(value, str):
            self._take(len(value) + 2)
        elif isinstance(value, int):
            self._take(value.bit_length() // 4 or 1)
        elif isinstance(value, dict):
            self._take(2 * len(value) + 1)
            for key, part in value.items():
                if not isinstance(key, str):
                    kind = type(key).__name__
                    raise TypeError(f"a key of type {kind} would come back as a string")
                self._take(len(key) + 2)
                self.visit(part, depth + 1)
        elif isinstance(value, (list, tuple)):
            self._take(len(value) + 1)
            for part in value:
                self.visit(part, depth + 1)
        elif value is None or isinstance(value, float):
            self._take(3)
        elif isinstance(value, (UUID, Decimal, date)):
            self._take(len(str(value)))
            self.is_typed = True
        elif isinstance(value, Enum):
            self.visit(value.value, depth + 1)
        else:
            raise TypeError(f"it holds a value of type {type(value).__name__}")

    def _take(self, least_bytes: int) -> None:
        self._room -= least_bytes
        if self._room < 0:
            raise _too_large(self._what)


def _too_large(what: str) -> ConfigError:
    return ConfigError(
        f"{what} is over the limit of {LARGEST_VALUE} bytes (1 MiB) as JSON. "
        "Store the data elsewhere, and pass its id."
    )


def _add_tags(value: object) -> object:
    if isinstance(value, dict):
        return {"$" * key.startswith("$") + key: _add_tags(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [_add_tags(part) for part in value]
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, Enum):
        return _add_tags(value.value)
    if isinstance(value, datetime):
        zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
        return {"$datetime": [datetime.isoformat(value), zone, value.fold]}
    if isinstance(value, date):
        return {"$date": date.isoformat(value)}
    return {"$uuid" if isinstance(value, UUID) else "$decimal": str(value)}


def _read_datetime(parts: list[Any]) -> datetime:
    text, zone, fold = parts
    moment = datetime.fromisoformat(text).replace(fold=fold)
    try:
        named = moment.replace(tzinfo=ZoneInfo(zone)) if zone else moment
    except ZoneInfoNotFoundError:
        return moment
    # This host may have other rules for the zone. The instant matters more than the zone's name.
    return named if named.utcoffset() == moment.utcoffset() else moment


_READERS: dict[str, Callable[[Any], object]] = {
    "$uuid": UUID,
    "$decimal": Decimal,
    "$datetime": _read_datetime,
    "$date": date.fromisoformat,
}


def _remove_tags(mapping: dict[str, Any]) -> object:
    if len(mapping) == 1 and (tag := next(iter(mapping))) in _READERS:
        return _READERS[tag](mapping[tag])
    return {key.removeprefix("$"): part for key, part in mapping.items()}


def check_label(name: str, value: object) -> None:
    if value is None:
        return
    if not isinstance(value, str):
        raise ConfigError(f"{name} is of type {type(value).__name__}. Pass a string: str({name}).")
    if len(value) > LONGEST_LABEL or _UNSTORABLE.search(value):
        raise ConfigError(
            f"{name} cannot be stored. Use at most {LONGEST_LABEL} characters of valid Unicode, "
            "with no NUL."
        )


def check_name(what: str, name: object) -> None:
    if not (isinstance(name, str) and name and name == name.strip()):
        raise ConfigError(f"{what} is {quote(name)}. Give text with no space at either end.")
    check_label(what, name)


def check_id(task_id: object) -> int:
    if isinstance(task_id, str) and task_id.strip().isdecimal() and len(task_id) < 40:
        task_id = int(task_id)
    if isinstance(task_id, bool) or not isinstance(task_id, int) or not 0 < task_id < 2**63:
        raise not_found(task_id)
    return task_id


def not_found(task_id: object) -> TaskNotFound:
    return TaskNotFound(
        f"There is no task {quote(task_id)}. Ids come from submit(); it may be pruned."
    )


def check_status(status: object) -> TaskStatus:
    name = status.strip().lower() if isinstance(status, str) else status
    try:
        return TaskStatus("cancelled" if name == "canceled" else name)
    except ValueError:
        raise ConfigError(
            f"status is {quote(status)}. Use one of {', '.join(TaskStatus)}."
        ) from None


def check_age(name: str, age: object) -> float:
    """Returns its seconds."""
    if not isinstance(age, timedelta) or age < timedelta(0):
        raise ConfigError(
            f"{name} is {quote(age)}. Pass a timedelta of zero or more, such as timedelta(days=30)."
        )
    return age.total_seconds()


def start_time(run_at: object) -> dict[str, int]:
    """For a new row: a time, or a delay by the database's clock. Both are rounded up."""
    if run_at is None:
        return {"run_at": 0}
    if isinstance(run_at, timedelta):
        if run_at > datetime.max - datetime.now():
            raise ConfigError("run_at is after the year 9999. Give an earlier time.")
        return {"run_at": 0, "delay": max(0, -(run_at // -_MILLISECOND))}
    if not isinstance(run_at, datetime) or run_at.utcoffset() is None:
        raise ConfigError(
            f"run_at is {quote(run_at)}. Pass a timedelta, or a datetime with a time zone, such as "
            "datetime.now(timezone.utc) + timedelta(hours=1)."
        )
    return {"run_at": -((_EPOCH - run_at) // _MILLISECOND)}


def from_milliseconds(stamp: int) -> datetime:
    """A time in another zone, or after a long wait, may lie outside what UTC can hold."""
    return _EPOCH + min(max(stamp, _FIRST_STAMP), _LAST_STAMP) * _MILLISECOND
