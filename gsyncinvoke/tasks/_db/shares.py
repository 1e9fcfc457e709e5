"""The leases on the parts of a spread task.

A share's holder takes the task's items a range at a time. It marks them in its own row, so holders
do not wait for each other. A transaction that needs both locks the task's row before a share's.
"""

import os
from collections.abc import Collection
from time import monotonic
from typing import Any

import sqlalchemy as sa

from .._model import TaskNotFound, TaskStatus
from . import items, rows
from .database import Work
from .frequent import Frequent
from .items import Item, Outcomes
from .lease import LONGEST_PAGE, Declined, Lease, LeaseLost, Wait, fenced
from .retrying import RetryingDatabase
from .schema import Now, read_numbers, retries, shares
from .schema import items as item_table
from .wakeup import Channel

# How often a holder adds its counters to the task's, and how long a range should take to run.
_REPORT_INTERVAL = 0.5

_IS_MINE = shares.c.task_id == sa.bindparam("my_task"), shares.c.id == sa.bindparam("my_id")
_WRITE = fenced(shares, *_IS_MINE)
_WRITE_IF_FRESH = fenced(shares, *_IS_MINE, shares.c.is_stale == 0)


class Share:
    """The right to run some of a task's items. It has the methods of a `Lease` that items need."""

    def __init__(
        self, database: RetryingDatabase, row: Any, holder: str, ms: int, capacity: int
    ) -> None:
        """`capacity` is the number of items that the holder runs at once."""
        self.database = database
        self.row = row
        self.is_wanted = True
        self.wait = Wait.of(row)
        self._id = int.from_bytes(os.urandom(7), "big")
        self._holder = holder
        self._ms = ms
        self._step = 0
        self._key = shares.c.task_id == row.id, shares.c.id == self._id
        self._range_length = self._capacity = capacity
        self._range_taken_at = self._reported_at = 0.0
        # The holder's counters as last saved, and as last added to the task's.
        self._counts = self._reported = row.success, row.fail

    def join(self) -> None:
        """Join a task that is held by its shares."""

        def join(connection: sa.Connection) -> None:
            row = rows.fetch(connection, self.row.id, lock=True)
            if connection.execute(sa.select(shares.c.id).where(*self._key)).first():
                return
            if not (row.status == TaskStatus.RUNNING and row.held and row.holder is None):
                raise Declined(f"Task {row.id} is {row.status} now.")
            self.wait = Wait.of(row)
            self._insert(connection, crashes=row.crashes)

        self.database.write(join)

    def replace(self, lease: Lease, progress: dict[str, Any]) -> None:
        """Turn the lease on a whole task, whose progress is saved, into its first share."""

        def more(connection: sa.Connection) -> None:
            self._insert(
                connection, **{name: progress[name] for name in ("returned_items", "crashes")}
            )
            Channel.TASKS.wake(connection)

        lease.write({"holder": None, "returned_items": None}, more)
        self.is_wanted, self.wait = lease.is_wanted, lease.wait
        self._counts = self._reported = progress["success"], progress["fail"]

    def save(self, progress: dict[str, Any], outcomes: Outcomes, wait: Wait | None = None) -> None:
        def more(connection: sa.Connection) -> None:
            outcomes.save(connection, self.row.id)
            if wait and wait.until > self.wait.until and (values := wait.values()):
                rows.update(connection, self.row.id, **values)
                rows.mark_shares_stale(connection, self.row.id)

        self._counts = progress["success"], progress["fail"]
        values = {**progress, **self._unreported()}
        is_due = wait or monotonic() - self._reported_at > _REPORT_INTERVAL
        if is_due or not self._write(_WRITE_IF_FRESH, values, more if outcomes else None):
            self._report(values, lambda connection, _: more(connection))
        if wait and wait.until > self.wait.until:
            self.wait = wait

    def next_page(self, first: int) -> list[Item]:
        """Take the next range. The holder must have saved its progress through the last one,
        and must save no `next_item` below the new one's first number."""
        page: list[Item] = []
        took = max(monotonic() - self._range_taken_at, _REPORT_INTERVAL / 4)
        length = int(self._range_length * _REPORT_INTERVAL / took)
        self._range_length = min(max(length, self._capacity), LONGEST_PAGE)

        def take(connection: sa.Connection, row: Any) -> None:
            # Towards the end the ranges get shorter, so that the holders finish together.
            length = min(self._range_length, max(self._capacity, (row.total - row.next_item) // 8))
            page[:] = items.read_page(connection, row.id, row.next_item, length)
            end = page[-1].number + 1 if page else max(row.total, row.next_item)
            rows.update(connection, row.id, next_item=end)
            if page:
                bounds = {"next_item": page[0].number, "end_item": end}
                connection.execute(shares.update().where(*self._key).values(bounds))

        self._report({}, take)
        self._range_taken_at = monotonic()
        return page

    def due_retries(self, longest: int, but: Collection[int]) -> tuple[list[Item], float]:
        found: list[tuple[list[Item], float]] = []

        def take(connection: sa.Connection, row: Any) -> None:
            free = retries.c.share_id.is_(None)
            found[:] = [items.due_retries(connection, row.id, longest, free)]
            if numbers := [item.number for item in found[0][0]]:
                taken = retries.c.task_id == row.id, retries.c.number.in_(numbers)
                connection.execute(retries.update().where(*taken).values(share_id=self._id))

        self._report({}, take)
        return found[0]

    def release(self, status: TaskStatus, memo: str | None = None) -> None:
        """Any status but pending is for the whole task, and stops the other holders too."""

        def leave(connection: sa.Connection) -> None:
            row = rows.fetch(connection, self.row.id, lock=True)
            share = connection.execute(
                sa.select(shares).where(*self._key).with_for_update()
            ).first()
            if share is None:
                return
            if status != TaskStatus.PENDING and row.status == TaskStatus.RUNNING:
                rows.set_status(
                    connection, row, status, memo=rows.error_json(connection, memo or "")
                )
            elif self.wait.until > Wait.of(row).until and (values := self.wait.values()):
                rows.update(connection, row.id, **values)
            _remove(connection, share, crashes=share.crashes, idempotent=False)

        self.database.write(leave)

    def _insert(self, connection: sa.Connection, **values: Any) -> None:
        new = {"task_id": self.row.id, "id": self._id, "holder": self._holder, **values}
        connection.execute(shares.insert().values(**new, lease_until=Now() + self._ms))

    def _unreported(self) -> dict[str, int]:
        (success, fail), before = self._counts, self._reported
        return {"success": success - before[0], "fail": fail - before[1]}

    def _report(self, values: dict[str, Any], more: Any) -> None:
        """A write that also reads the task's row, and adds this share's counters to it."""
        task: list[Any] = []

        def first(connection: sa.Connection) -> None:
            task[:] = [rows.fetch(connection, self.row.id, lock=True)]
            self.is_wanted = self.is_wanted and task[0].status == TaskStatus.RUNNING
            self.wait = max(self.wait, Wait.of(task[0]), key=lambda wait: wait.until)

        def then(connection: sa.Connection) -> None:
            if any((counts := self._unreported()).values()):
                _add_counts(connection, task[0], crashes=0, **counts)
            more(connection, task[0])

        self._write(_WRITE, {**values, "success": 0, "fail": 0, "is_stale": 0}, then, first)
        self._reported, self._reported_at = self._counts, monotonic()

    def _write(
        self,
        update: Frequent,
        values: dict[str, Any],
        more: Work[None] | None,
        first: Work[None] | None = None,
    ) -> bool:
        """False, with nothing written, if the update is only for a share that is not stale."""
        parameters = {**values, "my_task": self.row.id, "my_id": self._id, "my_name": self._holder}
        parameters.update(my_step=self._step, lease=self._ms)

        def write(connection: sa.Connection) -> bool:
            if first:
                first(connection)
            if (written := bool(update.update(connection, parameters))) and more:
                more(connection)
            return written

        try:
            written = self.database.run(write, transaction=more is not None)
        except TaskNotFound:
            raise LeaseLost from None
        if not written:
            step = self.database.run(lambda c: c.scalar(sa.select(shares.c.step).where(*self._key)))
            if step is None:
                raise LeaseLost
            if step == self._step:
                return False
        self._step += 1
        return True


def abandon(connection: sa.Connection, lease: Any, idempotent: bool) -> bool:
    """In a transaction, end a share unless its holder has written since `lease` was read."""
    row = rows.fetch(connection, lease.id, lock=True)
    unchanged = (
        shares.c.task_id == row.id,
        shares.c.id == lease.share_id,
        shares.c.step == lease.step,
    )
    share = connection.execute(sa.select(shares).where(*unchanged).with_for_update()).first()
    if share is not None:
        # Holders that die together count as one crash.
        crashes = max(row.crashes, share.crashes + 1)
        _remove(connection, share, crashes=crashes, idempotent=idempotent)
    return share is not None


def _remove(connection: sa.Connection, share: Any, *, crashes: int, idempotent: bool) -> None:
    """Give the share's items back to the task, whose row the caller has locked."""
    row = rows.fetch(connection, share.task_id)
    started = read_numbers(share.started_items)
    in_doubt = [] if idempotent else sorted(started)
    failed = [(number, rows.CUT_OFF, True) for number in in_doubt]
    Outcomes(failed, retried=in_doubt).save(connection, row.id)
    number, mine = item_table.c.number, retries.c.task_id == row.id
    named = read_numbers(share.returned_items) | started.difference(in_doubt)
    for left in (number.between(share.next_item, share.end_item - 1), number.in_(named)):
        new = sa.select(item_table.c.task_id, number).where(item_table.c.task_id == row.id, left)
        new = new.where(~sa.exists().where(mine, retries.c.number == number))
        connection.execute(retries.insert().from_select(["task_id", "number"], new))
    connection.execute(
        retries.update().where(mine, retries.c.share_id == share.id).values(share_id=None)
    )
    theirs = shares.c.task_id == row.id
    connection.execute(shares.delete().where(theirs, shares.c.id == share.id))
    _add_counts(connection, row, share.success, share.fail + len(in_doubt), crashes)
    if connection.execute(sa.select(shares.c.id).where(theirs).limit(1)).first() is None:
        # Whoever takes the task next finishes it, or shares it out again.
        is_running = row.status == TaskStatus.RUNNING
        pending = rows.status_values(TaskStatus.PENDING) if is_running else {}
        rows.update(connection, row.id, held=0, **pending)
        Channel.TASKS.wake(connection)


def _add_counts(connection: sa.Connection, row: Any, success: int, fail: int, crashes: int) -> None:
    counts = {"success": row.success + success, "fail": row.fail + fail, "crashes": crashes}
    rows.update(connection, row.id, **counts, modified_at=Now())
