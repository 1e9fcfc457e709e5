"""Blocking calls for gunicorn + gevent, run in supervised processes under real deadlines."""

from ._caller.invoker import SyncInvoker
from ._core.batching import batched
from ._core.driver import Driver, Request, Worker
from ._core.errors import (
    ActionNotFound,
    ConfigError,
    Error,
    InvokeError,
    InvokeTimeout,
    MessageTooLarge,
    PoolBusy,
    PoolUnavailable,
    RemoteError,
    SerializationError,
    Status,
    WorkerLost,
)
from ._core.integration import Integration
from ._core.version import VERSION
from ._core.worker_info import WorkerInfo
from ._launcher.connect import connect
from ._launcher.gunicorn import attach
from ._launcher.serving import serving

__version__ = VERSION
__all__ = [
    "ActionNotFound",
    "ConfigError",
    "Driver",
    "Error",
    "Integration",
    "InvokeError",
    "InvokeTimeout",
    "MessageTooLarge",
    "PoolBusy",
    "PoolUnavailable",
    "RemoteError",
    "Request",
    "SerializationError",
    "Status",
    "SyncInvoker",
    "Worker",
    "WorkerInfo",
    "WorkerLost",
    "attach",
    "batched",
    "connect",
    "serving",
]
