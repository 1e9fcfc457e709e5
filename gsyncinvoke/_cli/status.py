"""The `status` command: pools, dispatchers and blocking lines, once or live."""

import contextlib
import json
import time
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import accumulate
from typing import Any

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from .._core.text import printable
from .._core.worker_info import WorkerInfo
from .._launcher.readings import PoolReading, ServerReading, read_servers
from .._protocol.report import ActionTotals
from .._protocol.table import BUCKETS
from .options import NO_POOL, temp_dir_option
from .output import cells, duration, make_console, make_table

_WATCH_INTERVAL = 1.0
_BAR = 8
_SHOWN_ACTIONS = 10
_SHOWN_LINES = 20
_COLOURS = {
    "running": "green",
    "frozen": "red",
    "idle": "green",
    "busy": "yellow",
    "starting": "cyan",
    "stopping": "magenta",
}


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--watch", "live", is_flag=True, help="Keep a live view, with rates and latency.")
@temp_dir_option
def status(as_json: bool, live: bool, temp_dir: str | None) -> None:
    """Show this user's running pools and dispatchers, and the lines that block web workers.

    Exits with 1 if no server runs, if a pool has no live worker, or if a server with no pool has
    no running dispatcher.
    """
    if live:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(temp_dir, as_json)
        return
    servers = _read(temp_dir)
    if as_json:
        click.echo(_as_json(servers))
    if not servers:
        raise click.ClickException(NO_POOL)
    if not as_json:
        make_console().print(_view(servers))
    for server in servers:
        if problem := server.problem():
            raise click.ClickException(f"{problem} The server's error log says why.")


def _read(temp_dir: str | None) -> list[ServerReading]:
    servers = read_servers(temp_dir)
    return [each for each in servers if each.all_pools or each.dispatchers or each.report_blocking]


def _watch(temp_dir: str | None, as_json: bool) -> None:
    """On a terminal, one view that changes. Otherwise one view, or line of JSON, after another."""
    console = make_console()
    in_place = console.is_terminal and not as_json
    earlier: list[ServerReading] = []
    with (
        Live(console=console, auto_refresh=False) if in_place else contextlib.nullcontext() as live
    ):
        then = time.monotonic() - _WATCH_INTERVAL
        while True:
            servers, now = _read(temp_dir), time.monotonic()
            if as_json:
                print(_as_json(servers), flush=True)
            elif live:
                live.update(_view(servers, earlier, now - then), refresh=True)
            else:
                console.print(_view(servers, earlier, now - then))
            earlier, then = servers, now
            time.sleep(_WATCH_INTERVAL)


def _as_json(servers: list[ServerReading]) -> str:
    pools, dispatchers, blocking = [], [], []
    for server in servers:
        common = {"server_pid": server.pid, "dropped_log_records": server.dropped_log_records}
        pools += [pool.as_json() | common for pool in server.all_pools]
        dispatchers += [asdict(each) | common for each in server.dispatchers]
        blocking += [asdict(line) | {"server_pid": server.pid} for line in server.blocking]
    found: dict[str, Any] = {"pools": pools}
    if dispatchers:
        found["dispatchers"] = dispatchers
    if servers:
        found["blocking"] = sorted(blocking, key=lambda line: -line["total_seconds"])
    return json.dumps(found)


@dataclass(frozen=True)
class _Change:
    """What happened to a pool between two readings."""

    before: PoolReading
    after: PoolReading
    seconds: float

    def rate(self, worker: WorkerInfo, counter: str) -> float:
        earlier = {each.index: each for each in self.before.workers}.get(worker.index, worker)
        gain: float = getattr(worker, counter) - getattr(earlier, counter)
        return max(0.0, gain / self.seconds)

    def gain(self, action: str) -> tuple[int, float]:
        """Calls, and their seconds."""
        now, earlier = self.after.actions[action], self.before.actions.get(action, ActionTotals())
        return now.calls - earlier.calls, now.seconds - earlier.seconds

    def summary(self) -> str:
        calls = sum(self.rate(worker, "calls") for worker in self.after.workers)
        wait = _latency(self.before.wait_histogram, self.after.wait_histogram)
        run = _latency(self.before.run_histogram, self.after.run_histogram)
        return f"{calls:,.0f} calls/s   wait {wait}   run {run}"


def _latency(before: list[int], after: list[int]) -> str:
    counts = list(accumulate(new - old for old, new in zip(before, after, strict=True)))
    if not counts[-1]:
        return "-"
    bounds = [*(f"<{duration(bound)}" for bound in BUCKETS), f">{duration(BUCKETS[-1])}"]
    return ", ".join(
        f"p{percent} {bounds[bisect_left(counts, counts[-1] * percent / 100)]}"
        for percent in (50, 99)
    )


def _view(
    servers: list[ServerReading], earlier: list[ServerReading] | None = None, seconds: float = 1.0
) -> RenderableType:
    """With `earlier`, it also shows rates and latency over the `seconds` since then."""
    if not servers:
        return Text(NO_POOL)
    before = {pool.table_path: pool for server in earlier or () for pool in server.all_pools}
    views: list[RenderableType] = []
    for server in servers:
        for pool in server.all_pools:
            change = _Change(before.get(pool.table_path, pool), pool, seconds)
            views += _pool_views(pool, None if earlier is None else change)
        for each in server.dispatchers:
            where = f"   server {server.pid}, pid {each.pid or '-'}   "
            state = each.state, _COLOURS[each.state]
            views.append(Text.assemble(("dispatcher", "bold"), where, state))
        if count := server.dropped_log_records:
            text = f"has dropped {count:,} log records, because its log took no more."
            views.append(Text(f"Server {server.pid} {text}", "bold yellow"))
        if server.report_blocking:
            views += _blocking_views(server)
    return Group(*views)


def _pool_views(pool: PoolReading, change: _Change | None) -> Iterator[RenderableType]:
    yield Text.assemble(
        (printable(pool.name), "bold"),
        "" if pool.state == "serving" else f" ({pool.state})",
        f"   server {pool.server_pid}, supervisor {pool.supervisor_pid}   ",
        (f"{pool.waiting} waiting", "bold yellow" if pool.waiting else ""),
        f", {pool.refused} refused",
    )
    if pool.lost:
        why = f": {printable(pool.start_error)}" if pool.start_error else "."
        yield Text(f"It has lost {len(pool.lost)} of its {pool.size} workers{why}", "bold red")
    if change:
        yield Text(change.summary())
    counters = ("calls", "errors", "timeouts", "restarts")
    live = ("load", ">calls/s") if change else ()
    table = make_table(">#", ">pid", "state", "action", ">for", *live, *(f">{c}" for c in counters))
    for worker in pool.workers:
        state = Text(worker.state, _COLOURS[worker.state])
        row = [worker.index, worker.pid, state, worker.action, duration(worker.busy_for)]
        if change:
            load, calls = change.rate(worker, "busy_seconds"), change.rate(worker, "calls")
            row += [_load(load), f"{calls:,.0f}"]
        table.add_row(*cells(*row, *(getattr(worker, counter) for counter in counters)))
    yield Group(table, Text())
    if change and pool.actions:
        yield from _action_views(change)


def _action_views(change: _Change) -> Iterator[RenderableType]:
    """The actions that have run longest since the last reading, and then in all."""
    actions = change.after.actions
    names = sorted(actions, key=lambda name: (-change.gain(name)[1], -actions[name].seconds))
    table = make_table("action", ">calls/s", ">mean run", ">calls", ">errors", ">timeouts")
    for name in names[:_SHOWN_ACTIONS]:
        totals, (calls, seconds) = actions[name], change.gain(name)
        mean = duration(seconds / calls if calls > 0 else totals.seconds / totals.calls)
        rate = f"{calls / change.seconds:,.0f}"
        table.add_row(*cells(name, rate, mean, totals.calls, totals.errors, totals.timeouts))
    yield Group(table, *_hidden(len(names) - _SHOWN_ACTIONS), Text())


def _blocking_views(server: ServerReading) -> Iterator[RenderableType]:
    what = "lines that have" if server.blocking else "no line has"
    yield Text.assemble(
        ("blocking", "bold"),
        f"   server {server.pid}   {what} held a web worker for over ",
        duration(server.report_blocking),
    )
    table = make_table(">total", ">count", ">longest", "line", "function", "")
    for line in server.blocking[:_SHOWN_LINES]:
        figures = duration(line.total_seconds), line.count, duration(line.longest_seconds)
        now = Text("blocking now", "bold red") if line.is_blocking else None
        table.add_row(*cells(*figures, f"{line.file}:{line.line}", line.function, now))
    if server.blocking:
        yield Group(table, *_hidden(len(server.blocking) - _SHOWN_LINES))


def _hidden(count: int) -> list[Text]:
    return [Text(f"and {count} more, which --json shows", "dim")] if count > 0 else []


def _load(share: float) -> Text:
    share = min(share, 1.0)
    filled = round(share * _BAR)
    return Text.assemble(("█" * filled, "cyan"), ("░" * (_BAR - filled), "dim"), f"{share:5.0%}")
