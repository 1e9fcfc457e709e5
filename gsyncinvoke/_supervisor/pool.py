"""The supervisor's side of a pool: its table, its slots, and its size under `max_workers`."""

import math
import signal
import sys
from functools import partial
from typing import Any, NamedTuple

from .._core.settings import MAX_WORKERS, Settings
from .._os import process_tree
from .._os.child_main import few_collections
from .._os.children import Forker
from .._os.control_socket import ControlSocket
from .._os.log import log
from .._protocol import slots
from .._protocol.counters import Counters
from .._protocol.report import count_waiting
from .._protocol.table import State, Table
from .._worker.config import WorkerConfig
from .._worker.lifecycle import load
from .._worker.serve import serve
from .slot import FINISH, Grace, Slot
from .spec import Plan, Resources
from .template import Template

# If more workers started at once, they could all miss start_timeout.
_STARTS_AT_ONCE = 32
_SHORTEST_POLL_INTERVAL = 0.05
_LONGEST_SUMMARY = 500

_SAMPLE_INTERVAL = 0.025
_SAMPLE_INTERVAL_AT_REST = 0.1
# A queue that is gone sooner than this is no reason to start a process.
_SHORTEST_QUEUE = 0.04
# A queue that loses this share of its callers from one sample to the next will empty by itself.
_DRAINING = 0.05
# One worker in this many is kept spare, so that a steady load does not make the pool grow again.
_SPARE_EVERY = 5


class Load(NamedTuple):
    """A pool at one moment."""

    ready: int  # workers that are idle or busy
    busy: int
    waiting: int  # callers for which there is no worker


class Pool:
    """Keeps a worker in as many slots as the table asks for."""

    def __init__(self, settings: Settings, number: int, plan: Plan, resources: Resources) -> None:
        self.settings = settings
        self.number = number
        self._plan = plan
        self._resources = resources
        self._table = Table(resources.runtime.table(number), create=True)
        slots.resize(self._table, self._table.size[0] or settings.workers)
        self._slots: list[Slot] = []
        self._closed = False
        self._template = Template(resources.children, partial(self._configure_worker, 0, None))
        self._autoscaler: Autoscaler | None = None
        self._refused = sum(self._table.refused)
        if settings.preload and not self._preloads:
            log.warning("Pool %r ignores preload=True, which needs Linux", settings.name)

    @property
    def _preloads(self) -> bool:
        return self.settings.preload and sys.platform == "linux"

    def record_lost_workers(self, *, just_died: bool) -> None:
        """The workers of a dead supervisor have died with it."""
        table = self._table
        for index in range(MAX_WORKERS):
            if table.state[index] != State.EMPTY:
                counters = Counters(table, index)
                if table.state[index] == State.BUSY:
                    counters.end_call("lost", 0.0)
                counters.count_restart()
                slots.SupervisorSlot(table, index).record_exit(-signal.SIGKILL)
                # If the supervisor died a while ago, another process may have this pid now.
                if just_died and table.pid[index]:
                    process_tree.kill_session(table.pid[index])

    def step(self, now: float, *, booting: bool) -> float:
        """Do what is due, and return when to call this again."""
        # A call that begins now is due no sooner than this.
        wake = now + max(self.settings.kill_after, _SHORTEST_POLL_INTERVAL)
        wake = min(wake, self._autoscale(now), self._step_template(now, booting))
        size = 0 if self._closed else min(self._table.current_size(), MAX_WORKERS)
        can_fork = self._template.can_fork or not self._preloads
        for index in range(len(self._slots), size):
            self._slots.append(Slot(self._table, index, self._resources.children, self._prepare))
        starting = sum(slot.is_starting for slot in self._slots)
        for index, slot in enumerate(self._slots):
            starting -= (was_starting := slot.is_starting)
            may_start = can_fork and starting < _STARTS_AT_ONCE
            due = slot.step(now, wanted=index < size, may_start=may_start, quiet=booting)
            wake = min(wake, due)
            starting += slot.is_starting
            if self._preloads and slot.is_starting and not was_starting:
                # A large template is slow to fork, and other work must not wait for many forks.
                can_fork, wake = False, now
        return min(wake, self._step_template(now, booting)) if self._closed else wake

    def _step_template(self, now: float, booting: bool) -> float:
        # The template's exit may remove files that its workers still use.
        in_use = self._template.is_running and not all(slot.is_empty for slot in self._slots)
        wanted = self._preloads and (in_use or not self._closed)
        return self._template.step(now, wanted=wanted, quiet=booting)

    def _autoscale(self, now: float) -> float:
        table, settings, scaler = self._table, self.settings, self._autoscaler
        if settings.max_workers is None or self._closed:
            return math.inf
        if scaler is None or scaler.smallest != table.size[0]:
            # A standby keeps the size that it finds. `scale` starts again from the new one.
            size = table.grown[0] if scaler is None else 0
            scaler = self._autoscaler = Autoscaler(
                table.size[0], settings.max_workers, settings.idle_timeout, size, now
            )
        if now >= scaler.next_sample:
            before = scaler.size
            scaler.observe(self._read_load(), now)
            slots.grow(table, scaler.size if scaler.size > scaler.smallest else 0)
            if scaler.size != before:
                log.info("Pool %r goes from %d to %d workers", settings.name, before, scaler.size)
        return scaler.next_sample

    def _read_load(self) -> Load:
        table = self._table
        states = bytes(table.state)
        busy = states.count(State.BUSY)
        # With a free worker, callers wait for something else: a full batch, or one chosen worker.
        waiting = 0 if slots.find_free(table) >= 0 else count_waiting(table)
        # Under max_waiting, callers are refused instead of waiting.
        earlier, self._refused = self._refused, sum(table.refused)
        return Load(busy + states.count(State.IDLE), busy, waiting + self._refused - earlier)

    def is_ready(self) -> bool:
        return len(self._slots) > 0 and all(slot.is_ready for slot in self._slots)

    def is_empty(self) -> bool:
        return not self._template.is_running and all(slot.is_empty for slot in self._slots)

    def failure(self) -> str | None:
        failures = (self._template.failure, *(slot.failure for slot in self._slots))
        return next(filter(None, failures), None)

    def describe(self) -> dict[str, Any]:
        """For the manifest."""
        failure = self.failure()
        lost = [
            index
            for index, slot in enumerate(self._slots[: self._table.current_size()])
            if not self._closed and (slot.is_lost or (failure and slot.is_empty))
        ]
        return {
            "number": self.number,
            "driver": self.settings.driver,
            "lost": lost,
            "start_error": _summarize(failure) if failure and lost else None,
        }

    def renew(self, now: float) -> None:
        """Replace every worker, each after its call."""
        self._template.stop(now)
        for slot in self._slots:
            slot.reset_backoff()
            slot.retire(now)

    def configure(self, settings: Settings, now: float) -> None:
        if settings.workers != self.settings.workers:
            slots.resize(self._table, settings.workers)
        if settings != self.settings:
            self.renew(now)
            self._autoscaler = None
            slots.grow(self._table, 0)
        self.settings, self._closed = settings, False

    def close(self, now: float, grace: Grace = FINISH) -> None:
        self._closed = True
        for slot in self._slots:
            slot.retire(now, grace)

    def _prepare(self, index: int, is_first: bool) -> tuple[WorkerConfig, Forker]:
        limit = self.settings.max_calls
        if limit and is_first:
            limit = first_call_limit(limit, index, self._table.current_size())
        config = self._configure_worker(index, limit)
        title = f"gsyncinvoke: worker {self.settings.name} {index}"
        if self._preloads:
            return config, self._template.forker(title, config)
        return config, self._resources.children.forker(title, partial(_run_worker, config))

    def _configure_worker(self, index: int, max_calls: int | None) -> WorkerConfig:
        resources = self._resources
        return WorkerConfig(
            runtime=resources.runtime,
            number=self.number,
            slot=index,
            settings=self.settings,
            modules=resources.spec.modules,
            factory=self._plan.factory,
            argument=self._plan.argument,
            max_calls=max_calls,
            log_file=resources.log_file,
            watch=resources.spec.watch,
        )


def _run_worker(config: WorkerConfig, control: ControlSocket) -> None:
    with few_collections():
        loaded = load(config)
    serve(config, control, loaded)


def _summarize(failure: str) -> str:
    """The line of a traceback that names the last exception, or else how the process ended."""
    _, is_traceback, frames = failure.rpartition("Traceback (most recent call last):\n")
    lines = frames.splitlines() if is_traceback else failure.splitlines()
    return next((line for line in lines if not line.startswith(" ")), "")[:_LONGEST_SUMMARY]


def first_call_limit(max_calls: int, index: int, workers: int) -> int:
    """The first workers leave at even intervals, so their replacements do too."""
    return max_calls - index % workers * max_calls // workers


class Autoscaler:
    """Grows a pool while callers wait, and shrinks it to what the last `idle_timeout` needed.

    It does no I/O and reads no clock.

    Callers choose workers at random, so under light traffic no one worker stays idle. What counts
    is how many were busy at once.
    """

    def __init__(self, smallest: int, largest: int, idle_timeout: float, size: int, now: float):
        self.smallest = smallest
        self.size = max(size, smallest)
        self.next_sample = now
        self._largest = max(largest, smallest)
        self._idle_timeout = idle_timeout
        # For each size, when the pool last needed to be that large.
        self._needed_at = [now] * (MAX_WORKERS + 1)
        self._queue_since = now
        self._waiting = 0

    def observe(self, load: Load, now: float) -> None:
        if not self._waiting:
            self._queue_since = now
        is_lasting = now - self._queue_since >= _SHORTEST_QUEUE
        if is_lasting and load.waiting > self._waiting * (1 - _DRAINING):
            # At most double, because a short backlog says little about the load behind it.
            wanted = load.ready + min(load.waiting, load.ready)
            self.size = max(self.size, min(wanted, self._largest))
        self._waiting = load.waiting
        needed = self.size if load.waiting else load.busy
        if needed > self.smallest:
            needed += max(1, needed // _SPARE_EVERY)
        self._needed_at[min(needed, self.size)] = now
        while self.size > self.smallest and now - self._needed_at[self.size] >= self._idle_timeout:
            self.size -= 1
        is_at_rest = self.size == self.smallest and not load.waiting
        self.next_sample = now + (_SAMPLE_INTERVAL_AT_REST if is_at_rest else _SAMPLE_INTERVAL)
