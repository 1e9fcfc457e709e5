"""What the pages show of a pool. Its table is shared memory, so reading it never waits."""

import os
import time
from dataclasses import dataclass, field
from typing import Any

from .._caller.invoker import SyncInvoker, client_of, definition_of
from .._core.errors import PoolUnavailable
from .._launcher.servers import find_pools, read_pools, read_table

HOST = os.uname().nodename


@dataclass(frozen=True)
class Totals:
    """Calls that have ended. The page's script draws charts from one reading after another."""

    key: str
    calls: int
    errors: int
    seconds: float

    @property
    def reading(self) -> dict[str, float]:
        return {
            "time": round(time.time(), 3),
            "calls": self.calls,
            "errors": self.errors,
            "seconds": round(self.seconds, 6),
        }


@dataclass(frozen=True)
class PoolView:
    """A pool at one moment. If it cannot be read, `problem` says why."""

    name: str
    problem: str | None = None
    server_pid: int | None = None
    waiting: int = 0
    refused: int = 0
    workers: list[dict[str, Any]] = field(default_factory=list)
    totals: Totals | None = None
    actions: dict[str, Totals] = field(default_factory=dict)

    @property
    def live(self) -> int:
        return sum(worker["state"] in ("idle", "busy") for worker in self.workers)

    @property
    def busy(self) -> int:
        return sum(worker["state"] == "busy" for worker in self.workers)


def read_invokers(invokers: list[SyncInvoker[Any]]) -> list[PoolView]:
    """The pools that this process calls."""
    views = []
    for invoker in invokers:
        name = definition_of(invoker).settings.name
        try:
            views.append(_view(name, read_table(client_of(invoker).table)))
        except PoolUnavailable as error:
            views.append(PoolView(name, str(error)))
    return views


def read_servers(names: list[str], temp_dir: str | None) -> list[PoolView]:
    """The pools with these names, in each of this user's servers."""
    # After a reload, a server's last pool of a name is its current one.
    current = {(pool.name, pool.server_pid): pool for pool in find_pools(temp_dir)}
    views = []
    for name in names:
        found = read_pools([pool for pool in current.values() if pool.name == name])
        views += [_view(name, reading) for _, reading in found] or [
            PoolView(name, "No server of this user runs this pool.")
        ]
    return views


def _view(name: str, reading: dict[str, Any]) -> PoolView:
    server_pid = reading.get("server_pid")
    key = f"{HOST}/{server_pid or ''}/{name}"
    actions = {
        action: Totals(
            f"{key}/{action}", each["calls"], each["errors"] + each["timeouts"], each["seconds"]
        )
        for action, each in sorted(reading["actions"].items())
    }
    totals = Totals(
        key,
        sum(each.calls for each in actions.values()),
        sum(each.errors for each in actions.values()),
        sum(each.seconds for each in actions.values()),
    )
    waiting, refused, workers = reading["waiting"], reading["refused"], reading["workers"]
    return PoolView(name, None, server_pid, waiting, refused, workers, totals, actions)
