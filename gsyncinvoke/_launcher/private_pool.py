"""Starting a pool that no module defines, for the process that starts it."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from time import monotonic
from typing import Any

from .._caller.caller import Caller
from .._caller.client import Client
from .._core.settings import Settings
from .._protocol.table import State
from .._supervisor.spec import Plan, Spec
from .generation import Generation

_LONGEST_STOP = 15.0


class PrivatePool:
    """A running pool that only this process calls."""

    def __init__(self, client: Client, settings: Settings, directory: str) -> None:
        #: Open only to this user, and removed with the pool.
        self.directory = directory
        self._client = client
        self._caller = Caller(client, settings)

    def call(
        self,
        action: str,
        args: tuple[Any, ...],
        timeout: float,
        queue_timeout: float | None = None,
        slot: int | None = None,
    ) -> Any:
        """If `queue_timeout` is set, time in the queue does not count against `timeout`.

        If `slot` is set, the call waits for that slot's worker.
        """
        invocation: Any = (action, None, args, {})
        return self._caller.call(invocation, timeout, monotonic(), queue_timeout, slot)

    def is_free(self, slot: int) -> bool:
        """Whether that slot's worker would begin a call now."""
        table = self._client.table
        return table.state[slot] == State.IDLE and not table.retire[slot]

    def worker(self, slot: int) -> tuple[int, int]:
        """Names the process that is in that slot now, and no later one."""
        return slot, self._client.table.incarnation[slot]

    def may_still_work(self, worker: tuple[int, int]) -> bool:
        """Whether it is in a call, or has been neither found clean after one nor seen to die."""
        state = self._client.table.state[worker[0]]
        return state in (State.BUSY, State.STOPPING) and self.worker(worker[0]) == worker

    def last_stack(self, worker: tuple[int, int]) -> str:
        """faulthandler's text, if that worker or a later one has died or was killed in a call."""
        with contextlib.suppress(OSError, ValueError):
            text = Path(self.directory, f"stack.{worker[0]}").read_text("utf-8")
            if int(text.partition("\n")[0]) >= worker[1]:
                return text
        return ""

    def retire(self, slot: int) -> None:
        """Replace that slot's worker after its call."""
        self._client.retire(slot)

    def renew(self) -> None:
        for worker in self._client.worker_info():
            self.retire(worker.index)


@contextlib.contextmanager
def start_pool(
    settings: Settings,
    factory: str,
    argument: Any,
    spec: Spec,
    temp_dir: str | os.PathLike[str] | None,
) -> Iterator[PrivatePool]:
    """Run a pool while the block runs. Raises ConfigError or OSError if it cannot start.

    `factory` is "module:function". Each worker calls it with `argument`, which is JSON, and gets
    what builds its driver. `spec` gives the workers their path, user and log.
    """
    generation = Generation(replace(spec, is_private=True, watch=False), temp_dir)
    try:
        plan = Plan([settings], factory=factory, argument=argument)
        generation.runtime.write_manifest({"private": True, "plan": asdict(plan)})
        generation.start()
        with contextlib.closing(Client(generation.binding, settings.name, 0, None)) as client:
            yield PrivatePool(client, settings, generation.runtime.path)
    finally:
        generation.stop(_LONGEST_STOP)
