"""Switching from one generation to the next, for gunicorn's master and for our own commands."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from time import monotonic

from .._supervisor.lifeline import RESUME, RETIRE, STOP, STOP_NOW
from .._supervisor.spec import Spec
from .generation import Generation, TempDir


class Generations:
    """A server's current generation, and the replaced ones that are still finishing their work."""

    def __init__(self) -> None:
        self.current: Generation | None = None
        self._all: list[Generation] = []
        self._server_id = os.urandom(8).hex()

    def start_next(
        self,
        spec: Spec,
        temp_dir: TempDir,
        env: Mapping[str, str] | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Generation:
        """Start a generation and retire the current one. If the start raises, nothing changes."""
        self._forget_ended()
        new = Generation(
            replace(spec, server_id=self._server_id, started=monotonic()), temp_dir, env
        )
        self._all.append(new)
        new.start(meanwhile)
        if self.current is not None:
            # Not left to the lifeline, which an old web worker may hold for a long time.
            self.current.send(RETIRE)
            self.current.release()
        self.current = new
        return new

    def set_retired(self, retired: bool) -> None:
        """Stop or resume the current generation's dispatchers."""
        if self.current is not None:
            self.current.send(RETIRE if retired else RESUME)

    def ensure_supervisor(self) -> None:
        """Call it often in a process that makes no calls."""
        self._forget_ended()
        if self.current is not None:
            self.current.ensure_supervisor()

    def stop_now(self) -> None:
        """Stop without waiting for calls or items. Safe in a signal handler."""
        for generation in self._all:
            generation.send(STOP_NOW)

    def stop(self, seconds: float) -> None:
        """Stop every generation, and wait that long for their running items."""
        give_up = monotonic() + seconds
        for generation in self._all:
            generation.send(STOP)
        for generation in self._all:
            generation.stop(give_up - monotonic())

    def close(self) -> None:
        """In a forked process that must not keep any generation alive."""
        self.current = None
        while self._all:
            self._all.pop().close()

    def _forget_ended(self) -> None:
        for old in [each for each in self._all if each is not self.current]:
            if not old.is_running():
                self._all.remove(old)
                old.close()
