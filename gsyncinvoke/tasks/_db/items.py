"""Reading a task's stored items, and saving what became of them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import sqlalchemy as sa

from .._values import LARGEST_VALUE
from . import rows
from .schema import Now, items, retries

_PAGE_BYTES = 4 * LARGEST_VALUE
_NUMBERS_AT_ONCE = 500
_ADD_RETRY = retries.insert().values(due_at=Now() + sa.bindparam("delay", type_=sa.BigInteger))


@dataclass(slots=True)
class Item:
    """One item, as it is stored."""

    number: int
    text: str
    # Its failed tries so far. None if it has no row in `retries`.
    tries: int | None = None


@dataclass
class Outcomes:
    """What must be saved in one transaction with a task's counters."""

    # Each is an item's number, its error, and whether it is in doubt.
    failed: list[tuple[int, str, bool]] = field(default_factory=list)
    # Each is an item's number, its failed tries, and the seconds until its next try.
    to_retry: list[tuple[int, int, float]] = field(default_factory=list)
    # The items whose rows in `retries` are out of date.
    retried: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.failed or self.to_retry or self.retried)

    def save(self, connection: sa.Connection, task_id: int) -> None:
        rows.add_failures(connection, task_id, self.failed)
        for part in _parts(self.retried):
            mine = retries.c.task_id == task_id, retries.c.number.in_(part)
            connection.execute(retries.delete().where(*mine))
        again = [
            {"task_id": task_id, "number": number, "tries": tries, "delay": math.ceil(delay * 1000)}
            for number, tries, delay in self.to_retry
        ]
        if again:
            connection.execute(_ADD_RETRY, again)


def add(connection: sa.Connection, task_id: int, first: int, texts: list[str]) -> None:
    new = [{"task_id": task_id, "number": n, "item": text} for n, text in enumerate(texts, first)]
    connection.execute(items.insert(), new)


def check_sizes(connection: sa.Connection, first: int, texts: list[str]) -> None:
    for place, text in enumerate(texts, first + 1):
        if len(text) > rows.ALWAYS_FITS:
            rows.check_size(connection, text, f"Item number {place}")


def lowest(connection: sa.Connection, task_id: int, first: int = 0) -> int | None:
    rest = sa.select(items.c.number).where(items.c.task_id == task_id, items.c.number >= first)
    return connection.scalars(rest.order_by(items.c.number).limit(1)).first()


def delete_below(connection: sa.Connection, task_id: int, end: int) -> None:
    connection.execute(items.delete().where(items.c.task_id == task_id, items.c.number < end))


def read(connection: sa.Connection, task_id: int, numbers: Collection[int]) -> list[Item]:
    is_retry = (retries.c.task_id == items.c.task_id) & (retries.c.number == items.c.number)
    query = (
        sa.select(items.c.number, items.c.item, retries.c.tries)
        .select_from(items.outerjoin(retries, is_retry))
        .where(items.c.task_id == task_id)
        .order_by(items.c.number)
    )
    return [
        Item(*row)
        for part in _parts(sorted(numbers))
        for row in connection.execute(query.where(items.c.number.in_(part)))
    ]


def read_page(connection: sa.Connection, task_id: int, first: int, longest: int) -> list[Item]:
    """The items from that number on, as many as are cheap to hold."""
    # The upper bound keeps a planner that has no statistics yet from sorting all the rest.
    if (start := lowest(connection, task_id, first)) is None:
        return []
    near = [items.c.task_id == task_id, items.c.number.between(start, start + 20 * longest)]
    sizes = sa.select(sa.func.length(items.c.item)).where(*near).order_by(items.c.number)
    totals = accumulate(connection.scalars(sizes.limit(longest)).all())
    count = max(1, sum(total <= _PAGE_BYTES for total in totals))
    page = sa.select(items.c.number, items.c.item).where(*near).order_by(items.c.number)
    return [Item(number, text) for number, text in connection.execute(page.limit(count)).all()]


def due_retries(
    connection: sa.Connection, task_id: int, longest: int, *wanted: Any
) -> tuple[list[Item], float]:
    """The items whose next try is due, and the seconds until the next of the others is."""
    query = (
        sa.select(retries.c.number, (retries.c.due_at - Now()).label("wait"))
        .where(retries.c.task_id == task_id, *wanted)
        .order_by(retries.c.due_at, retries.c.number)
    )
    found = connection.execute(query.limit(longest + 1)).all()
    due = [row.number for row in found[:longest] if row.wait <= 0]
    wait = max(0, found[len(due)].wait) / 1000 if len(found) > len(due) else math.inf
    return read(connection, task_id, due), wait


def _parts(numbers: list[int]) -> list[list[int]]:
    return [numbers[at : at + _NUMBERS_AT_ONCE] for at in range(0, len(numbers), _NUMBERS_AT_ONCE)]
