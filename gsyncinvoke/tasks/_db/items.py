"""A task's stored items: reading them, and saving what became of them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import sqlalchemy as sa

from .._endings import CUT_OFF, TryError
from .._values import LARGEST_VALUE
from . import failures, rows
from .schema import Now, items, read_numbers, retries, tasks
from .statements import number

_PAGE_BYTES = 4 * LARGEST_VALUE
_DELETED_AT_ONCE = 20_000
_ADD_RETRY = retries.insert().values(due_at=Now() + number("delay"))

#: An item's number, its text, and its failed tries. The last is None if it is not in `retries`.
Stored = tuple[int, str, int | None]


@dataclass
class Outcomes:
    """What must be saved in one transaction with a task's counters."""

    # Each begins with an item's number.
    failed: list[tuple[int, TryError]] = field(default_factory=list)
    # These go on with the failed tries, and the seconds until the next one.
    to_retry: list[tuple[int, TryError, int, float]] = field(default_factory=list)
    # The items whose rows in `retries` are out of date.
    retried: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.failed or self.to_retry or self.retried)

    def save(self, connection: sa.Connection, task: Any) -> None:
        failures.add(connection, task, self.failed)
        for part in rows.in_parts(self.retried):
            mine = retries.c.task_id == task.id, retries.c.number.in_(part)
            connection.execute(retries.delete().where(*mine))
        again = [
            {"task_id": task.id, "number": n, "tries": tries, "delay": math.ceil(delay * 1000)}
            | failures.describe(connection, task.name, error)
            for n, error, tries, delay in self.to_retry
        ]
        if again:
            connection.execute(_ADD_RETRY, again)
        errors = [(task.name, each[1], False) for each in self.to_retry]
        errors += [(task.name, error, True) for _, error in self.failed]
        if errors:
            rows.update(connection, task.id, **failures.describe(connection, *errors[-1][:2]))
            failures.remember(connection, errors)


def add(connection: sa.Connection, task_id: int, first: int, texts: list[str]) -> None:
    for place, text in enumerate(texts, first + 1):
        if len(text) > rows.ALWAYS_FITS:
            rows.check_size(connection, text, f"Item number {place}")
    new = [{"task_id": task_id, "number": n, "item": text} for n, text in enumerate(texts, first)]
    if new:
        connection.execute(items.insert(), new)


def _lowest(connection: sa.Connection, task_id: int, first: int = 0) -> int | None:
    rest = sa.select(items.c.number).where(items.c.task_id == task_id, items.c.number >= first)
    return connection.scalars(rest.order_by(items.c.number).limit(1)).first()


def delete_some(connection: sa.Connection, task_id: int) -> bool:
    """So few that others can write in between. Returns whether there were any."""
    if (first := _lowest(connection, task_id)) is not None:
        some = items.c.task_id == task_id, items.c.number < first + _DELETED_AT_ONCE
        connection.execute(items.delete().where(*some))
    return first is not None


def read_page(connection: sa.Connection, task_id: int, first: int, longest: int) -> list[Stored]:
    """The items from that number on, as many as are cheap to hold."""
    # The upper bound keeps a planner that has no statistics yet from sorting all the rest.
    if (start := _lowest(connection, task_id, first)) is None:
        return []
    near = [items.c.task_id == task_id, items.c.number.between(start, start + 20 * longest)]
    sizes = sa.select(sa.func.length(items.c.item)).where(*near).order_by(items.c.number)
    totals = accumulate(connection.scalars(sizes.limit(longest)).all())
    count = max(1, sum(total <= _PAGE_BYTES for total in totals))
    page = sa.select(items.c.number, items.c.item).where(*near).order_by(items.c.number)
    return [(n, text, None) for n, text in connection.execute(page.limit(count)).all()]


def _waiting(task_id: int) -> "sa.Select[Any]":
    return (
        sa.select(retries.c.number, retries.c.tries, (retries.c.due_at - Now()).label("wait"))
        .where(retries.c.task_id == task_id, retries.c.share_id.is_(None))
        .order_by(retries.c.due_at, retries.c.number)
    )


def take_retries(
    connection: sa.Connection, task_id: int, lease_id: int, longest: int
) -> tuple[list[Stored], float]:
    """The items whose next try is due, and the seconds until the next of the others is."""
    found = connection.execute(_waiting(task_id).limit(longest + 1)).all()
    due = {row.number: row.tries for row in found[:longest] if row.wait <= 0}
    wait = max(0, found[len(due)].wait) / 1000 if len(found) > len(due) else math.inf
    if not due:
        return [], wait
    taken = retries.c.task_id == task_id, retries.c.number.in_(due)
    connection.execute(retries.update().where(*taken).values(share_id=lease_id))
    query = sa.select(items.c.number, items.c.item).where(items.c.task_id == task_id)
    stored = connection.execute(query.where(items.c.number.in_(due))).all()
    texts = {row.number: row.item for row in stored}
    # Nobody would ever take a retry whose item is missing out of the table.
    Outcomes(retried=list(due.keys() - texts.keys())).save(
        connection, rows.fetch(connection, task_id)
    )
    return [(n, texts[n], tries) for n, tries in due.items() if n in texts], wait


def next_due(connection: sa.Connection, task: Any) -> float:
    """Seconds until a task that nobody holds has an item to start. Infinite if none is left."""
    if not task.listed or _lowest(connection, task.id, task.next_item) is not None:
        return 0.0
    first = connection.execute(_waiting(task.id).limit(1)).first()
    return math.inf if first is None else float(max(0, first.wait) / 1000)


def settle(
    connection: sa.Connection, task: Any, record: Any, idempotent: bool, rest: range = range(0)
) -> None:
    """Account for the items that a lease's `record` names, and give them and the `rest` back.

    Raises ValueError if the record is damaged.
    """
    started, returned = read_numbers(record.started_items), read_numbers(record.returned_items)
    if started and not idempotent:
        in_doubt = sorted(started)
        Outcomes([(n, CUT_OFF) for n in in_doubt], retried=in_doubt).save(connection, task)
        rows.update(connection, task.id, fail=tasks.c.fail + len(in_doubt))
    unrun: Collection[int] = returned | started if idempotent else returned
    left: list[Any] = [items.c.number.in_(part) for part in rows.in_parts(sorted(unrun))]
    is_known = sa.exists().where(retries.c.task_id == task.id, retries.c.number == items.c.number)
    for which in [*left, items.c.number.between(rest.start, rest.stop - 1)] if rest else left:
        new = sa.select(items.c.task_id, items.c.number).where(items.c.task_id == task.id, which)
        connection.execute(
            retries.insert().from_select(["task_id", "number"], new.where(~is_known))
        )


def settle_own_record(connection: sa.Connection, task: Any, idempotent: bool) -> Any:
    """An earlier release kept that record in the task's row. Returns the row as it is then."""
    if not (task.started_items or task.returned_items):
        return task
    settle(connection, task, task, idempotent)
    rows.update(connection, task.id, started_items=None, returned_items=None)
    return rows.fetch(connection, task.id)
