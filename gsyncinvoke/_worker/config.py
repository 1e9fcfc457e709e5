"""What the supervisor tells a new worker."""

from dataclasses import dataclass

from .._core.settings import Settings
from .._os.log import LogFile
from .._protocol.runtime import Runtime


@dataclass(frozen=True)
class WorkerConfig:
    runtime: Runtime
    number: int
    row: int
    settings: Settings
    modules: list[str]
    # "module:function" that builds the driver, for a pool that the modules do not define.
    factory: str | None
    max_calls: int | None
    log_file: LogFile
    watch: bool

    def label(self, pid: int) -> str:
        return f"Pool {self.settings.name!r} worker {self.row} (pid {pid})"
