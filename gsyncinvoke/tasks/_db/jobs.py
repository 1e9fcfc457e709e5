"""Taking jobs and saving their outcomes, in a transaction under the job runner's lease."""

import math
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import sqlalchemy as sa

from ..._core.errors import ConfigError
from .._endings import CUT_OFF, MAX_CRASHES, NULL, NoResult, TryError, Verdict
from . import failures, rows, states
from .channels import DISPATCHERS
from .schema import MYSQL, Now, Stage, constant, read_numbers, tasks, write_numbers
from .statements import CompiledStatement, numbers

_COLUMNS = [
    *tasks.c["id", "status", "stage", "held", "holder", "is_job", "queue", "name", "owner"],
    *tasks.c["lock_name", "on_end", "failed_tries", "crashes"],
    sa.case((tasks.c.held == constant(0), tasks.c.params)).label("params"),
]
_SUCCEEDED = {"success": constant(1), "memo": sa.null(), **failures.NO_ERROR}


# What a lease knows of a job that is not idempotent. A started one would be in doubt. One that has
# succeeded has a row that does not yet say so.
UNSTARTED, STARTED, SUCCEEDED = "usd"


class Record:
    """What a lease says of its jobs, for when its holder has gone silent.

    In the row, `returned_items` has the idempotent jobs, and the first line of `started_items` has
    the others. The second line has a letter for each of those, so a mark changes only a few bytes.
    Each further line has an id and a result that is not null.
    """

    def __init__(self, letters: dict[int, str], results: dict[int, str], idempotent: set[int]):
        self.letters, self.results, self.idempotent = letters, results, idempotent
        self._ids = write_numbers(letters)

    @classmethod
    def read(cls, lease: Any) -> "Record":
        ids, _, rest = (lease.started_items or "").partition("\n")
        letters, *lines = rest.split("\n")
        return cls(
            dict(zip(map(int, ids.split()), chain(letters, repeat(STARTED)), strict=False)),
            {int(job): result for job, result in (line.split(" ", 1) for line in lines)},
            read_numbers(lease.returned_items),
        )

    def columns(self) -> dict[str, Any]:
        return {"returned_items": write_numbers(self.idempotent), **self.marks()}

    def marks(self) -> dict[str, Any]:
        """The columns that change while the jobs stay the same."""
        results = (f"{job} {result}" for job, result in self.results.items())
        return {"started_items": "\n".join([self._ids, "".join(self.letters.values()), *results])}


def _these(size: int) -> Any:
    return tasks.c.id.in_(numbers("job", size))


def _finish(size: int, result: Any) -> Any:
    values = states.values_for(states.RUNNING, "finish") | _SUCCEEDED
    return tasks.update().where(_these(size)).values(**values, result=result)


def _each_result(size: int) -> Any:
    results = [sa.bindparam(f"text{at}", type_=sa.Text) for at in range(size)]
    return sa.case(*zip(numbers("job", size), results, strict=True), value=tasks.c.id)


_LOCK = CompiledStatement(
    lambda size: sa.select(*_COLUMNS).where(_these(size)).with_for_update(skip_locked=True)
)
_TAKE = CompiledStatement(
    lambda size: (
        tasks.update()
        .where(_these(size))
        .values(states.values_for(states.READY, "take"))
        .values(attempt=tasks.c.attempt + constant(1))
        .values(started_at=sa.func.coalesce(tasks.c.started_at, Now()))
    )
)
_FINISH = CompiledStatement(lambda size: _finish(size, constant(NULL)))
_FINISH_WITH_RESULTS = CompiledStatement(lambda size: _finish(size, _each_result(size)))


def lock(connection: sa.Connection, ids: Sequence[int]) -> dict[int, Any]:
    """Those of the rows that nobody else has locked. A job that is not held comes with `params`."""
    found = (_LOCK.select(connection, {}, job=part) for part in rows.in_parts(ids))
    return {row.id: row for part in found for row in part}


def is_ready(row: Any) -> bool:
    return bool(row.stage == Stage.READY and row.status == "pending" and not row.held)


def take(connection: sa.Connection, ids: Sequence[int], holder: str) -> None:
    for part in rows.in_parts(ids):
        _TAKE.update(connection, {"holder": holder}, job=part)


def succeed(connection: sa.Connection, ended: list[tuple[Any, str | NoResult]]) -> None:
    """Each is a job's row and its result, as JSON."""
    plain, small = [], {}
    room = rows.ALWAYS_FITS if connection.dialect.name in MYSQL else math.inf
    for row, result in ended:
        if isinstance(result, NoResult) or row.status != "running" or len(result) > room:
            _succeed_alone(connection, row, result)
        elif result == NULL:
            plain.append(row.id)
        else:
            small[row.id], room = result, room - len(result)
        if row.lock_name is not None:
            DISPATCHERS.wake(connection)
    for part in rows.in_parts(plain):
        _FINISH.update(connection, {}, job=part)
    for part in rows.in_parts(list(small)):
        _FINISH_WITH_RESULTS.update(connection, {}, job=part, text=[small[each] for each in part])


def _succeed_alone(connection: sa.Connection, row: Any, result: str | NoResult) -> None:
    try:
        rows.check_size(connection, result if isinstance(result, str) else "", "its result")
    except ConfigError as error:
        result = NoResult.because(error)
    if isinstance(result, NoResult):
        values = {"memo": rows.error_json(connection, result.memo)}
    else:
        values = {"result": result}
    states.move(connection, [row], "finish", **(_SUCCEEDED | values))


def put_back(connection: sa.Connection, found: list[Any]) -> None:
    """For jobs that were taken and have certainly not started."""
    states.move(connection, found, "put back", attempt=tasks.c.attempt - 1)
    never = tasks.update().where(tasks.c.attempt == 0).values(started_at=None)
    for part in rows.in_parts([row.id for row in found]):
        connection.execute(never.where(tasks.c.id.in_(part)))
        if any(row.status == "paused" for row in found):
            paused = never.where(tasks.c.id.in_(part), tasks.c.status == "paused")
            connection.execute(paused.values(states.GIVING_UP_THE_LOCK))


def fail(connection: sa.Connection, ended: list[tuple[Any, TryError, Verdict]]) -> None:
    errors = []
    for row, error, verdict in ended:
        values: dict[str, Any] = {"crashes": row.crashes + error.crashed}
        reason = (
            "it raised SlowDown" if error.slow_down is not None else "it waits for its next try"
        )
        if verdict.is_failure:
            values.update(failures.describe(connection, row.name, error))
            values.update(memo=values["error"], failed_tries=row.failed_tries + 1)
            errors.append((row.name, error, verdict.delay is None))
        if verdict.delay is None:
            failures.add(connection, row, [(0, error)])
            states.move(connection, [row], "fail", fail=1, **values)
        else:
            values.update(wake_at=Now() + math.ceil(verdict.delay * 1000), wait_reason=reason)
            states.move(connection, [row], "hand back", **values)
    failures.remember(connection, errors)


def cut_off(connection: sa.Connection, found: list[Any], record: Record) -> list[Any]:
    """For jobs whose runner stopped while it held them. Returns those that were running."""

    def having(letter: str | None) -> list[Any]:
        return [row for row in found if record.letters.get(row.id) == letter]

    succeed(connection, [(row, record.results.get(row.id, NULL)) for row in having(SUCCEEDED)])
    put_back(connection, having(UNSTARTED))
    again = [row for row in having(None) if row.crashes + 1 < MAX_CRASHES]
    states.move(connection, again, "put back", crashes=tasks.c.crashes + 1)
    errors = {
        row: CUT_OFF._replace(in_doubt=row.id not in record.idempotent)
        for row in having(STARTED) + having(None)
    }
    fail(connection, [(row, errors[row], Verdict(None)) for row in errors.keys() - again])
    return list(errors)


def report(connection: sa.Connection, job_id: int, progress: tuple[int, int]) -> None:
    rows.update(connection, job_id, progress_done=progress[0], progress_total=progress[1])


def deleted(connection: sa.Connection, ids: list[int]) -> set[int]:
    parts = (sa.select(tasks.c.id).where(tasks.c.id.in_(part)) for part in rows.in_parts(ids))
    return set(ids).difference(*map(connection.scalars, parts))
