"""The SQL of a task's holder: taking the claim, and every write made under it."""

import json
import os
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import sqlalchemy as sa

from ..._core.errors import Error
from ..._core.text import printable
from ..._os.log import log
from .._model import TaskNotFound, TaskStatus
from .._values import LARGEST_VALUE
from .database import Database, Work, describe, is_transient
from .schema import Now, failures, items, tasks
from .store import fetch, status_values, touch

T = TypeVar("T")

# After the database has been away, every lease looks expired. A live holder writes within this.
_CHALLENGE_TIME = 1.5
_BETWEEN_TRIES = 0.2
_PAGE = 1000
_DELETE = 20_000

_WRITE = (
    tasks.update()
    .where(tasks.c.id == sa.bindparam("my_id"), tasks.c.attempt == sa.bindparam("my_attempt"))
    .where(tasks.c.step == sa.bindparam("my_step"))
    .values(step=tasks.c.step + 1, modified_at=Now(), lease_until=Now() + sa.bindparam("lease"))
)
_WRITE_IF_RUNNING = _WRITE.where(tasks.c.status == TaskStatus.RUNNING.value)


class Declined(Error):
    """The task cannot be claimed, and the message says why."""


class LeaseLost(Exception):
    pass


def new_holder() -> str:
    return f"{os.uname().nodename[:200]} {os.urandom(6).hex()}"


class Lease:
    """Each write checks the attempt, so a replaced holder changes nothing; and the step, so a
    write can be repeated when the database never said whether it had committed."""

    def __init__(
        self, database: Database, task_id: int, lease: float, give_up: Callable[[float], bool]
    ) -> None:
        self._database = database
        self._lease = int(lease * 1000)
        self._give_up = give_up
        self._attempt = self._step = 0
        self._page_length = 16
        self.id = task_id
        # False once a user has paused or cancelled the task.
        self.is_wanted = True

    def take(self, holder: str, *, suspect: bool) -> Any:
        """Return the row. With `suspect`, a lease that looks good is challenged too."""
        row = self._retry_until_available(lambda connection: fetch(connection, self.id))
        if not row.held and row.status not in (TaskStatus.PENDING, TaskStatus.RUNNING):
            remedy = {"paused": " Resume it first.", "failed": " Retry it first."}.get(
                row.status, ""
            )
            raise Declined(f"Task {self.id} is {row.status}.{remedy}")
        if row.held and row.lease_until:
            if row.lease_until >= row.now and not suspect:
                raise self._taken(row)
            self._retry_until_available(lambda connection: touch(connection, self.id))
            time.sleep(_CHALLENGE_TIME)
        self.is_wanted = row.status in (TaskStatus.PENDING, TaskStatus.RUNNING)
        update = (
            tasks.update()
            .where(tasks.c.id == self.id, tasks.c.status == row.status)
            .where(tasks.c.attempt == row.attempt, tasks.c.step == row.step)
            .values(status_values(TaskStatus.RUNNING) if self.is_wanted else {})
            .values(held=1, holder=holder, attempt=row.attempt + 1, step=row.step + 1)
            .values(lease_until=Now() + self._lease, crashes=tasks.c.crashes + row.held)
            .values(started_at=row.started_at or Now())
        )
        self._retry_until_available(lambda connection: connection.execute(update))
        mine = self._retry_until_available(lambda connection: fetch(connection, self.id))
        if mine.holder != holder or not mine.held:
            raise self._taken(mine)
        self._attempt, self._step = mine.attempt, mine.step
        return mine

    def _taken(self, row: Any) -> Declined:
        if not row.held:
            return Declined(f"Task {self.id} is {row.status} now.")
        host = printable((row.holder or "").rpartition(" ")[0])
        left = max(0, row.lease_until - row.now) // 1000 + 1
        return Declined(
            f"Task {self.id} is already running: it has a live owner on {host}. "
            f"If that process has just died, try again when its lease ends, in {left} s."
        )

    def save(self, progress: dict[str, Any], failed: list[dict[str, Any]]) -> None:
        rows = [{**row, "task_id": self.id, "error": json.dumps(row["error"])} for row in failed]
        self._write(progress, (lambda c: c.execute(failures.insert(), rows)) if rows else None)

    def add_items(self, first: int, chunk: list[str]) -> None:
        rows = [
            {"task_id": self.id, "number": n, "item": item} for n, item in enumerate(chunk, first)
        ]
        if rows:
            self._write({}, lambda connection: connection.execute(items.insert(), rows))

    def finish_listing(self, total: int) -> None:
        self._write({"listed": 1, "total": total})

    def delete_items(self) -> None:
        """In small steps, so that others can write in between."""
        mine = items.c.task_id == self.id
        lowest = sa.select(items.c.number).where(mine).order_by(items.c.number).limit(1)
        while (
            first := self._retry_until_available(lambda connection: connection.scalar(lowest))
        ) is not None:
            delete = items.delete().where(mine, items.c.number < first + _DELETE)
            self._write({}, partial(sa.Connection.execute, statement=delete))

    def read_items(self, numbers: set[int]) -> dict[int, str]:
        query = self._items().where(items.c.number.in_(numbers))
        return dict(
            self._retry_until_available(lambda connection: connection.execute(query).tuples().all())
        )

    def read_page(self, first: int) -> list[tuple[int, str]]:
        """The items from that number on, as many as are cheap to hold."""
        rest = [items.c.task_id == self.id, items.c.number >= first]
        sizes = sa.select(sa.func.length(items.c.item)).where(*rest).order_by(items.c.number)

        def read(connection: sa.Connection) -> list[tuple[int, str]]:
            totals = accumulate(connection.scalars(sizes.limit(self._page_length)))
            count = max(1, sum(total <= 4 * LARGEST_VALUE for total in totals))
            return list(connection.execute(self._items().where(*rest).limit(count)).tuples())

        page = self._retry_until_available(read)
        # Measuring an item reads it, so look little further than a page is likely to reach.
        self._page_length = min(2 * len(page) + 1, _PAGE)
        return page

    def release(self, status: TaskStatus, memo: str | None = None) -> None:
        """The status stands only if no user has set another meanwhile."""
        while True:
            before = self.is_wanted
            ending = {**status_values(status), "memo": memo and json.dumps(memo)} if before else {}
            if self._try_write({}, None, {"held": 0, **ending}):
                return

    def _items(self) -> Any:
        columns = sa.select(items.c.number, items.c.item)
        return columns.where(items.c.task_id == self.id).order_by(items.c.number)

    def _write(self, values: dict[str, Any], more: Work[Any] | None = None) -> None:
        while not self._try_write(values, more):
            pass

    def _try_write(
        self, values: dict[str, Any], more: Work[Any] | None, computed: dict[str, Any] | None = None
    ) -> bool:
        """False, with nothing written, at the first sight of a pause or a cancellation."""
        update = _WRITE_IF_RUNNING if self.is_wanted else _WRITE
        if computed:
            update = update.values(computed)
        guards = {"my_id": self.id, "my_attempt": self._attempt, "my_step": self._step}
        parameters = {**values, **guards, "lease": self._lease}

        def write(connection: sa.Connection) -> bool:
            if more is None:
                return bool(connection.execute(update, parameters).rowcount)
            with self._database.transaction(connection):
                if written := bool(connection.execute(update, parameters).rowcount):
                    more(connection)
            return written

        if not self._retry_until_available(write):
            try:
                row = self._retry_until_available(lambda connection: fetch(connection, self.id))
            except TaskNotFound:
                raise LeaseLost from None
            if row.attempt != self._attempt or row.step not in (self._step, self._step + 1):
                raise LeaseLost
            if row.step == self._step:
                self.is_wanted = False
                return False
        self._step += 1
        return True

    def _retry_until_available(self, work: Work[T]) -> T:
        """Outcomes are kept for as long as the database is away."""
        began = None
        while True:
            try:
                return self._database.run(work, lock_wait=1.0)
            except sa.exc.DBAPIError as error:
                if not is_transient(error):
                    raise
                waited = 0.0 if began is None else time.monotonic() - began
                if began is None:
                    began = time.monotonic()
                    log.warning("Task %d waits for the database: %s", self.id, describe(error))
                if self._give_up(waited):
                    raise
                time.sleep(_BETWEEN_TRIES)
