"""Finding the running pools, and reading them."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import psutil

from .._core.errors import PoolUnavailable
from .._protocol import runtime
from .._protocol.report import count_waiting, read_workers
from .._protocol.table import Table

_TITLE = "gsyncinvoke: supervisor "


@dataclass(frozen=True)
class RunningPool:
    name: str
    server_pid: int
    supervisor_pid: int
    table_path: str

    def read(self) -> dict[str, Any]:
        table = Table(self.table_path, writable=False)
        waits, runs = table.histograms()
        return {
            "name": self.name,
            "server_pid": self.server_pid,
            "supervisor_pid": self.supervisor_pid,
            "size": table.size[0],
            "waiting": count_waiting(table),
            "refused": sum(table.refused),
            "workers": [asdict(worker) for worker in read_workers(table)],
            "wait_histogram": waits,
            "run_histogram": runs,
        }


def find_pools(temp_dir: str | None) -> list[RunningPool]:
    """Oldest first, so that after a reload a server's last pool of a name is its current one."""
    found = []
    for path in _directories(temp_dir):
        home = runtime.Runtime(path)
        # It may be starting, or may stop at any moment.
        with contextlib.suppress(OSError):
            manifest = home.read_manifest()
            if home.is_supervised() and not manifest["private"]:
                pids = manifest["server_pid"], manifest["supervisor_pid"]
                found += [
                    (manifest["started"], RunningPool(name, *pids, home.table(pool["number"])))
                    for name, pool in manifest["pools"].items()
                ]
    return [pool for _, pool in sorted(found, key=lambda each: each[0])]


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
        title = " ".join(process.info["cmdline"] or ()).rstrip()
        if title.startswith(_TITLE):
            path = title.removeprefix(_TITLE)
            # The second is how a service with a private /tmp is seen from outside.
            paths += [*filter(runtime.is_ours, (path, f"/proc/{process.pid}/root{path}"))][:1]
    return set({os.path.basename(path): path for path in paths}.values())
