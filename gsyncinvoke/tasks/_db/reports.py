"""The SQL that only reads, for operators."""

from datetime import datetime

import sqlalchemy as sa

from .._model import FINISHED
from .._values import from_milliseconds
from .schema import Now, tasks


def count_old(connection: sa.Connection, seconds: float) -> int:
    query = sa.select(sa.func.count()).where(
        tasks.c.status.in_([status.value for status in FINISHED]),
        tasks.c.held == 0,
        tasks.c.ended_at <= Now() - int(seconds * 1000),
    )
    return connection.execute(query).scalar_one()


def now(connection: sa.Connection) -> datetime:
    return from_milliseconds(connection.execute(sa.select(Now())).scalar_one())
