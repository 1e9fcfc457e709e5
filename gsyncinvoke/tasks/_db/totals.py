"""The sums over finished tasks, which spare a count of them all."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from .schema import PRUNED, Tallied, tasks, totals, versions


def lock(connection: sa.Connection, *, wait: bool = True) -> bool:
    """Until the transaction ends, nobody else changes the totals or passes on a task's lock.

    Take it before any task's row. Returns False if it is taken and `wait` is false.
    """
    query = sa.select(versions).with_for_update(skip_locked=not wait)
    return bool(connection.execute(query).all())


def recount(connection: sa.Connection, name: str) -> None:
    """Count all of that name's tallied tasks again, which is slow."""
    connection.execute(totals.delete().where(totals.c.name == name, totals.c.status != PRUNED))
    sums = sa.func.count(), sa.func.sum(tasks.c.success), sa.func.sum(tasks.c.fail)
    query = (
        sa.select(tasks.c.name, tasks.c.status, *sums)
        .where(tasks.c.name == name, tasks.c.tallied == Tallied.YES.value)
        .group_by(tasks.c.name, tasks.c.status)
    )
    connection.execute(totals.insert().from_select(list(totals.c), query))


def add(
    connection: sa.Connection, rows: Iterable[Any], sign: int, status: str | None = None
) -> None:
    """Add tasks to the totals of their own status or of `status`. A sign of -1 subtracts them."""
    sums: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in rows:
        counts = sums[row.name, status or row.status]
        counts["tasks"] += sign
        counts["success"] += sign * row.success
        counts["fail"] += sign * row.fail
    for (name, key), counts in sums.items():
        update = totals.update().where(totals.c.name == name, totals.c.status == key)
        more = {column: totals.c[column] + count for column, count in counts.items()}
        if not connection.execute(update.values(more)).rowcount:
            connection.execute(totals.insert().values(name=name, status=key, **counts))
