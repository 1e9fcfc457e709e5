"""Prometheus metrics. They come from shared memory or the database, so all web workers agree."""

import sys
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, Any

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

from ._caller.invoker import SyncInvoker, definition_of
from ._core.errors import ConfigError
from ._launcher.readings import PoolReading, read_own_servers
from ._protocol.table import BUCKETS

if TYPE_CHECKING:
    from .tasks import TaskQueue

__all__ = ["PoolCollector", "TaskCollector"]

# The class, name, description and labels of each. All have the label `pool` too.
_POOL_FAMILIES: list[tuple[Any, ...]] = [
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
# These have the labels `file`, `line` and `function`.
_BLOCKING_FAMILIES: list[tuple[Any, ...]] = [
    (CounterMetricFamily, "blocking", "Times that a line held a web worker's hub too long."),
    (CounterMetricFamily, "blocking_seconds", "For how long it held the hub in all."),
    (GaugeMetricFamily, "blocking_longest_seconds", "The longest of those times."),
]
_TASK_FAMILIES = [
    ("tasks_up", "Whether the tasks' database answers."),
    ("tasks", "Tasks and jobs that have not been pruned.", "status"),
    # Not a counter: a retry takes failures back, which Prometheus would read as a restart.
    ("task_items", "Items that have ended, those of pruned tasks included.", "outcome"),
    ("oldest_pending_seconds", "For how long the oldest pending task has been due."),
    ("dispatchers", "Live dispatchers, on all hosts."),
]


class PoolCollector(Collector):
    """For any number of pools, and what blocks: ``REGISTRY.register(PoolCollector(sync))``."""

    def __init__(self, *invokers: SyncInvoker[Any]) -> None:
        if not all(isinstance(each, SyncInvoker) for each in invokers):
            raise ConfigError("Pass only SyncInvokers: PoolCollector(sync).")
        self._names = [definition_of(each).settings.name for each in invokers]

    def describe(self) -> list[Metric]:
        """The names, for ``?name[]=``. It reads no pool, because there may be none yet."""
        # A registry refuses names that it has, yet it may be given several of these collectors.
        owner, _ = _find_pool_collectors()
        return [] if owner else [*_make_pool_families().values()]

    def collect(self) -> list[Metric]:
        """A metric may appear only once in a scrape, so one collector reports for the others."""
        owner, collectors = _find_pool_collectors()
        if self not in collectors:
            collectors = [self]
        elif self is not (owner or collectors[0]):
            return []
        servers, families = read_own_servers(), _make_pool_families()
        for name in dict.fromkeys(name for each in collectors for name in each._names):
            found = [(each, pool) for each in servers for pool in each.pools if pool.name == name]
            samples = _samples(found[0][1], found[0][0].dropped_log_records) if found else None
            for family, labels, *values in samples or [("up", [], 0)]:
                families[family].add_metric([name, *labels], *values)
        for line in next((each.blocking for each in servers if each.blocking), ()):
            place = [line.file.encode(errors="replace").decode(), str(line.line), line.function]
            families["blocking"].add_metric(place, line.count)
            families["blocking_seconds"].add_metric(place, line.total_seconds)
            families["blocking_longest_seconds"].add_metric(place, line.longest_seconds)
        return [*families.values()]


def _find_pool_collectors() -> tuple[object, list[PoolCollector]]:
    """Of the registry that is calling a collector: the one that has our names, and all of them."""
    # A registry passes no reference to itself. With ?name[]=, the caller is a view of it.
    caller = sys._getframe(2).f_locals.get("self")
    registry = getattr(caller, "_registry", caller)
    collectors = list(getattr(registry, "_collector_to_names", ()))
    owner = getattr(registry, "_names_to_collectors", {}).get("gsyncinvoke_up")
    return owner, [each for each in collectors if isinstance(each, PoolCollector)]


def _make_pool_families() -> dict[str, Any]:
    kinds = ((_POOL_FAMILIES, ["pool"]), (_BLOCKING_FAMILIES, ["file", "line", "function"]))
    return {
        name: kind(f"gsyncinvoke_{name}", text, labels=[*common, *labels])
        for families, common in kinds
        for kind, name, text, *labels in families
    }


def _samples(pool: PoolReading, dropped_log_records: int) -> Iterator[tuple[Any, ...]]:
    """The name, labels and value of each. A histogram has its buckets and its sum."""
    yield "up", [], pool.live > 0
    yield "workers", [], pool.live
    yield "wanted_workers", [], pool.size
    yield "busy_workers", [], pool.busy
    yield "waiting_callers", [], pool.waiting
    yield "restarts", [], pool.restarts
    yield "dropped_log_records", [], dropped_log_records
    for outcome, count in pool.outcomes.items():
        yield "calls", [outcome], count
    for action, totals in pool.actions.items():
        yield "action_calls", [action, "ok"], totals.calls - totals.errors - totals.timeouts
        yield "action_calls", [action, "error"], totals.errors
        yield "action_calls", [action, "timeout"], totals.timeouts
        yield "action_run_seconds", [action], totals.seconds
    bounds = [*map(str, BUCKETS), "+Inf"]
    for name, bins, seconds in (
        ("wait_seconds", pool.wait_histogram, pool.wait_seconds),
        ("run_seconds", pool.run_histogram, pool.run_seconds),
    ):
        yield name, [], list(zip(bounds, accumulate(bins), strict=True)), seconds


class TaskCollector(Collector):
    """A collector for one queue: ``REGISTRY.register(TaskCollector(tasks))``."""

    def __init__(self, tasks: "TaskQueue") -> None:
        # Metrics of pools must not need SQLAlchemy. Whoever has a queue has imported this.
        module = sys.modules.get("gsyncinvoke.tasks")
        if module is None or not isinstance(tasks, module.TaskQueue):
            raise ConfigError("Pass a TaskQueue: TaskCollector(tasks).")
        from .tasks._admin import Admin

        self._admin = Admin(tasks)

    def describe(self) -> list[Metric]:
        """The names, so that registering reads no database."""
        return list(_make_task_families())

    def collect(self) -> Iterator[Metric]:
        from .tasks._admin import OUTAGES
        from .tasks._db import reports

        up, tasks, items, oldest, dispatchers = families = _make_task_families()
        try:
            stats, outcomes = self._admin.with_timeout(lambda: self._admin.read(reports.totals))
        except OUTAGES:
            # An error here would take every other collector's metrics with it.
            up.add_metric([], 0)
        else:
            up.add_metric([], 1)
            for status, count in stats.by_status.items():
                tasks.add_metric([status.value], count)
            for outcome, count in outcomes.items():
                items.add_metric([outcome], count)
            oldest.add_metric([], stats.oldest_pending_seconds)
            dispatchers.add_metric([], stats.dispatchers)
        yield from families


def _make_task_families() -> list[GaugeMetricFamily]:
    return [
        GaugeMetricFamily(f"gsyncinvoke_{name}", text, labels=labels)
        for name, text, *labels in _TASK_FAMILIES
    ]
