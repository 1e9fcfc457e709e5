"""What a launcher tells its supervisor, at the start and later, and the plan that results."""

import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from .._core.errors import ConfigError
from .._core.settings import Settings
from .._core.version import VERSION
from .._os import native
from .._os.log import LogFile, LogTarget
from .._protocol.runtime import Runtime

if TYPE_CHECKING:
    from .._os.children import Children

STOP = b"s"
STOP_NOW = b"n"  # Stop, and wait for no call or item.
RETIRE = b"r"  # A newer generation runs the services.
RESUME = b"c"  # Undoes RETIRE.


@dataclass(frozen=True)
class Plan:
    """The pools and services that a generation runs."""

    pools: list[Settings]
    # Each has a name, an entry and that entry's argument.
    services: list[dict[str, Any]] = field(default_factory=list)
    # For a private pool: the "module:function" that gives its driver, and that function's argument.
    factory: str | None = None
    argument: Any = None

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Plan":
        return cls(**{**data, "pools": [Settings(**pool) for pool in data["pools"]]})


@dataclass(frozen=True)
class Spec:
    """What a launcher tells a supervisor. It is on the command line, so it holds no secret."""

    modules: list[str]
    # As gunicorn was given it, such as "shop:create_app('prod')".
    application: str | None = None
    run_tasks: bool = True
    # The named queues that its dispatchers serve. None for all.
    queues: list[str] | None = None
    watch: bool = False
    # The seconds for which a greenlet may hold a web worker's hub without being reported.
    report_blocking: float | None = None
    log: LogTarget = field(default_factory=LogTarget)
    uid: int = field(default_factory=os.geteuid)
    gid: int = field(default_factory=os.getegid)
    initgroups: bool = False
    # A private generation runs one pool for its launcher, which has put the plan in the manifest.
    # It has no standby.
    is_private: bool = False
    path: list[str] = field(default_factory=lambda: [os.path.abspath(p) for p in sys.path])
    cwd: str = field(default_factory=os.getcwd)
    server_pid: int = field(default_factory=os.getpid)
    # The addresses that gunicorn listens on, except those that another server could have too.
    addresses: list[str] = field(default_factory=list)
    # After USR2, the master that has started this server.
    old_master_pid: int | None = None
    server_started: float = 0.0
    # The same for every generation of one server. A pid may be reused, or be another container's.
    server_id: str = ""
    started: float = field(default_factory=time.monotonic)
    version: str = VERSION

    def dump(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def parse(cls, text: str) -> "Spec":
        data = json.loads(text)
        if data["version"] != VERSION:
            raise ConfigError(
                f"The server runs gsyncinvoke {data['version']}, but {VERSION} is now installed. "
                "Restart the server, or upgrade it with USR2."
            )
        return cls(**{**data, "log": LogTarget(**data["log"])})


@dataclass(frozen=True)
class Origin:
    """How a server was started. `connect` recognises it by this after a restart."""

    modules: Sequence[str] = ()
    application: str | None = None
    cwd: str | None = None
    addresses: Sequence[str] = ()
    old_master_pid: int | None = None
    started: float = 0.0

    @classmethod
    def of(cls, spec: Spec) -> "Origin":
        return cls(
            spec.modules,
            spec.application,
            spec.cwd,
            spec.addresses,
            spec.old_master_pid,
            spec.server_started,
        )


@dataclass(frozen=True)
class Resources:
    """What every part of a running supervisor shares."""

    spec: Spec
    runtime: Runtime
    children: "Children"
    log_file: LogFile


def drop_counts_path(runtime: Runtime) -> str:
    return f"{runtime.path}/dropped"


class Lifeline:
    """The supervisor's end of the two pipes from its launcher, and what it has read on them.

    Nothing is written to the lifeline: the generation ends when its last holder closes it. Commands
    have a pipe of their own, so that a launcher that has released the lifeline can still send them.
    """

    def __init__(self, lifeline: int, commands: int, children: "Children") -> None:
        self._children = children
        self._commands = commands
        self._open = [lifeline, commands]
        self.stopping = False
        # False if it stops only because the lifeline has closed, while its server goes on.
        self.server_stops = False
        self.stop_now = False
        self.retired = False
        for fd in self._open:
            children.also_wait_for(fd, True)

    def listen(self) -> None:
        for fd in [fd for fd in self._open if native.wait_readable(fd, 0)]:
            if not (heard := os.read(fd, 2**16)):
                self._open.remove(fd)
                self._children.also_wait_for(fd, False)
            self.stop_now = self.stop_now or STOP_NOW in heard
            if self.stop_now or STOP in heard or (not heard and fd == self._commands):
                self.server_stops = True
            self.stopping = self.stopping or self.server_stops or not heard
            if RETIRE in heard or RESUME in heard:
                self.retired = heard.rfind(RETIRE) > heard.rfind(RESUME)
