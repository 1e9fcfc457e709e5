"""A task's items for people: cut short on a page, or whole as CSV."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal

from ..tasks._db.reports import ItemRow
from ..tasks._values import display_json, from_json, parse_json

_CHUNK_BYTES = 2**18
_MOST_ROWS = 1000
# A spreadsheet keeps this many digits of a number.
_DIGITS = 15
_PLAIN_NUMBER = re.compile(r"(0|[1-9]\d*)(\.\d*[1-9])?")
# Text that a spreadsheet reads as a number or a date: 007, 1.10, 12e3, 3-4.
_NUMBER_LIKE = re.compile(r"\s*\.?\d[\d.,]*([eE][+-]?\d+|[-/:]\d+)?\s*")
# Where the separator is a semicolon, our quotes do not count, and a cell or a row starts here.
_INNER_FORMULA = re.compile(r'(?<=[;\r\n])(?=(?:[^\S\r\n]|")*[-=+@])')
# In stored JSON: an object that stands for a UUID, Decimal or time, and escaped characters.
_TAGGED = re.compile(r'\{"\$(?:uuid|decimal|date|datetime)":\[?("[^"]*")[^{}]*\}')
_ESCAPES = re.compile(r'(?:\\u[0-9a-f]{4}|\\["\\bfnrt])+|(?P<cut>\\(u[0-9a-f]*)?$)')


def preview(stored: str | None, longest: int) -> str:
    """The start of a stored value, which may itself have been cut anywhere."""
    try:
        value = parse_json(stored or '""')
        text = value if isinstance(value, str) else display_json(value, ensure_ascii=False)
    except ValueError:
        text = stored or ""
        if text.startswith("+"):
            text = _TAGGED.sub(r"\1", text[1:]).replace('"$$', '"$')
        text = _ESCAPES.sub(lambda m: "" if m["cut"] else json.loads(f'"{m[0]}"'), text)
        # The cut may have split the two halves of a character.
        text = re.sub("[\ud800-\udbff]$", "", text.removeprefix('"')) + "…"
    return text if len(text) <= longest else f"{text[:longest]}…"


def items_as_csv(read: Callable[[int, int], list[ItemRow]]) -> Iterator[bytes]:
    """`read(after, limit)` is a query of its own, so a slow download holds no lock."""
    # Without the byte order mark, Excel does not read the file as UTF-8.
    yield "item,error,in_doubt\r\n".encode("utf-8-sig")
    after, limit = -1, 10
    while rows := read(after, limit):
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_ALL).writerows(
            (_cell(row.item), _cell(row.error), "yes" if row.in_doubt else "no") for row in rows
        )
        yield (data := text.getvalue().encode(errors="backslashreplace"))
        # An item can take a megabyte, so the number of rows follows their size.
        after = rows[-1].number
        limit = max(1, min(_MOST_ROWS, 2 * limit, len(rows) * _CHUNK_BYTES // len(data)))


def _cell(stored: str | None) -> str:
    """An apostrophe makes a spreadsheet keep as text what it would run or change."""
    value = from_json(stored or '""')
    if isinstance(value, dict | list | bool | None):
        text = display_json(value, ensure_ascii=False)
    else:
        text = str(value).replace("\0", "\\x00")
    is_long = len(text) > _DIGITS and sum(map(str.isdigit, text[:100])) > _DIGITS
    if isinstance(value, int | float | Decimal):
        is_safe = isinstance(value, float) or not is_long
    elif _NUMBER_LIKE.fullmatch(text):
        is_safe = not is_long and _PLAIN_NUMBER.fullmatch(text) is not None
    else:
        # Some spreadsheets skip white space before a formula.
        is_safe = not (text.startswith(("\t", "\r")) or text.lstrip().startswith(tuple("=+-@")))
    return ("" if is_safe else "'") + _INNER_FORMULA.sub("'", text)
