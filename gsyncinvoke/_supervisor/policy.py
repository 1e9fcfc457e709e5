"""When workers are replaced."""

import math
from typing import NamedTuple

from .._os.supervised import Backoff as Backoff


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


def first_call_limit(max_calls: int, row: int, workers: int) -> int:
    """The first workers leave at even intervals, so their replacements do too."""
    return max_calls - row % workers * max_calls // workers
