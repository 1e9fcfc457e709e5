"""Blocking calls for gunicorn + gevent, run in supervised processes under real deadlines."""

from ._caller.invoker import SyncInvoker
from ._shared.errors import (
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
from ._shared.report import WorkerInfo
from ._shared.version import VERSION
from ._supervisor.gunicorn import attach
from ._supervisor.serving import serving
from ._worker.driver import Driver, Request, Worker

__version__ = VERSION
__all__ = [
    "ActionNotFound",
    "ConfigError",
    "Driver",
    "Error",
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
    "serving",
]
