"""Leases: the right to run some jobs or items, every write under it, and its end.

A transaction that needs both locks the tasks' rows before the lease's.
"""

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import sqlalchemy as sa

from ..._core.errors import Error
from .._endings import TryError
from . import failures, items, jobs, rows, states
from .errors import describe, is_transient
from .schema import (
    Held,
    Now,
    by_index,
    constant,
    leases,
    retries,
    tasks,
    write_numbers,
)
from .statements import CompiledStatement, number

T = TypeVar("T")

_IS_MINE = leases.c.task_id == number("my_task"), leases.c.id == number("my_id")
_RENEWED = {"step": number("my_step") + 1, "lease_until": Now() + number("ms")}
_FENCED = leases.update().where(*_IS_MINE, leases.c.step == number("my_step")).values(_RENEWED)
_NEW = leases.insert().values(task_id=number("my_task"), id=number("my_id"), **_RENEWED)
_OPEN = CompiledStatement(lambda _: _NEW)
_RENEW = CompiledStatement(lambda _: _FENCED)
_RENEW_IF_FRESH = CompiledStatement(lambda _: _FENCED.where(leases.c.is_stale == constant(0)))


class Declined(Error):
    """This process may not run the task now, and the message says why."""


class LeaseLost(Exception):
    """Another process has ended the lease."""


class Repeating(Protocol):
    """Runs some work, and again if it is not known to have committed."""

    def __call__(self, work: Callable[[sa.Connection], T], *, transaction: bool = False) -> T: ...


def new_holder() -> str:
    return f"{os.uname().nodename[:200]} {os.urandom(6).hex()}"


def host_of(holder: str) -> str:
    return holder.rpartition(" ")[0]


class Lease:
    """The holder's side. Its row is made by the first write.

    Each write checks the row's step, and raises it. So a holder whose lease has been ended changes
    nothing, and a write counts once even if the database never said whether it had committed.
    """

    def __init__(self, run: Repeating, holder: str, seconds: float, task_id: int = 0) -> None:
        self.id = int.from_bytes(os.urandom(7), "big")
        self.holder = holder
        self._run = run
        self._task_id = task_id
        self._ms = math.ceil(seconds * 1000)
        self._key = leases.c.task_id == task_id, leases.c.id == self.id
        self._step = 0
        self._has_renewed = False

    @property
    def is_open(self) -> bool:
        return self._step > 0

    def write(self, work: Callable[[sa.Connection], T]) -> T:
        """Run `work` in a transaction. It must call `renew` before it changes anything."""
        results: list[T] = []

        def attempt(connection: sa.Connection) -> T:
            if results and self._stored_step(connection) == self._step + 1:
                self._has_renewed = True
                return results[-1]
            self._has_renewed = False
            result = work(connection)
            if self._has_renewed:
                results.append(result)
            return result

        result = self._run(attempt, transaction=True)
        self._step += self._has_renewed
        return result

    def renew(self, connection: sa.Connection, columns: dict[str, Any]) -> None:
        if not self.is_open:
            _OPEN.update(connection, self._with_fence({**columns, "holder": self.holder}))
        elif not _RENEW.update(connection, self._with_fence(columns)):
            raise LeaseLost
        self._has_renewed = True

    def renew_alone(self, columns: dict[str, Any]) -> bool:
        """In one statement. False, with nothing written, if the lease is stale or lost."""
        values = self._with_fence(columns)
        is_written = (
            self._run(lambda connection: _RENEW_IF_FRESH.update(connection, values)) > 0
            or self._run(self._stored_step) == self._step + 1
        )
        self._step += is_written
        return is_written

    def row(self, connection: sa.Connection) -> Any:
        return connection.execute(sa.select(leases).where(*self._key)).one()

    def update(self, connection: sa.Connection, **values: Any) -> None:
        connection.execute(leases.update().where(*self._key).values(values))

    def delete_empty(self) -> None:
        """For a job runner that holds no job. Its next write would be under a new lease."""
        self._run(lambda connection: connection.execute(leases.delete().where(*self._key)))

    def _with_fence(self, columns: dict[str, Any]) -> dict[str, Any]:
        fence = {"my_task": self._task_id, "my_id": self.id, "my_step": self._step, "ms": self._ms}
        return fence | columns

    def _stored_step(self, connection: sa.Connection) -> int | None:
        """It waits for a transaction that is still under way."""
        query = sa.select(leases.c.step).where(*self._key).with_for_update()
        return connection.scalars(query).first()


class Wait(NamedTuple):
    """No item of the task is to start for so many seconds."""

    seconds: float
    reason: str

    def values(self, task: Any) -> dict[str, Any]:
        until = task.now + math.ceil(self.seconds * 1000)
        is_later = self.seconds > 0 and until > task.wake_at
        return {"wake_at": until, "wait_reason": self.reason} if is_later else {}


def give_up(connection: sa.Connection, task: Any, memo: str, error: TryError | None = None) -> None:
    """Fail a task that is held. It stays so until its last lease ends."""
    if states.allows(task, "give up"):
        states.move(connection, [task], "give up", memo=rows.error_json(connection, memo))
        if error is not None:
            note_error(connection, task, error)


def note_error(connection: sa.Connection, task: Any, error: TryError) -> None:
    """For an error of the task itself, not of an item."""
    rows.update(connection, task.id, **failures.describe(connection, task.name, error))
    failures.remember(connection, [(task.name, error, False)])


def end_for_task(connection: sa.Connection, lease: Any, crashes: int, idempotent: bool) -> None:
    """Give a lease's items back. If it is the last, hand the task back or finish it.

    The transaction has locked the task's row. The lease may be in that row, if it is an earlier
    release's.
    """
    is_own_row = not hasattr(lease, "task_id")
    task = rows.fetch(connection, lease.id if is_own_row else lease.task_id)
    values: dict[str, Any] = {}
    rest, has_progress = range(0), False
    if is_own_row:
        values.update(started_items=None, returned_items=None, step=task.step + 1)
    else:
        values.update(success=task.success + lease.success, fail=tasks.c.fail + lease.fail)
        values.update(failed_tries=lease.failed_tries)
        rest, has_progress = range(lease.next_item, lease.end_item), lease.success + lease.fail > 0
        if rest and rest.stop == task.next_item:
            values["next_item"], rest = rest.start, range(0)
        taken = retries.c.task_id == task.id, retries.c.share_id == lease.id
        connection.execute(retries.update().where(*taken).values(share_id=None))
        connection.execute(
            leases.delete().where(leases.c.task_id == task.id, leases.c.id == lease.id)
        )
    connection.exec_driver_sql("SAVEPOINT settling")
    # If the record cannot be settled, the task's row keeps it, for a retry to settle or refuse.
    try:
        items.settle(connection, task, lease, idempotent, rest)
    except (ValueError, sa.exc.DBAPIError) as error:
        memo = f"Its record of running items is damaged: {error}"
        if isinstance(error, sa.exc.DBAPIError):
            if is_transient(error):
                raise
            memo = f"The database refused a statement: {describe(error)}"
        connection.exec_driver_sql("ROLLBACK TO SAVEPOINT settling")
        for name, more in (("started_items", ""), ("returned_items", write_numbers(rest))):
            earlier = "" if is_own_row else getattr(task, name)
            values[name] = " ".join(filter(None, [earlier, getattr(lease, name), more]))
        give_up(connection, task, memo)
    # Holders that die together count as one crash.
    values["crashes"] = max(0 if has_progress else task.crashes, lease.crashes + crashes)
    rows.update(connection, task.id, **values)
    if not connection.scalar(sa.select(sa.func.count()).where(leases.c.task_id == task.id)):
        _release(connection, rows.fetch(connection, task.id))


def _release(connection: sa.Connection, task: Any) -> None:
    wait = items.next_due(connection, task)
    if wait == math.inf and states.state_of(task) in (states.RUNNING, states.RESUMING):
        finish(connection, task)
    else:
        retry = Wait(0 if wait == math.inf else wait, "its failed items wait for their next try")
        # With no reason to wait it is due, even if the clock has been set back since.
        due = {} if task.wait_reason else {"wake_at": min(task.wake_at, task.now)}
        states.move(connection, [task], "hand back", **(due | retry.values(task)))


def finish(connection: sa.Connection, task: Any) -> None:
    """For a task that has no item left to run."""
    if task.held and (missing := task.total - task.success - task.fail):
        memo = rows.error_json(connection, f"{missing} of its items are missing from the database.")
        states.move(connection, [task], "fail", memo=memo)
    else:
        states.move(
            connection, [task], "finish", memo=None, **{} if task.fail else failures.NO_ERROR
        )
        items.delete_some(connection, task.id)


# What follows is for a process that watches the leases of others.

_TASK = tasks.c["name", "is_job", "version", "priority", "status", "held", "total", "next_item"]
_ALL = sa.union_all(
    sa.select(*leases.c["task_id", "id", "holder", "step", "lease_until"], *_TASK)
    .add_columns((tasks.c.wake_at > Now()).label("waits"), Now().label("now"))
    .outerjoin(tasks, tasks.c.id == leases.c.task_id),
    by_index(sa.select(tasks.c.id, sa.null(), *tasks.c["holder", "step", "lease_until"]), "is_held")
    .add_columns(*_TASK, sa.false(), Now())
    .where(tasks.c.held == Held.EARLIER_RELEASE.value, tasks.c.holder.is_not(None)),
)
_FIND_ALL = CompiledStatement(lambda _: _ALL)


def find_all(connection: sa.Connection) -> list[Any]:
    """Each with its task, if it has one. An earlier release's lease in a task's row has no `id`."""
    return _FIND_ALL.select(connection, {})


def expire(connection: sa.Connection, holder: str) -> None:
    """The holder is known to be dead, so nobody need wait for its leases."""
    connection.execute(leases.update().where(leases.c.holder == holder).values(lease_until=0))


def lock(connection: sa.Connection, seen: Any) -> tuple[Any, list[Any]] | None:
    """A lease of `find_all` and the tasks or jobs that it holds, as they are now.

    None if its holder has written since, or if a row is locked, which may be what it waits for.
    """

    def locked(query: "sa.Select[Any]") -> list[Any]:
        return list(connection.execute(query.with_for_update(skip_locked=True)))

    # With the id 0 it finds nothing, but shows that the table can be written.
    held = locked(rows.BRIEF.where(tasks.c.id == seen.task_id))
    mine = leases.c.task_id == seen.task_id, leases.c.id == seen.id
    found = held if seen.id is None else locked(sa.select(leases).where(*mine))
    if not found or found[0].step != seen.step or (seen.task_id and not (held and held[0].held)):
        return None
    if not seen.task_id:
        record = jobs.Record.read(found[0])
        ids = sorted([*record.letters, *record.idempotent])
        for part in rows.in_parts(ids):
            query = rows.BRIEF.where(tasks.c.id.in_(part), tasks.c.holder == seen.holder)
            held += (free := locked(query))
            if len(free) < len(connection.execute(query).all()):
                return None
    return found[0], held


def end_silent(connection: sa.Connection, seen: Any, idempotent: bool) -> list[Any] | None:
    """End a lease of `find_all`, if it can be locked. Returns the tasks or jobs that it ran.

    A lease's row says what may run again. `idempotent` is for the task's, if an earlier release
    wrote it.
    """
    if (found := lock(connection, seen)) is None:
        return None
    lease, held = found
    if not seen.task_id:
        held = jobs.cut_off(connection, held, jobs.Record.read(lease))
        connection.execute(leases.delete().where(leases.c.task_id == 0, leases.c.id == seen.id))
    elif seen.is_job:
        started = {} if idempotent else {seen.task_id: jobs.STARTED}
        jobs.cut_off(connection, held, jobs.Record(started, {}, {seen.task_id} - started.keys()))
    else:
        end_for_task(connection, lease, 1, idempotent)
    return held
