"""A task's failed items as CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from decimal import Decimal

from ..tasks._stats import FailureRow
from ..tasks._values import display_json

_CHUNK_BYTES = 2**18
_MOST_ROWS = 1000
# A spreadsheet keeps this many digits of a number.
_DIGITS = 15
_PLAIN_NUMBER = re.compile(r"(0|[1-9]\d*)(\.\d*[1-9])?")
# Text that a spreadsheet reads as a number or a date: 007, 1.10, 12e3, 3-4.
_NUMBER_LIKE = re.compile(r"\s*\.?\d[\d.,]*([eE][+-]?\d+|[-/:]\d+)?\s*")
# Where the separator is a semicolon, our quotes do not count, and a cell or a row starts here.
_INNER_FORMULA = re.compile(r'(?<=[;\r\n])(?=(?:[^\S\r\n]|")*[-=+@])')


def failures_as_csv(read: Callable[[int, int], list[FailureRow]]) -> Iterator[bytes]:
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


def _cell(value: object) -> str:
    """An apostrophe makes a spreadsheet keep as text what it would run or change."""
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
