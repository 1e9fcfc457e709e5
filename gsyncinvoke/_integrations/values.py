"""Values that are carried only to be shown."""

import pickle
from collections.abc import Mapping
from typing import Any

_PLAIN = (str, int, float, bool, type(None))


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
