"""Ages and moments, as people type them."""

import re
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

import click

_UNITS = {
    name: timedelta(seconds=seconds)
    for names, seconds in (
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w wk wks week weeks", 604800),
    )
    for name in names.split()
}
_PART = r"([0-9]{1,6}(?:\.[0-9]+)?)\s*([A-Za-z]+)\s*"
_MOMENT = re.compile(
    r"(?P<date>[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2})"
    r"(?:(?:T|\s+)(?P<time>[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?))?\s*(?P<zone>\S*)",
    re.IGNORECASE,
)
_OFFSET = re.compile(r"([+-])([01][0-9]|2[0-3])(?::?([0-5][0-9]))?")


def read_older_than(text: str) -> timedelta | datetime:
    """An age, or the moment before which a task must have ended. A bare date is in UTC."""
    if (age := parse_age(text)) is not None:
        return age
    if (moment := _parse_moment(text, zone_of_dates=timezone.utc)) is None:
        raise click.BadParameter(
            f"{text!r} is not an age or a date. Give a number and a unit (90min, 12h, 30d), or a "
            "date (2030-01-31)."
        )
    return moment


def read_run_at(text: str) -> timedelta | datetime:
    """A delay, or a moment with its time zone."""
    delay = re.sub(r"^(\+|in\s)", "", text.strip(), flags=re.IGNORECASE)
    if (age := parse_age("0" if delay.lower() == "now" else delay)) is not None:
        return age
    if (moment := _parse_moment(text, zone_of_dates=None)) is None:
        raise click.BadParameter(
            f"{text!r} is not a time. Write it as '2030-01-31 09:00Z', "
            "'2030-01-31 09:00 Europe/Berlin' or 'in 2h'."
        )
    return moment


def parse_age(text: str) -> timedelta | None:
    """`90m`, `30 days` or `1d12h`. None if the text is not numbers with units."""
    text = text.strip()
    if text == "0":
        return timedelta()
    if not re.fullmatch(f"(?:{_PART}){{1,5}}", text):
        return None
    parts = re.findall(_PART, text)
    return sum((float(number) * _unit(number, name) for number, name in parts), timedelta())


def _unit(number: str, name: str) -> timedelta:
    if name == "M":
        raise click.BadParameter(
            f"the unit 'M' is ambiguous: it can mean months or minutes. Write {number}min for "
            f"minutes, or use days: {float(number) * 30:g}d."
        )
    if name.lower() in _UNITS:
        return _UNITS[name.lower()]
    if re.fullmatch("mos?|mons?|months?|y|yrs?|years?", name.lower()):
        raise click.BadParameter(
            f"the unit {name!r} is ambiguous: months and years differ in length. "
            "Use days, such as 180d, or a date."
        )
    raise click.BadParameter(f"{name!r} is not a unit. Use s, min, h, d or w.")


def _parse_moment(text: str, zone_of_dates: tzinfo | None) -> datetime | None:
    text = text.strip()
    if re.match(r"[0-9]{1,2}([-/.])[0-9]{1,2}\1[0-9]{2}", text):
        raise click.BadParameter(
            f"{text!r} is ambiguous: countries order the day and the month differently. "
            "Write the year first: 2030-01-31."
        )
    if not (match := _MOMENT.fullmatch(text)):
        return None
    year, month, day = map(int, re.split("[-/.]", match["date"]))
    clock: str = match["time"] or "0:0"
    hour, minute, second = f"{clock}:0".replace(",", ".").split(":")[:3]
    try:
        wall = datetime(year, month, day, int(hour), int(minute), int(float(second)))
        wall += timedelta(seconds=float(second) % 1)
    except (ValueError, OverflowError) as error:
        raise click.BadParameter(f"{text!r} is not on the calendar: {error}.") from None
    if match["zone"]:
        return _in_zone(wall, _zone(match["zone"]), text)
    if match["time"] or zone_of_dates is None:
        plain = wall.isoformat(" ").removesuffix(":00")
        raise click.BadParameter(
            f"{text!r} is ambiguous: it has no time zone. Write '{plain}Z' for UTC, or add an "
            "offset such as +01:00, or a zone such as Europe/Berlin."
        )
    return wall.replace(tzinfo=zone_of_dates)


def _zone(name: str) -> tzinfo:
    if name.upper() in ("Z", "UTC", "GMT"):
        return timezone.utc
    if match := _OFFSET.fullmatch(name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(offset if match[1] == "+" else -offset)
    # An abbreviation such as CST names several zones, and EST ignores daylight saving.
    zones = {key.lower(): key for key in available_timezones() if "/" in key}
    if name.lower() not in zones:
        raise click.BadParameter(
            f"{name!r} does not name one time zone. Use the 24-hour clock with Z for UTC, an "
            "offset such as +01:00, or a zone such as Europe/Berlin."
        )
    return ZoneInfo(zones[name.lower()])


def _in_zone(wall: datetime, zone: tzinfo, text: str) -> datetime:
    first, second = (wall.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    if first.utcoffset() != second.utcoffset():
        raise click.BadParameter(
            f"{text!r} is ambiguous: daylight saving skips or repeats that time. Give an offset "
            f"instead of the zone: {first:%z} or {second:%z}."
        )
    return first
