"""Users' values on their way into the database and out.

JSON is stored as ASCII, so that it survives any character set, and so do NUL and lone surrogates.
"""

import json
from datetime import datetime, timedelta, timezone
from typing import Any

from .._core.errors import ConfigError
from ._model import TaskNotFound, TaskStatus

LARGEST_VALUE = 2**20
LONGEST_LABEL = 255
_DEEPEST = 100
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_MILLISECOND = timedelta(milliseconds=1)
_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


def to_json(value: object, what: str) -> str:
    try:
        text = _ENCODER.encode(value)
        _check_keys(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"{what} must be JSON: {error}. Use only dict, list, str, int, float, bool and None."
        ) from None
    if len(text) > LARGEST_VALUE:
        plain = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        if (size := len(plain.encode(errors="surrogatepass"))) > LARGEST_VALUE:
            raise ConfigError(
                f"{what} takes {size} bytes as JSON, over the limit of {LARGEST_VALUE} (1 MiB). "
                "Store the data elsewhere, and pass its id."
            )
    return text


def _check_keys(value: object, depth: int = 0) -> None:
    if depth > _DEEPEST:
        raise ValueError(f"it is nested more than {_DEEPEST} deep")
    if isinstance(value, dict):
        for key, part in value.items():
            if not isinstance(key, str):
                raise TypeError(f"a key of type {type(key).__name__} would come back as a string")
            _check_keys(part, depth + 1)
    elif isinstance(value, (list, tuple)):
        for part in value:
            _check_keys(part, depth + 1)


def from_json(text: str) -> Any:
    """For showing. A damaged value is shown as it is stored."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def check_label(name: str, value: object) -> None:
    if value is None:
        return
    if not isinstance(value, str):
        raise ConfigError(f"{name} is of type {type(value).__name__}. Pass a string: str({name}).")
    if len(value) > LONGEST_LABEL or any(c == "\0" or "\ud800" <= c <= "\udfff" for c in value):
        raise ConfigError(
            f"{name} cannot be stored. Use at most {LONGEST_LABEL} characters of valid Unicode, "
            "with no NUL."
        )


def check_id(task_id: object) -> int:
    if isinstance(task_id, str) and task_id.strip().isdecimal() and len(task_id) < 40:
        task_id = int(task_id)
    if isinstance(task_id, bool) or not isinstance(task_id, int) or not 0 < task_id < 2**63:
        raise not_found(task_id)
    return task_id


def not_found(task_id: object) -> TaskNotFound:
    return TaskNotFound(f"There is no task {task_id!r}. Ids come from submit(); it may be pruned.")


def check_status(status: object) -> TaskStatus:
    try:
        return TaskStatus(status.strip().lower() if isinstance(status, str) else status)
    except ValueError:
        raise ConfigError(f"status is {status!r}. Use one of {', '.join(TaskStatus)}.") from None


def to_milliseconds(run_at: object) -> int:
    if not isinstance(run_at, datetime) or run_at.utcoffset() is None:
        raise ConfigError(
            f"run_at is {run_at!r}. Pass a datetime with a time zone, such as "
            "datetime.now(timezone.utc) + timedelta(hours=1)."
        )
    return -((_EPOCH - run_at) // _MILLISECOND)


def from_milliseconds(stamp: int) -> datetime:
    return _EPOCH + stamp * _MILLISECOND
