"""The lease on a task: taking it, and every write that is made under it."""

import math
import os
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

import sqlalchemy as sa

from ..._core.errors import Error
from ..._core.text import printable
from .._config import Options
from .._model import ACTIVE, TaskNotFound, TaskStatus
from . import items, rows
from .database import Work
from .frequent import Frequent
from .items import Item, Outcomes
from .queries import host_of
from .retrying import RetryingDatabase
from .schema import Now, Stage, retries, tasks
from .wakeup import Channel

# After the database has been away, every lease looks expired. A live holder writes within this.
CHALLENGE_TIME = 1.5
LONGEST_PAGE = 2000
_DELETED_AT_ONCE = 20_000


def fenced(table: sa.Table, *conditions: Any) -> Frequent:
    """An update that renews a lease, and does nothing unless the lease is as its holder left it."""
    return Frequent(
        table.update()
        .where(*conditions, table.c.holder == sa.bindparam("my_name"))
        .where(table.c.step == sa.bindparam("my_step"))
        .values(step=table.c.step + 1, modified_at=Now())
        .values(lease_until=Now() + sa.bindparam("lease", type_=sa.BigInteger))
    )


_IS_MINE = tasks.c.id == sa.bindparam("my_id")
_WRITE = fenced(tasks, _IS_MINE)
_WRITE_IF_RUNNING = fenced(tasks, _IS_MINE, tasks.c.status == TaskStatus.RUNNING.value)


class Declined(Error):
    """This process may not run the task now, and the message says why."""


class LeaseLost(Exception):
    """Another process has taken over."""


@dataclass(frozen=True)
class Wait:
    """A time, by this process's monotonic clock, before which no item of the task may start."""

    until: float = 0.0
    reason: str | None = None

    @classmethod
    def of(cls, row: Any) -> "Wait":
        return cls(monotonic() + (row.wake_at - row.now) / 1000, row.wait_reason)

    def values(self) -> dict[str, Any]:
        left = math.ceil((self.until - monotonic()) * 1000)
        return {"wake_at": Now() + left, "wait_reason": self.reason} if left > 0 else {}


def new_holder() -> str:
    return f"{os.uname().nodename[:200]} {os.urandom(6).hex()}"


def take(
    database: RetryingDatabase, row: Any, holder: str, options: Options, ms: int, *, suspect: bool
) -> Any:
    """Take the lease on the task as `row` shows it, for `ms`, and return the row as it is then.

    With `suspect`, a lease that looks good is challenged too.
    """
    if not row.held and row.status not in ACTIVE:
        remedy = {"paused": " Resume it first.", "failed": " Retry it first."}.get(row.status, "")
        raise Declined(f"Task {row.id} is {row.status}.{remedy}")
    if not row.held and row.status == TaskStatus.PENDING and row.stage != Stage.READY:
        raise Declined(f"Task {row.id} waits for its time or for its lock.")
    if row.held and row.lease_until:
        if row.lease_until >= row.now and not suspect:
            raise taken(row)
        database.run(partial(rows.touch, task_id=row.id))
        time.sleep(CHALLENGE_TIME)
    update = (
        tasks.update()
        .where(tasks.c.id == row.id, tasks.c.status == row.status)
        .where(tasks.c.attempt == row.attempt, tasks.c.step == row.step)
        .values(rows.status_values(TaskStatus.RUNNING) if row.status in ACTIVE else {})
        .values(held=1, holder=holder, attempt=row.attempt + 1, step=row.step + 1)
        .values(lease_until=Now() + ms, crashes=row.crashes + row.held)
        .values(started_at=row.started_at or Now(), on_end=options.on_end or row.on_end)
    )
    database.run(lambda connection: connection.execute(update))
    mine = database.run(partial(rows.fetch, task_id=row.id))
    if mine.holder != holder or not mine.held:
        raise taken(mine)
    return mine


def taken(row: Any) -> Declined:
    if not (row.held and row.holder):
        return Declined(f"Task {row.id} is {row.status} now.")
    left = max(0, row.lease_until - row.now) // 1000 + 1
    return Declined(
        f"Task {row.id} is already running on {printable(host_of(row.holder))}: it has a live "
        f"owner. If that process has just died, try again when its lease ends, in {left} s."
    )


class Lease:
    """The right to run all of a task's items.

    Each write checks the holder and the step. So a holder that has been replaced changes nothing,
    and a write can be repeated if the database never said whether it had committed.
    """

    def __init__(self, database: RetryingDatabase, row: Any, ms: int) -> None:
        self.database = database
        self.row = row
        self.ms = ms
        #: False once the task has been paused or cancelled.
        self.is_wanted = row.status == TaskStatus.RUNNING
        self.wait = Wait.of(row)
        self._step: int = row.step
        self._page_length = 16

    def save(self, progress: dict[str, Any], outcomes: Outcomes, wait: Wait | None = None) -> None:
        def more(connection: sa.Connection) -> None:
            outcomes.save(connection, self.row.id)
            if wait and (values := wait.values()):
                rows.update(connection, self.row.id, **values)

        self.write(progress, more if outcomes or wait else None)
        self.wait = wait or self.wait

    def next_page(self, first: int) -> list[Item]:
        page = self.database.run(
            lambda connection: items.read_page(connection, self.row.id, first, self._page_length)
        )
        # Measuring an item reads it, so look little further than a page is likely to reach.
        self._page_length = min(4 * len(page) + 1, LONGEST_PAGE)
        return page

    def due_retries(self, longest: int, but: Collection[int]) -> tuple[list[Item], float]:
        others = retries.c.number.not_in(but)
        return self.database.run(lambda c: items.due_retries(c, self.row.id, longest, others))

    def add_items(self, first: int, texts: list[str]) -> None:
        if texts:
            self.database.run(lambda connection: items.check_sizes(connection, first, texts))
            self.write({}, lambda connection: items.add(connection, self.row.id, first, texts))

    def delete_items(self) -> None:
        """In small steps, so that others can write in between."""
        task_id = self.row.id
        while (first := self.database.run(lambda c: items.lowest(c, task_id))) is not None:
            self.write(
                {}, partial(items.delete_below, task_id=task_id, end=first + _DELETED_AT_ONCE)
            )

    def release(self, status: TaskStatus, memo: str | None = None) -> None:
        """The status stands only if no user has set another meanwhile."""

        def more(connection: sa.Connection) -> None:
            if self.is_wanted:
                text = memo and rows.error_json(connection, memo)
                rows.set_status(connection, self.row, status, memo=text, **self.wait.values())
            else:
                # It may have been resumed, or have a lock to pass on.
                Channel.TASKS.wake(connection)

        self.write({"held": 0}, more)

    def write(self, values: dict[str, Any], more: Work[Any] | None = None) -> None:
        """Set columns of the task's row, and run `more` in the same transaction."""
        parameters = {**values, "my_id": self.row.id, "my_name": self.row.holder}
        parameters.update(my_step=self._step, lease=self.ms)

        def write(connection: sa.Connection) -> bool:
            update = _WRITE_IF_RUNNING if self.is_wanted else _WRITE
            if (written := bool(update.update(connection, parameters))) and more:
                more(connection)
            return written

        while not self.database.run(write, transaction=more is not None):
            try:
                row = self.database.run(partial(rows.fetch, task_id=self.row.id))
            except TaskNotFound:
                raise LeaseLost from None
            if (row.attempt, row.step) == (self.row.attempt, self._step + 1):
                break
            if (row.holder, row.step) != (self.row.holder, self._step):
                raise LeaseLost
            self.is_wanted = False
        self._step += 1
