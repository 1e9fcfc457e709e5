"""Measuring a process against max_memory."""

import resource

import psutil


class MemoryGauge:
    """This process's resident memory, or with `private` only what it shares with no other."""

    def __init__(self, limit: int, *, private: bool) -> None:
        self._process = psutil.Process()
        self._limit = limit
        self._is_private = private
        # At the last exact reading.
        self._private = self._resident = self._faults = 0

    def read(self) -> int:
        """Bytes. A result within the limit may be too high."""
        resident: int = self._process.memory_info().rss
        if resident <= self._limit or not self._is_private:
            return resident
        # An exact reading takes milliseconds. Memory becomes private only through a page fault.
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        copied = (faults - self._faults) * resource.getpagesize()
        if (at_most := self._private + max(0, resident - self._resident) + copied) <= self._limit:
            return at_most
        self._private = self._process.memory_full_info().uss
        self._resident, self._faults = resident, faults
        return self._private
