"""What a supervisor is told when it is launched, and the plan that it then keeps to."""

import json
import os
import sys
import time
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from .._core import discovery
from .._core.errors import ConfigError
from .._core.settings import Settings
from .._core.version import VERSION
from .._os.log import LogFile, LogTarget
from .._protocol.runtime import Runtime

if TYPE_CHECKING:
    from .._os.children import Children


@dataclass(frozen=True)
class Plan:
    """The pools and services that a generation runs."""

    pools: list[Settings]
    # Each has a name, an entry and that entry's argument.
    services: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Plan":
        return cls([Settings(**pool) for pool in data["pools"]], data["services"])


@dataclass(frozen=True)
class Spec:
    """What a launcher tells a supervisor. It is on the command line, so it holds no secret."""

    modules: list[str]
    # As gunicorn was given it, such as "shop:create_app('prod')".
    application: str | None = None
    run_tasks: bool = True
    watch: bool = False
    log: LogTarget = field(default_factory=LogTarget)
    uid: int = field(default_factory=os.geteuid)
    gid: int = field(default_factory=os.getegid)
    initgroups: bool = False
    # A private generation serves one pool for one process, which gives its settings and its
    # driver's factory, and ends when its supervisor does.
    private_pool: Settings | None = None
    private_factory: str | None = None
    path: list[str] = field(default_factory=lambda: [os.path.abspath(p) for p in sys.path])
    cwd: str = field(default_factory=os.getcwd)
    server_pid: int = field(default_factory=os.getpid)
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
        pool = data["private_pool"] and Settings(**data["private_pool"])
        return cls(**{**data, "log": LogTarget(**data["log"]), "private_pool": pool})


@dataclass(frozen=True)
class Host:
    """What every part of a running supervisor shares."""

    spec: Spec
    runtime: Runtime
    children: "Children"
    log_file: LogFile


def write_factory(runtime: Runtime, factory: str, argument: Any) -> None:
    """In a file, because an argument may be large or secret, and a command line is neither."""
    with open(f"{runtime.path}/factory", "w", encoding="utf-8") as file:
        json.dump([factory, argument], file)


def load_factory(place: tuple[Runtime, list[str]]) -> Any:
    runtime, _ = place
    with open(f"{runtime.path}/factory", encoding="utf-8") as file:
        factory, argument = json.load(file)
    return discovery.resolve(factory)(argument)


def drop_counts_path(runtime: Runtime) -> str:
    return f"{runtime.path}/dropped"
