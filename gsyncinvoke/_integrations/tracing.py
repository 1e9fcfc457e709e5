"""What the tracing and logging libraries are told about a call."""

import pickle
from collections.abc import Mapping
from typing import Any

from .._core.driver import current_call

_PLAIN = (str, int, float, bool, type(None))


def describe_span(*, is_task: bool) -> tuple[str, dict[str, Any], float]:
    """Its name, its attributes, and the seconds waited. Never an argument or a result."""
    if (call := current_call.get()) is None:
        return "task", {}, 0.0
    if is_task:
        return call.pool, {"gsyncinvoke.task": call.pool}, 0.0
    action = call.request.action
    attributes = {
        "gsyncinvoke.pool": call.pool,
        "gsyncinvoke.action": action,
        "gsyncinvoke.wait_seconds": call.waited,
    }
    return f"{call.pool}.{action}", attributes, call.waited


def portable(values: Mapping[str, Any]) -> dict[str, Any]:
    """A value that cannot travel goes as its repr, so that a log field never fails a call."""
    return {
        name: value if type(value) in _PLAIN or _can_travel(value) else repr(value)
        for name, value in values.items()
    }


def _can_travel(value: object) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True
