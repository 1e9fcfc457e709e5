"""A task's failed items as CSV."""

import csv
import io
from collections.abc import Callable, Iterator

from ..tasks._stats import FailureRow
from ..tasks._values import display_json

_CHUNK_BYTES = 2**18
_MOST_ROWS = 1000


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
    if isinstance(value, dict | list | bool | None):
        text = display_json(value, ensure_ascii=False)
    else:
        text = str(value).replace("\0", "\\x00")
    # A spreadsheet would run these as formulas. Some skip white space first.
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text
