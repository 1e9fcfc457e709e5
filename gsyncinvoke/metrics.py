"""Prometheus metrics. They are read from the shared table, so every web worker gives the same."""

import sys
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

try:
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )
    from prometheus_client.registry import Collector
except ModuleNotFoundError as _error:
    from ._core.text import missing_extra

    raise missing_extra("metrics", "prometheus_client") from _error

from ._caller.client import Client
from ._caller.invoker import SyncInvoker, client_of, definition_of
from ._core.errors import ConfigError, PoolUnavailable
from ._launcher.servers import count_dropped_records
from ._protocol.report import count_waiting, read_actions, read_histograms, read_workers
from ._protocol.table import BUCKETS
from ._task_collector import TaskCollector

__all__ = ["PoolCollector", "TaskCollector"]

# The class, name, description and labels of each. All have the label `pool` too.
_FAMILIES: list[tuple[Any, ...]] = [
    (GaugeMetricFamily, "up", "Whether the pool has a live worker."),
    (CounterMetricFamily, "calls", "Calls that have ended.", "outcome"),
    (HistogramMetricFamily, "wait_seconds", "From a call's arrival to its start."),
    (HistogramMetricFamily, "run_seconds", "From a call's start to its end."),
    (GaugeMetricFamily, "workers", "Workers that are idle or busy."),
    (GaugeMetricFamily, "wanted_workers", "Workers that the pool should have now."),
    (GaugeMetricFamily, "busy_workers", "Workers that are in a call."),
    (GaugeMetricFamily, "waiting_callers", "Callers that wait for a worker."),
    (CounterMetricFamily, "restarts", "Workers that were replaced."),
    (CounterMetricFamily, "action_calls", "Calls that ran, by action.", "action", "outcome"),
    (CounterMetricFamily, "action_run_seconds", "Time that calls ran, by action.", "action"),
    (CounterMetricFamily, "dropped_log_records", "Records that the server's log did not take."),
]


class PoolCollector(Collector):
    """A collector for one pool or several: ``REGISTRY.register(PoolCollector(sync))``."""

    def __init__(self, *invokers: SyncInvoker[Any]) -> None:
        if not invokers or not all(isinstance(each, SyncInvoker) for each in invokers):
            raise ConfigError("Pass one SyncInvoker or several: PoolCollector(sync).")
        self._invokers = invokers

    def describe(self) -> list[Metric]:
        """The names, for ``?name[]=``. It reads no pool, because there may be none yet."""
        # A registry refuses names that it has, yet it may be given several of these collectors.
        # It passes no reference to itself.
        registry = sys._getframe(1).f_locals.get("self")
        is_first = "gsyncinvoke_up" not in getattr(registry, "_names_to_collectors", ())
        return [*_make_families().values()] if is_first else []

    def collect(self) -> Iterator[Metric]:
        families = _make_families()
        for invoker in self._invokers:
            pool = definition_of(invoker).settings.name
            try:
                samples = list(_read(client_of(invoker)))
            except PoolUnavailable:
                samples = [("up", [], 0)]
            for name, labels, *values in samples:
                families[name].add_metric([pool, *labels], *values)
        yield from families.values()


def _make_families() -> dict[str, Any]:
    return {
        name: kind(f"gsyncinvoke_{name}", text, labels=["pool", *labels])
        for kind, name, text, *labels in _FAMILIES
    }


def _read(client: Client) -> Iterator[tuple[Any, ...]]:
    """The name, labels and value of each sample. A histogram has its buckets and its sum."""
    table = client.table
    states = [worker.state for worker in read_workers(table)]
    yield "up", [], table.has_live_worker()
    yield "workers", [], states.count("idle") + states.count("busy")
    yield "wanted_workers", [], table.current_size()
    yield "busy_workers", [], states.count("busy")
    yield "waiting_callers", [], count_waiting(table)
    yield "restarts", [], sum(table.restarts)
    yield "dropped_log_records", [], count_dropped_records(client.runtime)
    for outcome, counts in (
        ("ok", table.ok),
        ("error", table.errors),
        ("timeout", table.timeouts),
        ("lost", table.lost),
        ("busy", table.refused),
    ):
        yield "calls", [outcome], sum(counts)
    for action, totals in read_actions(table).items():
        yield "action_calls", [action, "ok"], totals.calls - totals.errors - totals.timeouts
        yield "action_calls", [action, "error"], totals.errors
        yield "action_calls", [action, "timeout"], totals.timeouts
        yield "action_run_seconds", [action], totals.seconds
    bounds = [*map(str, BUCKETS), "+Inf"]
    waits, runs = read_histograms(table)
    for name, bins, seconds in (("wait", waits, table.wait_sum), ("run", runs, table.run_sum)):
        yield f"{name}_seconds", [], list(zip(bounds, accumulate(bins), strict=True)), sum(seconds)
