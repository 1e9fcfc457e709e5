"""Keeping to a rate that all processes share."""

import math
from time import monotonic

from .._db import rates
from .._db.leases import Repeating

# An item may start late by this share of a second. Starts are spaced out by as much more, so that
# no second has too many even then.
_SLACK = 0.03
# Starts are reserved for at most so many seconds at a time.
_LONGEST_BLOCK = 0.05


class RateLimiter:
    """The moments at which this process may start an item of one name."""

    def __init__(
        self,
        run: Repeating,
        name: str,
        rate: float,
        ahead: float = rates.FURTHEST_AHEAD,
    ) -> None:
        """A start is reserved up to `ahead` seconds early, and lost if no worker is free then."""
        self._ahead = ahead
        self._run = run
        self._name = name
        self._interval = (1 + _SLACK) / rate
        self._lateness = _SLACK * max(1.0, self._interval)
        self._most = max(1, int(rate * _LONGEST_BLOCK))
        self._next = self._ask_at = 0.0
        self._reserved = self._left = self._used = 0

    def delay(self) -> float:
        """Seconds until an item may start. Ask only when there is one to start."""
        now = monotonic()
        if (missed := math.ceil((now - self._lateness - self._next) / self._interval)) > 0:
            self._left -= missed
            self._next += missed * self._interval
        if self._left <= 0 and now >= self._ask_at:
            self._reserve()
        return max(0.0, self._next - monotonic()) if self._left > 0 else self._ask_at - now

    def use(self) -> None:
        """Call it for each item that starts, right after `delay` has returned 0."""
        self._left -= 1
        self._used += 1
        self._next += self._interval

    def _reserve(self) -> None:
        # A start that is reserved and not used is lost to the other processes.
        wanted = 2 * self._used if self._used == self._reserved else self._used
        count = min(max(wanted, 1), self._most)
        wait = self._run(
            lambda c: rates.reserve(c, self._name, count * self._interval, self._ahead),
            transaction=True,
        )
        if wait > self._ahead:
            self._ask_at = monotonic() + wait - self._ahead / 2
        else:
            self._next, self._left = monotonic() + wait, count
            self._reserved, self._used = count, 0
