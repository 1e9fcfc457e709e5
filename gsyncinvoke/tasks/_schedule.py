"""When a schedule's ticks are."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any
from zoneinfo import ZoneInfo

from .._core.errors import ConfigError, quote

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_NEVER = 2**47
_SHORTEST_INTERVAL = timedelta(milliseconds=100)


@dataclass(frozen=True)
class Schedule:
    """A cron expression in a time zone, or an interval, and the row that each tick submits."""

    cron: str
    tz: str
    row: dict[str, Any]
    #: In milliseconds. If it is set, `cron` only describes it.
    interval: int = 0

    @classmethod
    def of(cls, when: str | timedelta, tz: str, row: dict[str, Any]) -> "Schedule":
        """Checks what a user has given."""
        if not isinstance(when, timedelta):
            (schedule := cls(when, tz, row))._check()
            return schedule
        interval, rest = divmod(when, timedelta(milliseconds=1))
        if when < _SHORTEST_INTERVAL or rest:
            raise ConfigError(
                f"The schedule's interval is {when.total_seconds():g} s. Give whole milliseconds, "
                f"and at least {_SHORTEST_INTERVAL.total_seconds():g} s."
            )
        if tz != "UTC":
            raise ConfigError(
                f"tz is {quote(tz)}, but an interval is counted from 1970 in UTC. Leave tz out, "
                "or give a cron expression such as '0 0 * * *'."
            )
        return cls(f"every {interval / 1000:.15g} s", tz, row, interval)

    @property
    def task(self) -> str:
        return str(self.row["name"])

    def _check(self) -> None:
        from cronsim import CronSimError

        try:
            now = datetime.now(self._zone())
        except (KeyError, OSError, TypeError, ValueError):
            raise ConfigError(
                f"tz is {quote(self.tz)}, which is not a time zone that this host knows. Give a "
                "name such as 'UTC' or 'Europe/Berlin'. If the name is right, pip install tzdata."
            ) from None
        try:
            if not isinstance(self.cron, str):
                raise CronSimError("It is not a string or a timedelta")
            if next(self._ticks(now), None) is None:
                raise CronSimError("No date matches it")
        except CronSimError as error:
            raise ConfigError(
                f"{quote(self.cron)} is not a cron expression: {error}. Give the minute, hour, "
                "day, month and weekday, as in '0 3 * * *'."
            ) from None

    def next_after(self, stamp: int) -> int:
        """The first tick after that time. Both are in milliseconds since 1970."""
        if self.interval:
            return min((stamp // self.interval + 1) * self.interval, _NEVER)
        ticks = self._ticks(datetime.fromtimestamp(stamp // 1000 - 60, self._zone()))
        # In an hour that daylight saving repeats, a later clock reading can be an earlier time.
        return next((tick for tick in ticks if tick > stamp), _NEVER)

    def _zone(self) -> timezone | ZoneInfo:
        return timezone.utc if self.tz == "UTC" else ZoneInfo(self.tz)

    def _ticks(self, after: datetime) -> Iterator[int]:
        from cronsim import CronSim

        parts = _SHORTHANDS.get(self.cron.strip().lower(), self.cron).split()
        # Apart, because CronSim follows daylight saving only if it is given no field for seconds.
        # That field has the same range as the minutes.
        seconds = CronSim(f"{parts.pop(0)} * * * *", after).minutes if len(parts) == 6 else {0}
        for minute in CronSim(" ".join(parts), after):
            yield from ((int(minute.timestamp()) + second) * 1000 for second in sorted(seconds))
