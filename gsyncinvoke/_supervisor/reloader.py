"""Following edits to the application's source, in development."""

import contextlib
import os
import time
from collections.abc import Callable
from importlib.util import cache_from_source

from .._core.errors import ConfigError
from .._os.children import Children
from .._os.log import log
from .probe import Probe
from .spec import Plan, Spec

_POLL_INTERVAL = 0.2


class Reloader:
    """Watches the files that our children have imported, and makes a new plan after an edit."""

    def __init__(self, spec: Spec, children: Children) -> None:
        self._spec = spec
        self._children = children
        self._probe: Probe | None = None
        self._stamps: dict[str, int | None] = {}
        children.on_files = self._watch

    def step(self, on_edit: Callable[[], None], on_plan: Callable[[Plan], None]) -> float:
        """Returns when to call this again."""
        if edited := self._find_edited():
            log.info("Replacing the workers: %s has changed", edited[0])
            on_edit()
            self.close()
            self._probe = Probe(self._spec, self._children)
        try:
            if self._probe is not None and (plan := self._probe.result(time.monotonic())):
                self._probe = None
                on_plan(plan)
        except ConfigError as error:
            self._probe = None
            log.error("%s", error)
        return time.monotonic() + _POLL_INTERVAL

    def close(self) -> None:
        if self._probe is not None:
            self._probe.child.kill()

    def _watch(self, files: list[str], imported_within: float) -> None:
        now = time.time_ns()
        for path in set(files) - self._stamps.keys():
            stamp = _stamp(path)
            if stamp is not None:
                # If it was edited after the import began, the child may have the old text.
                self._stamps[path] = -1 if 0 <= now - stamp < imported_within * 1e9 else stamp

    def _find_edited(self) -> list[str]:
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
