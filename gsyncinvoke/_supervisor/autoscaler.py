"""Choosing the size of a pool that has max_workers. It does no I/O and has no clock."""

from typing import NamedTuple

from .._core.settings import MAX_WORKERS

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


class Autoscaler:
    """Grows a pool while callers wait, and shrinks it to what the last `idle_timeout` needed.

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
