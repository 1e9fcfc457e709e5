"""Ages, moments and a task's parameters, as people type them."""

import json
import os
import re
from collections import Counter
from datetime import datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

import click

from ..._core.text import printable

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
# Parameters take 1 MiB at most. A file may take more, with its indentation or in UTF-16.
_LARGEST_FILE = 16 * 2**20
# As text these would be true, whatever they say.
_NEARLY_JSON = {"true": "true", "false": "false", "none": "null", "null": "null"}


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


def read_params(text: str) -> Any:
    """The value of --params: JSON, `@file`, or `-` for standard input."""
    if text == "-" or text.startswith("@"):
        path = os.path.expanduser(text.removeprefix("@"))
        source = "standard input" if path == "-" else printable(path)
        return _parse_json(_read(path, source), f"{source} is not JSON")
    if os.path.isfile(text) and not text.isdecimal():
        raise click.BadParameter(f"this is not JSON. To read the file, write @{printable(text)}.")
    return _parse_json(os.fsencode(text), "this is not JSON")


def read_param(text: str) -> tuple[str, Any]:
    """The value of --param: NAME=VALUE. VALUE is JSON if it can be read as JSON, and else text."""
    name, equals, value = text.partition("=")
    if not (name.strip() and equals):
        raise click.BadParameter(f"{text!r} is not NAME=VALUE. Write it as days=30.")
    if name != name.rstrip():
        value = value.lstrip()
    name, word = name.strip(), value.strip()
    if word.startswith(("{", "[", '"')):
        remedy = "If it is text, write it as a JSON string, in double quotes."
        return name, _parse_json(os.fsencode(value), f"the value of {name!r} is not JSON", remedy)
    if (literal := _NEARLY_JSON.get(word.lower(), word)) != word:
        raise click.BadParameter(
            f"{text!r} is ambiguous. Write {printable(name)}={literal} for JSON's {literal}, or "
            f"""{printable(name)}='"{word}"' for the text."""
        )
    if not _survives_as_float(word):
        raise click.BadParameter(
            f"{text!r} is ambiguous: as a number it would be {float(word)}. Write that for the "
            f"""number, or {printable(name)}='"{word}"' for the text."""
        )
    try:
        return name, value if word in ("NaN", "Infinity", "-Infinity") else json.loads(value)
    except ValueError:
        return name, value


def _survives_as_float(word: str) -> bool:
    """False for a number that would lose digits, and for one such as 12e34, which may be a hash."""
    if not re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?", word):
        return True
    if re.fullmatch(r"[0-9]+[eE][0-9]+|.*[eE][+-]?[0-9]{4,}", word):
        return False
    return word.lstrip("-").isdecimal() or Decimal(word) == Decimal(repr(float(word)))


def combine(params: Any, pairs: list[tuple[str, Any]]) -> Any:
    """--params with each --param added."""
    if not pairs:
        return params
    if not isinstance(params, dict | None):
        raise click.UsageError("--param adds to an object, and --params is not one. Give only one.")
    return _without_repeats([*(params or {}).items(), *pairs])


def _read(path: str, source: str) -> bytes:
    try:
        with click.open_file(path, "rb") as file:
            data: bytes = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise click.BadParameter(f"cannot read {source}: {error.strerror}.") from None
    if len(data) > _LARGEST_FILE:
        raise click.BadParameter(
            f"{source} is over the limit of 1 MiB. Store the data elsewhere, and pass its id."
        )
    if not data.strip():
        raise click.BadParameter(f"{source} is empty. For no parameters, leave --params out.")
    return data


def _parse_json(data: bytes, problem: str, remedy: str = """Write it as '{"days": 30}'.""") -> Any:
    """Given bytes, `json` reads UTF-8, UTF-16 and UTF-32, with or without a byte order mark."""
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise click.BadParameter(
            f"{problem}: byte {error.start} is not {error.encoding.upper()}. Save it as UTF-8."
        ) from None
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"{problem} ({error}). {remedy}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise click.UsageError(f"The parameter {name!r} is given more than once. Give it once.")
    return mapping
