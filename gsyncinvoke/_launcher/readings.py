"""Finding running servers, and the read model that `status`, the dashboard and the metrics show.

It reads tables and small files, and sends nothing to any process, so it never waits.
"""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import psutil

from .._core import context
from .._core.errors import PoolUnavailable
from .._core.worker_info import WorkerInfo
from .._os import native
from .._os.log import read_drop_counts
from .._protocol import report, runtime
from .._protocol.blocking import BlockingLine, read_lines
from .._protocol.runtime import Runtime
from .._protocol.table import Table
from .._supervisor.spec import Origin, drop_counts_path
from .generation import BOOT

_TITLE = "gsyncinvoke: supervisor "

# Closing a table's file would drop the locks that this process holds on it as a caller. So a
# process that may make calls keeps each table open until its generation has ended.
_kept_tables: dict[str, Table] = {}
_kept_tables_lock = native.RLock()


@dataclass(frozen=True)
class RunningGeneration:
    """A generation that has a supervisor, and its manifest at one moment."""

    runtime: Runtime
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

    @property
    def origin(self) -> Origin:
        return Origin(**self.manifest.get("origin", {}))

    @property
    def pool_names(self) -> list[str]:
        return list(self.manifest["pools"])


def _count_dropped_records(home: Runtime) -> int:
    try:
        return read_drop_counts(drop_counts_path(home))
    except FileNotFoundError:
        return 0


def find_generations(temp_dir: str | None) -> list[RunningGeneration]:
    """Oldest first."""
    found = []
    for path in _directories(temp_dir):
        home = Runtime(path)
        # The generation may have no manifest yet, or may stop at any moment.
        with contextlib.suppress(OSError):
            manifest = home.read_manifest()
            if home.is_supervised() and not manifest["private"]:
                found.append(RunningGeneration(home, manifest))
    return sorted(found, key=lambda each: each.manifest["started"])


def _directories(temp_dir: str | None) -> set[str]:
    if temp_dir is not None:
        return {home.path for home in runtime.find(temp_dir)}
    usual = {os.environ.get("TMPDIR") or "/tmp", "/tmp", "/var/tmp"}
    paths = [home.path for parent in usual for home in runtime.find(parent)]
    for process in psutil.process_iter(["cmdline"]):
        if path := _directory_in(process.info["cmdline"] or []):
            # If the service has a private /tmp, its directory is reached through /proc.
            paths += [*filter(runtime.is_ours, (path, f"/proc/{process.pid}/root{path}"))][:1]
    return set({os.path.basename(path): path for path in paths}.values())


def _directory_in(command: list[str]) -> str | None:
    """A supervisor's title names its directory. On macOS, which has no titles, an argument does."""
    if command[2:3] == [BOOT] and len(command) > 4:
        return command[4]
    title = " ".join(command).rstrip()
    return title.removeprefix(_TITLE) if title.startswith(_TITLE) else None


@dataclass(frozen=True)
class PoolReading:
    """One pool of one generation. Its counters start at zero with the generation."""

    name: str
    server_pid: int
    supervisor_pid: int
    table_path: str
    #: Its generation's: "starting", "serving" or "retired".
    state: str
    #: The workers that it should have now.
    size: int
    #: Every worker that has a process.
    workers: list[WorkerInfo]
    #: The slots whose worker has crashed, been killed or failed to start, and has no successor yet.
    lost: list[int]
    #: The last line of the error, while workers cannot start.
    start_error: str | None
    waiting: int
    restarts: int
    #: Calls that have ended: "ok", "error", "timeout", "lost", and "busy" for those refused.
    outcomes: dict[str, int]
    actions: dict[str, report.ActionTotals]
    #: Calls in each of BUCKETS and beyond the last, and the sum of their times.
    wait_histogram: list[int]
    wait_seconds: float
    run_histogram: list[int]
    run_seconds: float

    @property
    def live(self) -> int:
        return sum(worker.state in ("idle", "busy") for worker in self.workers)

    @property
    def busy(self) -> int:
        return sum(worker.state == "busy" for worker in self.workers)

    @property
    def refused(self) -> int:
        return self.outcomes["busy"]

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "refused": self.refused}


@dataclass(frozen=True)
class DispatcherReading:
    """A dispatcher as its supervisor sees it."""

    pid: int | None
    #: "starting", "running", "frozen" or "stopping".
    state: str


@dataclass(frozen=True)
class ServerReading:
    """One server at one moment. During and after a HUP it has several generations."""

    pid: int
    #: Those that take new calls. While a HUP's pools start, these are still the old ones.
    pools: list[PoolReading]
    #: Those that a HUP is starting.
    starting: list[PoolReading]
    #: Those that a HUP has replaced, and that are still there.
    retired: list[PoolReading]
    dispatchers: list[DispatcherReading]
    dropped_log_records: int
    #: The threshold in seconds, or None if blocking is not reported.
    report_blocking: float | None
    #: The longest total first. A line's figures never fall, but a HUP starts a new list.
    blocking: list[BlockingLine]

    @property
    def all_pools(self) -> list[PoolReading]:
        """Oldest first."""
        return [*self.retired, *self.pools, *self.starting]

    def problem(self) -> str | None:
        """Why the server can do no work, if so."""
        for pool in self.pools:
            if not any(each.live for each in self.all_pools if each.name == pool.name):
                return f"Pool {pool.name!r} has no live worker."
        states = {each.state for each in self.dispatchers}
        if states and not self.all_pools and not states & {"running", "stopping"}:
            return f"The dispatcher of server {self.pid} is not running."
        return None


def read_servers(temp_dir: str | None) -> list[ServerReading]:
    """This user's servers, oldest first. With no `temp_dir`, it looks at every process."""
    return _read(find_generations(temp_dir), partial(Table, writable=False))


def read_own_servers() -> list[ServerReading]:
    """The servers that this process calls. A pool's name means the first that has it."""
    for path in [path for path in list(_kept_tables) if not os.path.exists(path)]:
        _kept_tables.pop(path, None)
    servers = []
    for binding in context.bindings():
        directory = ((binding.successor and binding.successor()) or binding).directory
        found = find_generations(os.path.dirname(directory))
        own = {each.server_id for each in found if each.runtime.path == directory}
        servers += _read([each for each in found if each.server_id in own], _keep_table)
    return servers


def _keep_table(path: str) -> Table:
    with _kept_tables_lock:
        if path not in _kept_tables:
            _kept_tables[path] = Table(path, writable=False)
        return _kept_tables[path]


def _read(
    generations: list[RunningGeneration], open_table: Callable[[str], Table]
) -> list[ServerReading]:
    by_server: dict[str, list[RunningGeneration]] = {}
    for each in generations:
        by_server.setdefault(each.server_id, []).append(each)
    return [_read_server(each, open_table) for each in by_server.values()]


def _read_server(
    generations: list[RunningGeneration], open_table: Callable[[str], Table]
) -> ServerReading:
    def read_pools(some: Iterable[RunningGeneration]) -> list[PoolReading]:
        pools = []
        for generation in some:
            for name, entry in generation.manifest["pools"].items():
                # The generation may end at any moment, or its table be of another version.
                with contextlib.suppress(OSError, PoolUnavailable):
                    pools.append(_read_pool(generation, name, entry, open_table))
        return pools

    at = max(range(len(generations)), key=lambda at: (generations[at].state == "serving", at))
    current = generations[at]
    return ServerReading(
        pid=current.server_pid,
        pools=read_pools([current]),
        starting=read_pools(generations[at + 1 :]),
        retired=read_pools(generations[:at]),
        dispatchers=[
            DispatcherReading(service["pid"], service["state"])
            for each in generations
            for service in each.manifest.get("services", ())
        ],
        dropped_log_records=_count_dropped_records(current.runtime),
        report_blocking=current.manifest.get("report_blocking"),
        blocking=read_lines(current.runtime),
    )


def _read_pool(
    generation: RunningGeneration,
    name: str,
    entry: dict[str, Any],
    open_table: Callable[[str], Table],
) -> PoolReading:
    table = open_table(path := generation.runtime.table(entry["number"]))
    waits, runs = report.read_histograms(table)
    return PoolReading(
        name=name,
        server_pid=generation.server_pid,
        supervisor_pid=generation.manifest["supervisor_pid"],
        table_path=path,
        state=generation.state,
        size=table.current_size(),
        workers=report.read_workers(table),
        lost=entry.get("lost", []),
        start_error=entry.get("start_error"),
        waiting=report.count_waiting(table),
        restarts=sum(table.restarts),
        outcomes={
            "ok": sum(table.ok),
            "error": sum(table.errors),
            "timeout": sum(table.timeouts),
            "lost": sum(table.lost),
            "busy": sum(table.refused),
        },
        actions=report.read_actions(table),
        wait_histogram=waits,
        wait_seconds=sum(table.wait_sum),
        run_histogram=runs,
        run_seconds=sum(table.run_sum),
    )
