"""What the supervisor tells a new worker."""

from dataclasses import dataclass
from typing import Any

from .._core.settings import Settings
from .._os.log import LogFile
from .._protocol.runtime import Runtime


@dataclass(frozen=True)
class WorkerConfig:
    """One worker's place, settings and code."""

    runtime: Runtime
    number: int  # of the pool, within its generation
    slot: int
    settings: Settings
    modules: list[str]
    # For a pool that the modules do not define: a "module:function" that takes `argument`, and
    # returns what builds the driver.
    factory: str | None
    argument: Any
    max_calls: int | None
    log_file: LogFile
    watch: bool

    def label(self, pid: int) -> str:
        return f"Pool {self.settings.name!r} worker {self.slot} (pid {pid})"
