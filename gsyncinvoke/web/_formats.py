"""Numbers and times, as the pages write them."""

from collections.abc import Callable
from datetime import datetime, timezone

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def duration(seconds: float | None) -> str:
    """In its two largest units: `3 h 20 min`."""
    if seconds is None:
        return ""
    if seconds < 10:
        return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
    parts: list[str] = []
    rest = round(seconds)
    for name, size in _UNITS:
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count} {name}" if count else "")
    return " ".join(parts[:2]).strip()


def relative(moment: datetime, now: datetime) -> str:
    seconds = (moment - now).total_seconds()
    for name, size in _UNITS:
        if abs(seconds) >= size * (2 if size > 60 else 1):
            text = f"{int(abs(seconds) / size):,} {name}"
            return f"in {text}" if seconds > 0 else f"{text} ago"
    return "now"


FILTERS: dict[str, Callable[..., str]] = {
    "duration": duration,
    "relative": relative,
    "utc": lambda moment: f"{moment.astimezone(timezone.utc):%Y-%m-%d %H:%M:%S} UTC",
    "number": "{:,}".format,
    "count_of": lambda count, noun: f"{count:,} {noun}{'' if count == 1 else 's'}",
    "per_second": lambda rate: f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s",
}
