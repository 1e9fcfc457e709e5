"""The old home of `_integrations.frameworks`."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    return getattr(importlib.import_module("gsyncinvoke._integrations.frameworks"), name)
