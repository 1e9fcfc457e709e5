"""What `SyncInvoker.worker_info` returns."""

from dataclasses import dataclass
from typing import Literal

StateName = Literal["starting", "idle", "busy", "stopping"]


@dataclass(frozen=True)
class WorkerInfo:
    """One worker at one moment. The counters include the workers that it replaced."""

    index: int
    pid: int
    is_available: bool
    state: StateName
    action: str | None
    busy_for: float | None
    calls: int
    errors: int
    timeouts: int
    restarts: int
    busy_seconds: float
