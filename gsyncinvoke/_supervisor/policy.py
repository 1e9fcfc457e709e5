"""When workers are replaced."""

import math
from typing import NamedTuple

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
# A process that did start may have been killed from outside, and is wanted back sooner.
_LONGEST_PAUSE_IF_STARTED = 1.0
_SETTLED = 1.0


class Grace(NamedTuple):
    """Seconds that a worker gets to leave, if it is in a call and if it is not."""

    for_call: float
    for_hook: float


# Only the call's own deadline and the stop hook's own bound apply.
ENDLESS = Grace(math.inf, math.inf)
# The server has gone, so nobody waits for a call that still runs.
DRAIN = Grace(5.0, 5.0)
ABANDON = Grace(0.0, 5.0)
HURRIED = Grace(0.0, 1.0)


class Backoff:
    """Spaces out the starts of a process that keeps dying for no fault of a call."""

    def __init__(self) -> None:
        self._pause = 0.0

    def after_death(self, *, started: bool, worked: bool, lived: float) -> float:
        """Seconds until the next start."""
        if started and (worked or lived > _SETTLED):
            self._pause = 0.0
        else:
            longest = _LONGEST_PAUSE_IF_STARTED if started else _LONGEST_PAUSE
            self._pause = min(max(self._pause * 2, _FIRST_PAUSE), longest)
        return self._pause


def first_call_limit(max_calls: int, row: int, workers: int) -> int:
    """The first workers leave at even intervals, so their replacements do too."""
    return max_calls - row % workers * max_calls // workers
