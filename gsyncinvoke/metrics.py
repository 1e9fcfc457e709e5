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

from ._caller.invoker import SyncInvoker, client_of, definition_of
from ._core.errors import ConfigError, PoolUnavailable
from ._protocol.report import count_waiting, read_histograms, read_workers
from ._protocol.table import BUCKETS

__all__ = ["PoolCollector"]

_FAMILIES: list[tuple[Any, ...]] = [
    (GaugeMetricFamily, "up", "Whether the pool has a live worker."),
    (CounterMetricFamily, "calls", "Calls that have ended.", "outcome"),
    (HistogramMetricFamily, "wait_seconds", "From a call's arrival to its start."),
    (HistogramMetricFamily, "run_seconds", "From a call's start to its end."),
    (GaugeMetricFamily, "workers", "Workers that are idle or busy."),
    (GaugeMetricFamily, "busy_workers", "Workers that are in a call."),
    (GaugeMetricFamily, "waiting_callers", "Callers that wait for a worker."),
    (CounterMetricFamily, "restarts", "Workers that were replaced."),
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
        return _make_families() if is_first else []

    def collect(self) -> Iterator[Metric]:
        up, calls, wait, run, live, busy, waiting, restarts = families = _make_families()
        for invoker in self._invokers:
            pool = [definition_of(invoker).settings.name]
            try:
                table = client_of(invoker).table
            except PoolUnavailable:
                up.add_metric(pool, 0)
                continue
            states = [worker.state for worker in read_workers(table)]
            up.add_metric(pool, table.has_live_worker())
            live.add_metric(pool, states.count("idle") + states.count("busy"))
            busy.add_metric(pool, states.count("busy"))
            waiting.add_metric(pool, count_waiting(table))
            restarts.add_metric(pool, sum(table.restarts))
            for outcome, counts in (
                ("ok", table.ok),
                ("error", table.errors),
                ("timeout", table.timeouts),
                ("lost", table.lost),
                ("busy", table.refused),
            ):
                calls.add_metric([*pool, outcome], sum(counts))
            bounds = [*map(str, BUCKETS), "+Inf"]
            for histogram, bins, seconds in zip(
                (wait, run), read_histograms(table), (table.wait_sum, table.run_sum), strict=True
            ):
                buckets = list(zip(bounds, accumulate(bins), strict=True))
                histogram.add_metric(pool, buckets, sum(seconds))
        yield from families


def _make_families() -> list[Any]:
    return [
        kind(f"gsyncinvoke_{name}", text, labels=["pool", *labels])
        for kind, name, text, *labels in _FAMILIES
    ]
