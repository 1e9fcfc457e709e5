"""Taking jobs and saving their outcomes. A job that is held counts as started."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from ..._core.errors import ConfigError
from .._model import ACTIVE, TaskStatus
from . import rows
from .frequent import Frequent
from .polling import READY
from .schema import IS_FREE, IS_HELD, IS_READY, Now, failures, tasks
from .wakeup import Channel

_COLUMNS = tasks.c["id", "name", "priority", "params", "lock_name", "failed_tries", "crashes"]
_NEXT = Frequent(READY.with_only_columns(*_COLUMNS).with_for_update(skip_locked=True))
_THIS = sa.select(*_COLUMNS).where(IS_READY, IS_FREE, tasks.c.id == sa.bindparam("id"))
_BY_ID = tasks.update().where(tasks.c.id == sa.bindparam("job"))
_RENEWED = {
    "step": tasks.c.step + 1,
    "lease_until": Now() + sa.bindparam("lease", type_=sa.BigInteger),
}
_TAKE = Frequent(
    _BY_ID.values(
        **rows.status_values(TaskStatus.RUNNING),
        **_RENEWED,
        held=1,
        holder=sa.bindparam("me"),
        attempt=tasks.c.attempt + 1,
        started_at=sa.func.coalesce(tasks.c.started_at, Now()),
    )
)
_MINE = _BY_ID.where(tasks.c.held + 0 == 1, tasks.c.holder == sa.bindparam("me"))
_RENEW = _MINE.values(_RENEWED)
_SUCCEED = Frequent(
    _MINE.values(
        status=sa.case((tasks.c.status == "cancelled", "cancelled"), else_="done"),
        ended_at=sa.func.coalesce(tasks.c.ended_at, Now()),
        modified_at=Now(),
        result=sa.bindparam("value"),
        held=0,
        success=1,
        open_key=sa.null(),
        memo=sa.null(),
    )
)


@dataclass(frozen=True)
class Failure:
    """How a job's try ended, if not with a result."""

    error: str = ""
    in_doubt: bool = False
    # Seconds until the next try. None if there is none.
    delay: float | None = None
    reason: str | None = None
    # What to add to the job's count of failed tries, and of crashes.
    tries: int = 0
    crashes: int = 0


def take(
    connection: sa.Connection, holder: str, ms: int, name: str, version: int, count: int
) -> list[Any]:
    """In a transaction, take up to `count` jobs of that name."""
    wanted = {"name": name, "version": version, "is_job": 1, "limit": count}
    return _hold(connection, holder, ms, _NEXT.select(connection, wanted))


def take_one(connection: sa.Connection, holder: str, ms: int, job_id: int) -> list[Any]:
    found = connection.execute(_THIS.with_for_update(), {"id": job_id})
    return _hold(connection, holder, ms, list(found))


def _hold(connection: sa.Connection, holder: str, ms: int, found: list[Any]) -> list[Any]:
    if found:
        _TAKE.update(connection, *({"job": row.id, "me": holder, "lease": ms} for row in found))
    return found


def renew(connection: sa.Connection, holder: str, ms: int, ids: Collection[int]) -> None:
    """In a transaction. A row that is locked is left out: nobody can end its lease either."""
    free = sa.select(tasks.c.id).where(tasks.c.id.in_(ids)).with_for_update(skip_locked=True)
    for job_id in connection.scalars(free).all():
        connection.execute(_RENEW, {"job": job_id, "me": holder, "lease": ms})


def finish(connection: sa.Connection, holder: str, ended: list[tuple[Any, str | Failure]]) -> None:
    """Save each job's result, which is JSON, or its failure. It is safe to repeat."""
    results = []
    for job, outcome in ended:
        if isinstance(outcome, str):
            try:
                rows.check_size(connection, outcome, "The job ran, but its result")
                results.append({"job": job.id, "me": holder, "value": outcome})
            except ConfigError as error:
                outcome = Failure(str(error))
        if isinstance(outcome, Failure):
            _fail(connection, job.id, tasks.c.holder == holder, outcome)
        if job.lock_name is not None:
            Channel.TASKS.wake(connection)
    if results:
        _SUCCEED.update(connection, *results)


def give_back_others(connection: sa.Connection, holder: str, known: Collection[int]) -> None:
    """Undo a `take` that committed without the holder's hearing of it."""
    mine = tasks.c.holder == holder
    for job_id in set(connection.scalars(sa.select(tasks.c.id).where(IS_HELD, mine))) - {*known}:
        _fail(connection, job_id, mine, Failure(delay=0))


def abandon(connection: sa.Connection, lease: Any, failure: Failure) -> bool:
    """In a transaction, end a job's try unless its holder has written since `lease` was read."""
    return _fail(connection, lease.id, tasks.c.step == lease.step, failure)


def _fail(connection: sa.Connection, job_id: int, fence: Any, failure: Failure) -> bool:
    query = sa.select(tasks).where(tasks.c.id == job_id, tasks.c.held + 0 == 1, fence)
    if (row := connection.execute(query.with_for_update()).first()) is None:
        return False
    values: dict[str, Any] = {
        "held": 0,
        "failed_tries": row.failed_tries + failure.tries,
        "crashes": row.crashes + failure.crashes,
    }
    if failure.error or failure.delay is None:
        values["memo"] = rows.error_json(connection, failure.error)
    if failure.delay is not None:
        status, keeps_status = TaskStatus.PENDING, row.status not in ACTIVE
        values.update(wake_at=Now() + math.ceil(failure.delay * 1000), wait_reason=failure.reason)
    else:
        status, keeps_status = TaskStatus.FAILED, row.status == TaskStatus.CANCELLED
        values["fail"] = 1
        constants = map(sa.literal, (0, values["memo"], failure.in_doubt))
        item = sa.select(tasks.c.id, tasks.c.params, *constants).where(tasks.c.id == job_id)
        columns = ["task_id", "item", "number", "error", "in_doubt"]
        connection.execute(failures.insert().from_select(columns, item))
    if keeps_status:
        rows.update(connection, job_id, **values)
    else:
        rows.set_status(connection, row, status, **values)
    return True
