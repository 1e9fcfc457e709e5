"""The random slot at which a search for an idle worker begins."""

from random import Random

# A worker that has slept through a hundred calls takes twice as long to answer, its memory having
# left the processor's caches. So in a large pool, a run of calls keeps to two neighbours.
_NEIGHBOURS = 2
_RUN = 32
_SMALL_POOL = 8


class SlotPicker:
    """Spreads one process's calls evenly over a pool."""

    def __init__(self) -> None:
        self._random = Random().random
        self._picks = 0
        self._first = 0.0

    def pick(self, size: int) -> int:
        if size <= _SMALL_POOL:
            return int(self._random() * size)
        if self._picks % _RUN == 0:
            self._first = self._random()
        self._picks += 1
        return int(self._first * size + self._random() * _NEIGHBOURS) % size
