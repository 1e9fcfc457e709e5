"""Ages and moments, as people type them."""

import re
from datetime import timedelta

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
