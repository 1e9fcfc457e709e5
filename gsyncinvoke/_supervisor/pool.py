"""The supervisor's side of a pool: its table and its slots."""

import signal

from .._core.settings import MAX_WORKERS, Settings
from .._os import process_tree
from .._os.children import Children
from .._os.log import LogFile
from .._protocol import slots
from .._protocol.counters import Counters
from .._protocol.runtime import Runtime
from .._protocol.table import State, Table
from .._worker.config import WorkerConfig
from .policy import ENDLESS, Grace, first_call_limit
from .slot import Slot
from .spec import Spec

# More at once would only slow each other towards start_timeout.
_STARTS_AT_ONCE = 32


class Pool:
    def __init__(
        self,
        settings: Settings,
        number: int,
        runtime: Runtime,
        spec: Spec,
        children: Children,
        log_file: LogFile,
    ) -> None:
        self.settings = settings
        self.number = number
        self._runtime = runtime
        self._spec = spec
        self._children = children
        self._log_file = log_file
        self._table = Table(runtime.table(number), create=True)
        slots.resize(self._table, self._table.size[0] or settings.workers)
        self._slots: list[Slot] = []
        self._closed = False

    def bury_predecessors(self, *, just_died: bool) -> None:
        """The workers of a dead supervisor have died with it."""
        table = self._table
        for row in range(MAX_WORKERS):
            if table.state[row] != State.EMPTY:
                counters = Counters(table, row)
                if table.state[row] == State.BUSY:
                    counters.end_call("lost", 0.0)
                counters.count_restart()
                slots.SupervisorSlot(table, row).record_exit(-signal.SIGKILL)
                # Any later, and the pid may be another process's.
                if just_died and table.pid[row]:
                    process_tree.kill_session(table.pid[row])

    def step(self, now: float, *, booting: bool) -> float:
        size = 0 if self._closed else min(self._table.size[0], MAX_WORKERS)
        while len(self._slots) < size:
            self._slots.append(Slot(self._table, len(self._slots), self._children, self._post))
        starting = sum(slot.is_starting for slot in self._slots)
        # A call that begins now is due no sooner than this.
        wake = now + max(self.settings.kill_after, 0.05)
        for row, slot in enumerate(self._slots):
            starting -= slot.is_starting
            may_start = starting < _STARTS_AT_ONCE
            wake = min(wake, slot.step(now, wanted=row < size, may_start=may_start, quiet=booting))
            starting += slot.is_starting
        return wake

    def is_ready(self) -> bool:
        return len(self._slots) > 0 and all(slot.is_ready for slot in self._slots)

    def is_empty(self) -> bool:
        return all(slot.child is None for slot in self._slots)

    def failure(self) -> str | None:
        return next((slot.failure for slot in self._slots if slot.failure), None)

    def renew(self, now: float) -> None:
        """Replace every worker, each after its call."""
        for slot in self._slots:
            slot.forgive()
            slot.retire(now)

    def configure(self, settings: Settings, now: float) -> None:
        if settings.workers != self.settings.workers:
            slots.resize(self._table, settings.workers)
        if settings != self.settings:
            self.renew(now)
        self.settings, self._closed = settings, False

    def close(self, now: float, grace: Grace = ENDLESS) -> None:
        self._closed = True
        for slot in self._slots:
            slot.retire(now, grace)

    def _post(self, row: int, is_first: bool) -> WorkerConfig:
        limit = self.settings.max_calls
        if limit and is_first:
            limit = first_call_limit(limit, row, self._table.size[0])
        return WorkerConfig(
            runtime=self._runtime,
            number=self.number,
            slot=row,
            settings=self.settings,
            modules=self._spec.modules,
            factory=self._spec.private_factory,
            argument=(self._runtime, self._spec.modules),
            max_calls=limit,
            log_file=self._log_file,
            watch=self._spec.watch,
        )
