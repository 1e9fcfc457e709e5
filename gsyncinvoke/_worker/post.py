"""What the supervisor tells a new worker."""

from dataclasses import dataclass

from .._shared.log import LogFile
from .._shared.runtime import Runtime
from .._shared.settings import Settings


@dataclass(frozen=True)
class Post:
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
