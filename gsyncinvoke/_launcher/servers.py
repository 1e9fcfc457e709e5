"""Finding this user's running servers, and reading their pools."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import psutil

from .._core.errors import PoolUnavailable
from .._os.log import read_drop_counts
from .._protocol import runtime
from .._protocol.report import count_waiting, read_actions, read_histograms, read_workers
from .._protocol.table import Table
from .._supervisor.spec import drop_counts_path
from .generation import BOOT

_TITLE = "gsyncinvoke: supervisor "


@dataclass(frozen=True)
class RunningPool:
    """Where to find one pool of one generation."""

    name: str
    server_pid: int
    supervisor_pid: int
    table_path: str

    def read(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "server_pid": self.server_pid,
            "supervisor_pid": self.supervisor_pid,
            **read_table(Table(self.table_path, writable=False)),
        }


@dataclass(frozen=True)
class RunningGeneration:
    """A generation that has a supervisor, and its manifest at one moment."""

    runtime: runtime.Runtime
    manifest: dict[str, Any]

    @property
    def server_pid(self) -> int:
        return int(self.manifest["server_pid"])

    @property
    def server_id(self) -> str:
        return str(self.manifest.get("server_id", self.server_pid))

    @property
    def state(self) -> str:
        """One of "starting", "serving" and "retired"."""
        return str(self.manifest.get("state", "serving"))

    def pools(self) -> list[RunningPool]:
        pids = self.server_pid, self.manifest["supervisor_pid"]
        return [
            RunningPool(name, *pids, self.runtime.table(pool["number"]))
            for name, pool in self.manifest["pools"].items()
        ]

    def dispatchers(self) -> list[dict[str, Any]]:
        return [
            {"server_pid": self.server_pid, "pid": each["pid"], "state": each["state"]}
            for each in self.manifest.get("services", ())
        ]


def read_table(table: Table) -> dict[str, Any]:
    waits, runs = read_histograms(table)
    return {
        "size": table.current_size(),
        "waiting": count_waiting(table),
        "refused": sum(table.refused),
        "workers": [asdict(worker) for worker in read_workers(table)],
        "actions": {name: asdict(totals) for name, totals in read_actions(table).items()},
        "wait_histogram": waits,
        "run_histogram": runs,
    }


def count_dropped_records(home: runtime.Runtime) -> int:
    try:
        return read_drop_counts(drop_counts_path(home))
    except FileNotFoundError:
        return 0


def find_generations(temp_dir: str | None) -> list[RunningGeneration]:
    """Oldest first."""
    found = []
    for path in _directories(temp_dir):
        home = runtime.Runtime(path)
        # It may be starting, or may stop at any moment.
        with contextlib.suppress(OSError):
            manifest = home.read_manifest()
            if home.is_supervised() and not manifest["private"]:
                found.append(RunningGeneration(home, manifest))
    return sorted(found, key=lambda each: each.manifest["started"])


def find_pools(temp_dir: str | None) -> list[RunningPool]:
    """Oldest first, so that after a reload a server's last pool of a name is its current one."""
    return [pool for generation in find_generations(temp_dir) for pool in generation.pools()]


def read_pools(pools: list[RunningPool]) -> Iterator[tuple[RunningPool, dict[str, Any]]]:
    for pool in pools:
        with contextlib.suppress(OSError, PoolUnavailable):
            yield pool, pool.read()


def _directories(temp_dir: str | None) -> set[str]:
    if temp_dir is not None:
        return {home.path for home in runtime.find(temp_dir)}
    usual = {os.environ.get("TMPDIR") or "/tmp", "/tmp", "/var/tmp"}
    paths = [home.path for parent in usual for home in runtime.find(parent)]
    for process in psutil.process_iter(["cmdline"]):
        if path := _directory_in(process.info["cmdline"] or []):
            # The second is how a service with a private /tmp is seen from outside.
            paths += [*filter(runtime.is_ours, (path, f"/proc/{process.pid}/root{path}"))][:1]
    return set({os.path.basename(path): path for path in paths}.values())


def _directory_in(command: list[str]) -> str | None:
    """A supervisor's title names its directory. On macOS, which has no titles, an argument does."""
    if command[2:3] == [BOOT] and len(command) > 4:
        return command[4]
    title = " ".join(command).rstrip()
    return title.removeprefix(_TITLE) if title.startswith(_TITLE) else None
