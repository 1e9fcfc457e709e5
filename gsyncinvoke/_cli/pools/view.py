"""How a pool is shown, once and live."""

import json
import time
from bisect import bisect_left
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from ..._core.text import printable
from ..._launcher.servers import RunningPool, find_pools, read_pools
from ..._protocol.table import BUCKETS
from ..output import cells, duration, make_console, make_table

NO_POOL = (
    "No pool is running for this user. Start gunicorn with -c python:gsyncinvoke.conf, or run "
    "this as the server's user."
)
_INTERVAL = 1.0
_BAR = 8
_COLOURS = {"idle": "green", "busy": "yellow", "starting": "cyan", "stopping": "magenta"}

Reading = dict[str, Any]


@dataclass(frozen=True)
class Change:
    """What happened to a pool between two readings."""

    before: Reading
    after: Reading
    seconds: float

    def rate(self, worker: Reading, counter: str) -> float:
        earlier = {each["index"]: each for each in self.before["workers"]}
        gain: float = worker[counter] - earlier.get(worker["index"], worker)[counter]
        return max(0.0, gain / self.seconds)

    def latency(self, histogram: str) -> str:
        pairs = zip(self.after[histogram], self.before[histogram], strict=True)
        counts = list(accumulate(after - before for after, before in pairs))
        if not counts[-1]:
            return "-"
        bounds = [*(f"<{duration(bound)}" for bound in BUCKETS), f">{duration(BUCKETS[-1])}"]
        return ", ".join(
            f"p{percent} {bounds[bisect_left(counts, counts[-1] * percent / 100)]}"
            for percent in (50, 99)
        )

    def summary(self) -> str:
        calls = sum(self.rate(worker, "calls") for worker in self.after["workers"])
        return (
            f"{calls:,.0f} calls/s   wait {self.latency('wait_histogram')}   "
            f"run {self.latency('run_histogram')}"
        )


def pool_view(pool: Reading, change: Change | None = None) -> RenderableType:
    title = Text.assemble(
        (printable(pool["name"]), "bold"),
        f"   server {pool['server_pid']}, supervisor {pool['supervisor_pid']}   ",
        (f"{pool['waiting']} waiting", "bold yellow" if pool["waiting"] else ""),
        f", {pool['refused']} refused",
    )
    counters = ("calls", "errors", "timeouts", "restarts")
    live = ("load", ">calls/s") if change else ()
    table = make_table(">#", ">pid", "state", "action", ">for", *live, *(f">{c}" for c in counters))
    for worker in pool["workers"]:
        state = Text(worker["state"], _COLOURS[worker["state"]])
        row = [
            worker["index"],
            worker["pid"],
            state,
            worker["action"],
            duration(worker["busy_for"]),
        ]
        if change:
            row += [
                _load(change.rate(worker, "busy_seconds")),
                f"{change.rate(worker, 'calls'):,.0f}",
            ]
        table.add_row(*cells(*row, *(worker[counter] for counter in counters)))
    return Group(title, *([Text(change.summary())] if change else []), table, Text())


def _load(share: float) -> Text:
    share = min(share, 1.0)
    filled = round(share * _BAR)
    return Text.assemble(("█" * filled, "cyan"), ("░" * (_BAR - filled), "dim"), f"{share:5.0%}")


def watch(temp_dir: str | None, as_json: bool) -> None:
    """On a terminal, one view that changes. Otherwise one view, or line of JSON, after another."""
    console = make_console()
    earlier: dict[RunningPool, Reading] = {}
    then = time.monotonic()
    in_place = console.is_terminal and not as_json
    with Live(console=console, auto_refresh=False) if in_place else nullcontext() as live:
        while True:
            pools = find_pools(temp_dir)
            readings, now = dict(read_pools(pools)), time.monotonic()
            views = [
                pool_view(reading, Change(earlier.get(pool, reading), reading, now - then))
                for pool, reading in readings.items()
            ]
            view = Group(*views) if views else Text(NO_POOL)
            if live:
                live.update(view, refresh=True)
            elif as_json:
                print(json.dumps({"pools": list(readings.values())}), flush=True)
            else:
                console.print(view)
            earlier, then = readings, now
            time.sleep(_INTERVAL)
