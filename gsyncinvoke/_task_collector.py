"""Prometheus metrics of a task queue. They come from its database, so every host gives the same."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ._core.errors import ConfigError

if TYPE_CHECKING:
    from .tasks import TaskQueue

_FAMILIES = [
    ("tasks_up", "Whether the tasks' database answers."),
    ("tasks", "Tasks and jobs that have not been pruned.", "status"),
    # Not a counter: a retry takes failures back, which Prometheus would read as a restart.
    ("task_items", "Items that have ended, those of pruned tasks included.", "outcome"),
    ("oldest_pending_seconds", "For how long the oldest pending task has been due."),
    ("dispatchers", "Live dispatchers, on all hosts."),
]


class TaskCollector(Collector):
    """A collector for one queue: ``REGISTRY.register(TaskCollector(tasks))``."""

    __module__ = "gsyncinvoke.metrics"

    def __init__(self, tasks: "TaskQueue") -> None:
        # Metrics of pools must not need SQLAlchemy. Whoever has a queue has imported this.
        module = sys.modules.get("gsyncinvoke.tasks")
        if module is None or not isinstance(tasks, module.TaskQueue):
            raise ConfigError("Pass a TaskQueue: TaskCollector(tasks).")
        from .tasks._admin import Admin

        self._admin = Admin(tasks)

    def describe(self) -> list[Metric]:
        """The names, so that registering reads no database."""
        return list(_make_families())

    def collect(self) -> Iterator[Metric]:
        from .tasks._admin import OUTAGES

        up, tasks, items, oldest, dispatchers = families = _make_families()
        try:
            stats, outcomes = self._admin.with_timeout(self._admin.totals)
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


def _make_families() -> list[GaugeMetricFamily]:
    return [
        GaugeMetricFamily(f"gsyncinvoke_{name}", text, labels=labels)
        for name, text, *labels in _FAMILIES
    ]
