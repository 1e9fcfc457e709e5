"""The pages of pools and of blocking lines. Reading a server never waits."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from werkzeug import Response
from werkzeug.exceptions import NotFound

from .._core.worker_info import WorkerInfo
from .._launcher.readings import PoolReading, ServerReading
from .._protocol.report import ActionTotals
from ._page import PageRequest

HOST = os.uname().nodename
_RECENT_SECONDS = 60


@dataclass(frozen=True)
class Series:
    """Totals at one moment. The page's script draws charts from one reading after another."""

    key: str
    calls: int
    errors: int
    seconds: float
    refused: int

    @classmethod
    def sum_of(cls, key: str, actions: list[ActionTotals], refused: int = 0) -> "Series":
        calls = sum(each.calls for each in actions)
        errors = sum(each.errors + each.timeouts for each in actions)
        return cls(key, calls, errors, round(sum(each.seconds for each in actions), 6), refused)

    @property
    def reading(self) -> dict[str, float]:
        totals = {name: value for name, value in vars(self).items() if name != "key"}
        return {"time": round(time.time(), 3), **totals}


@dataclass(frozen=True)
class PoolView:
    """A pool in one server. `reading` is None if no server runs it."""

    name: str
    reading: PoolReading | None = None
    is_reloading: bool = False
    #: Workers from before a reload that are still in a call.
    old_workers: list[WorkerInfo] = field(default_factory=list)
    is_refusing: bool = False

    def slots(self) -> list[tuple[int, WorkerInfo | None]]:
        """Each worker, and None for each that the pool should have and has not."""
        assert self.reading
        workers = {worker.index: worker for worker in self.reading.workers}
        return sorted((dict.fromkeys(range(self.reading.size)) | workers).items())

    def totals(self) -> Series:
        assert self.reading
        key = f"{HOST}/{self.reading.server_pid}/{self.name}"
        return Series.sum_of(key, [*self.reading.actions.values()], self.reading.refused)

    def actions(self) -> dict[str, Series]:
        assert self.reading
        key, actions = self.totals().key, sorted(self.reading.actions.items())
        return {action: Series.sum_of(f"{key}/{action}", [each]) for action, each in actions}


class ServerPages:
    """The views that read this host's servers. With `names` None, they show every pool."""

    def __init__(self, read: Callable[[], list[ServerReading]], names: list[str] | None) -> None:
        self._read = read
        self._names = names
        # For each pool: when it was last read, its refusals then, and when they were seen to rise.
        self._refusals: dict[str, tuple[float, int, float]] = {}

    def views(self) -> dict[str, Callable[..., Response]]:
        pools = {} if self._names == [] else {"pools": self.pools}
        return {**pools, "blocking": self.blocking}

    def summary(self) -> dict[str, Any]:
        servers = self._read()
        found = (pool.name for server in servers for pool in server.pools)
        names = dict.fromkeys(found if self._names is None else self._names)
        pools = [view for name in names for view in _views_of(name, servers) or [PoolView(name)]]
        return {"host": HOST, "servers": servers, "pools": list(map(self._note_refusals, pools))}

    def _note_refusals(self, pool: PoolView) -> PoolView:
        """A pool only counts its refusals, so it takes two readings to know of a recent one."""
        if pool.reading is None:
            return pool
        now, totals = time.monotonic(), pool.totals()
        read_at, refused, rose_at = self._refusals.get(totals.key, (-math.inf, 0, -math.inf))
        if totals.refused > refused:
            rose_at = read_at
        self._refusals[totals.key] = now, totals.refused, rose_at
        return replace(pool, is_refusing=now - rose_at < _RECENT_SECONDS)

    def pools(self, request: PageRequest) -> Response:
        name, values = request.http.args.get("name"), self.summary()
        values["pools"] = [pool for pool in values["pools"] if name in (None, pool.name)]
        if name is not None and not values["pools"]:
            raise NotFound(f"This dashboard has no pool {name!r}.")
        return request.page("pools", "pools", refresh=1, **values)

    def blocking(self, request: PageRequest) -> Response:
        servers = [server for server in self._read() if server.report_blocking is not None]
        return request.page("blocking", "blocking", refresh=1, host=HOST, servers=servers)


def _views_of(name: str, servers: list[ServerReading]) -> list[PoolView]:
    views = []
    for server in servers:
        old = [worker for pool in server.retired if pool.name == name for worker in pool.workers]
        busy = [worker for worker in old if worker.state == "busy"]
        views += [
            PoolView(name, pool, bool(server.starting), busy)
            for pool in server.pools
            if pool.name == name
        ]
    return views
