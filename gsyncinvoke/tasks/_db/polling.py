"""What a dispatcher reads to find work, and how it shows that it is alive."""

import json
import os
from typing import Any

import sqlalchemy as sa

from .._config import QueueConfig
from .frequent import Frequent
from .schema import (
    IS_FREE,
    IS_HELD,
    IS_READY,
    IS_WAITING,
    Now,
    by_index,
    dispatchers,
    shares,
    tasks,
)
from .sweep import IS_UNTALLIED

_PAGE = 8


def _first(column: Any, condition: Any, *order: Any) -> Any:
    """With the order of the index, so that no planner tries a scan."""
    return sa.select(column).where(condition).order_by(*order).limit(1).scalar_subquery()


_READY_ORDER = tasks.c.name, tasks.c.priority.desc(), tasks.c.id
_GLANCE = sa.select(
    Now().label("now"),
    _first(tasks.c.wake_at, IS_WAITING, tasks.c.wake_at).label("wake_at"),
    _first(tasks.c.id, IS_UNTALLIED, tasks.c.ended_at.desc()).label("untallied"),
    _first(tasks.c.id, IS_HELD, tasks.c.held).label("held"),
    _first(tasks.c.id, IS_READY, *_READY_ORDER).label("ready"),
)
_KNOWN = tasks.c["id", "name", "is_job", "version", "priority"]
_NAMES = Frequent(
    sa.select(*_KNOWN)
    .where(IS_READY, tasks.c.name > sa.bindparam("after"))
    .order_by(*_READY_ORDER)
    .limit(_PAGE)
)
#: The first tasks of one name that code of some version can start.
READY = (
    by_index(sa.select(*_KNOWN), "ready")
    .where(IS_READY, IS_FREE, tasks.c.name == sa.bindparam("name"))
    .where(tasks.c.version <= sa.bindparam("version"), tasks.c.is_job == sa.bindparam("is_job"))
    .order_by(*_READY_ORDER[1:])
    .limit(sa.bindparam("limit", type_=sa.Integer))
)


def _either(name: str) -> Any:
    return sa.func.coalesce(shares.c[name], tasks.c[name]).label(name)


_LEASES = (
    sa.select(*_KNOWN, shares.c.id.label("share_id"), *map(_either, ("step", "lease_until")))
    .add_columns(Now().label("now"), *tasks.c["status", "next_item", "total", "wake_at", "crashes"])
    .select_from(tasks.outerjoin(shares, shares.c.task_id == tasks.c.id))
    .where(IS_HELD)
)


def glance(connection: sa.Connection) -> Any:
    """In one statement, whether there is anything to look at more closely."""
    return connection.execute(_GLANCE).one()


def first_of_each_name(connection: sa.Connection) -> dict[str, Any]:
    """It skips from name to name, so a backlog that this code cannot run costs nothing."""
    found: dict[str, Any] = {}
    after = ""
    while True:
        page = _NAMES.select(connection, {"after": after})
        for row in page:
            found.setdefault(row.name, row)
        if len(page) < _PAGE:
            return found
        after = page[-1].name


def ready_tasks(connection: sa.Connection, config: QueueConfig, limit: int) -> list[Any]:
    found: list[Any] = []
    for name in first_of_each_name(connection):
        if (options := config.options.get(name)) and not options.is_job:
            wanted = {"name": name, "version": options.version, "is_job": 0, "limit": limit}
            found += connection.execute(READY, wanted)
    return found


def leases(connection: sa.Connection) -> list[Any]:
    """A row for each task, job and share that somebody holds."""
    return list(connection.execute(_LEASES))


def expire(connection: sa.Connection, holder: str) -> None:
    """The holder is known to be dead, so nobody need wait for its leases."""
    held = connection.scalars(sa.select(tasks.c.id).where(IS_HELD, tasks.c.holder == holder)).all()
    mine = tasks.c.id.in_(held), tasks.c.holder == holder
    connection.execute(tasks.update().where(*mine).values(lease_until=0))
    connection.execute(shares.update().where(shares.c.holder == holder).values(lease_until=0))


def announce(connection: sa.Connection, key: str, config: QueueConfig, seconds: float) -> None:
    """Count as a live dispatcher for so long."""
    until = Now() + int(seconds * 1000)
    mine = dispatchers.c.id == key, dispatchers.c.pid == os.getpid()
    if connection.execute(dispatchers.update().where(*mine).values(alive_until=until)).rowcount:
        return
    gone = sa.or_(dispatchers.c.id == key, dispatchers.c.alive_until < Now())
    connection.execute(dispatchers.delete().where(gone))
    has_jobs = any(options.is_job for options in config.options.values())
    connection.execute(
        dispatchers.insert().values(
            id=key,
            host=os.uname().nodename,
            pid=os.getpid(),
            processes=config.processes,
            job_workers=sum(config.job_workers.values()) if has_jobs else 0,
            started_at=Now(),
            alive_until=until,
            versions=json.dumps({name: each.version for name, each in config.options.items()}),
        )
    )


def withdraw(connection: sa.Connection, key: str) -> None:
    connection.execute(dispatchers.delete().where(dispatchers.c.id == key))
