"""Noticing edits to the application's source, in development."""

import contextlib
import os
import time
from importlib.util import cache_from_source

INTERVAL = 0.2


class Watch:
    def __init__(self) -> None:
        self._stamps: dict[str, int | None] = {}

    def add(self, files: list[str], imported_within: float) -> None:
        now = time.time_ns()
        for path in set(files) - self._stamps.keys():
            stamp = _stamp(path)
            if stamp is not None:
                # Edited since the import began, it may not be what was imported.
                self._stamps[path] = -1 if 0 <= now - stamp < imported_within * 1e9 else stamp

    def changed(self) -> list[str]:
        edited = [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]
        for path in edited:
            self._stamps[path] = _stamp(path)
            # Python dates its bytecode in whole seconds, and could take the old for current.
            with contextlib.suppress(OSError, NotImplementedError):
                os.unlink(cache_from_source(path))
        return edited


def _stamp(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
