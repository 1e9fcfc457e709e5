"""How pools and dispatchers are shown, once and live."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from ..._core.text import printable
from ..._protocol.table import BUCKETS
from ..output import cells, duration, make_table
from .snapshot import Snapshot

NO_POOL = (
    "No pool is running for this user. Start gunicorn with -c python:gsyncinvoke.conf, or run "
    "this as the server's user."
)
_BAR = 8
_SHOWN_ACTIONS = 10
_COLOURS = {
    "running": "green",
    "frozen": "red",
    "idle": "green",
    "busy": "yellow",
    "starting": "cyan",
    "stopping": "magenta",
}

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

    def gain(self, action: str) -> Reading:
        earlier = self.before["actions"].get(action, {})
        return {
            key: now - earlier.get(key, 0) for key, now in self.after["actions"][action].items()
        }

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


def snapshot_view(snapshot: Snapshot, earlier: Snapshot | None = None) -> RenderableType:
    """With `earlier`, it also shows rates and latency since then."""
    if snapshot.is_empty:
        return Text(NO_POOL)
    views = []
    for pool, reading in snapshot.pools.items():
        change = None
        if earlier is not None:
            seconds = snapshot.taken_at - earlier.taken_at or 1.0
            change = Change(earlier.pools.get(pool, reading), reading, seconds)
        views.append(_pool_view(reading, change))
    for each in snapshot.dispatchers:
        where = f"   server {each['server_pid']}, pid {each['pid'] or '-'}   "
        state = each["state"], _COLOURS[each["state"]]
        views.append(Text.assemble(("dispatcher", "bold"), where, state))
    for pid, count in (+snapshot.dropped_records).items():
        text = f"Server {pid} has dropped {count:,} log records, because its log took no more."
        views.append(Text(text, "bold yellow"))
    return Group(*views)


def _pool_view(pool: Reading, change: Change | None) -> RenderableType:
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
    if change is None:
        return Group(title, table, Text())
    return Group(title, Text(change.summary()), table, Text(), *_action_views(change))


def _action_views(change: Change) -> list[RenderableType]:
    """The actions that have run longest since the last reading, and then in all."""
    totals = change.after["actions"]
    gains = {name: change.gain(name) for name in totals}
    names = sorted(totals, key=lambda name: (-gains[name]["seconds"], -totals[name]["seconds"]))
    table = make_table("action", ">calls/s", ">mean run", ">calls", ">errors", ">timeouts")
    for name in names[:_SHOWN_ACTIONS]:
        recent = gains[name] if gains[name]["calls"] > 0 else totals[name]
        rate = f"{gains[name]['calls'] / change.seconds:,.0f}"
        counts = (totals[name][counter] for counter in ("calls", "errors", "timeouts"))
        table.add_row(*cells(name, rate, duration(recent["seconds"] / recent["calls"]), *counts))
    hidden = len(names) - _SHOWN_ACTIONS
    more = [Text(f"and {hidden} more, which --json shows", "dim")] if hidden > 0 else []
    return [table, *more, Text()] if names else []


def _load(share: float) -> Text:
    share = min(share, 1.0)
    filled = round(share * _BAR)
    return Text.assemble(("█" * filled, "cyan"), ("░" * (_BAR - filled), "dim"), f"{share:5.0%}")
