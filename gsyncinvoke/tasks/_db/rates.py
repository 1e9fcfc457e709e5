"""Sharing a rate among processes, each of which reserves the moments at which it may start."""

import sqlalchemy as sa

from . import rows
from .schema import Now, rates

#: No process reserves a moment that is more seconds away.
FURTHEST_AHEAD = 5.0

_READ = (
    sa.select(rates.c.next_at, Now().label("now"))
    .where(rates.c.name == sa.bindparam("key"))
    .with_for_update()
)
_WRITE = rates.update().where(rates.c.name == sa.bindparam("key"))


def reserve(connection: sa.Connection, name: str, length: float, longest_wait: float) -> float:
    """In a transaction, reserve the next free `length` seconds, and return the wait until then.

    If that is more than `longest_wait`, nothing is reserved.
    """
    if (row := connection.execute(_READ, {"key": name}).first()) is None:
        rows.insert_if_missing(connection, rates, {"name": name})
        row = connection.execute(_READ, {"key": name}).one()
    now = row.now * 1000
    wait = max(0.0, (row.next_at - now) / 1e6)
    if wait > 2 * (FURTHEST_AHEAD + length):
        # No reservation reaches so far. The rate has been raised, or the clock set back.
        wait = length
    elif wait > longest_wait:
        return float(wait)
    end = wait + length if wait <= longest_wait else wait
    connection.execute(_WRITE, {"key": name, "next_at": now + int(end * 1e6)})
    return float(wait)
