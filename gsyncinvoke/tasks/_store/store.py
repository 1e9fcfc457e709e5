"""What a TaskQueue asks of its database."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from ..._os import native
from .._db import changes, dispatchers, queries, rows, states, sweep
from .._db.schema import Now, tasks
from .._model import FINISHED, Filter, ItemFailure, TaskInfo
from .database import Database

_CHANGED_AT_ONCE = 200
_SWEPT_BY_A_SUBMIT = 200
# SQLite has no queue for its lock. A waiting writer gets it only if it stays free for a while.
_SQLITE_PAUSE = 0.004
_CAN_CHANGE = {"retry": ("done", "failed"), "cancel": ("pending", "running", "paused")}


class Store:
    """Runs each of a queue's operations in the kind of transaction that it needs."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def submit(self, row: dict[str, Any]) -> int:
        if row["task_key"] is None:
            task_id = self.database.run(lambda c: rows.submit_alone(c, row))
        else:
            task_id = self.database.write(lambda c: rows.submit(c, row))
        # So that reads stay quick while no dispatcher sweeps. The task is stored either way.
        if task_id % (_SWEPT_BY_A_SUBMIT - 1) == 0:
            with contextlib.suppress(sa.exc.DBAPIError):
                if not self.database.run(dispatchers.live):
                    self.database.write(partial(sweep.sweep, most=_SWEPT_BY_A_SUBMIT), 0)
        return task_id

    def get(self, task_id: int) -> TaskInfo:
        return self.database.run(lambda c: queries.get(c, task_id))

    def search(self, wanted: Filter, offset: int, limit: int) -> list[TaskInfo]:
        return self.database.run(lambda c: queries.search(c, wanted, offset, limit))

    def failed_items(self, task_id: int, offset: int, limit: int) -> list[ItemFailure]:
        return self.database.run(lambda c: queries.failed_items(c, task_id, offset, limit))

    def change(self, task_id: int, verb: str) -> bool:
        def cancel(connection: sa.Connection, task_id: int) -> bool:
            row = rows.fetch(connection, task_id, lock=True)
            return bool(changes.cancel(connection, [row], self.database.config))

        change: Any = {"pause": changes.pause, "resume": changes.resume, "cancel": cancel}[verb]
        return bool(self.database.write(lambda c: change(c, task_id)))

    def retry(self, task_id: int, in_doubt: bool, only: Filter | None = None) -> int:
        """With `only`, a task that does not match is left alone."""

        def retry(connection: sa.Connection) -> int:
            row = rows.fetch(connection, task_id, lock=True)
            if only is not None and not _matching(connection, [task_id], only):
                return 0
            changes.check_can_retry(connection, row, in_doubt, only or Filter())
            counts = changes.retry(connection, [row], in_doubt, only or Filter(), database.config)
            return counts.get(task_id, 0)

        with self.database.slow() as database:
            return database.write(retry)

    def change_all(self, verb: str, wanted: Filter, in_doubt: bool = False) -> int:
        """Retry or cancel all that match, in steps so small that others can write in between."""
        config, count = self.database.config, 0

        def change(connection: sa.Connection, ids: list[int]) -> int:
            found = _matching(connection, ids, wanted, lock=True)
            if verb == "cancel":
                return changes.cancel(connection, found, config)
            return len(changes.retry(connection, found, in_doubt, wanted, config))

        for found in self._pages(verb, wanted):
            # A task may have millions of items to go through.
            alone = [row.id for row in found if verb == "retry" and not row.is_job]
            for task_id in alone:
                with self.database.slow() as database:
                    count += database.write(partial(change, ids=[task_id]))
            rest = [row.id for row in found if row.id not in alone]
            count += self.database.write_step(partial(change, ids=rest))
            self._let_others_write()
        return count

    def count_changes(
        self, verb: str, wanted: Filter, in_doubt: bool = False, most: int | None = None
    ) -> int:
        """How many `change_all` would change. It stops counting when it has passed `most`."""
        count = 0
        for found in self._pages(verb, wanted):
            if verb == "cancel":
                count += sum(states.allows(row, "cancel") for row in found)
            else:
                retryable = partial(changes.retryable, found=found, in_doubt=in_doubt, only=wanted)
                count += len(self.database.run(retryable))
            if most is not None and count > most:
                break
        return count

    def prune(self, seconds: float) -> int:
        while self.database.write_step(lambda c: sweep.sweep(c, wait=True)):
            self._let_others_write()
        now = self.database.run(lambda c: c.execute(sa.select(Now())).scalar_one())
        ended_by, count = dict.fromkeys(map(str, FINISHED), now - int(seconds * 1000)), 0
        step = partial(sweep.prune, ended_by=ended_by)
        while (deleted := self.database.write_step(step)) is not None:
            count += deleted
            self._let_others_write()
        return count

    def _pages(self, verb: str, wanted: Filter) -> Iterator[list[Any]]:
        """The oldest first, and none that is submitted meanwhile."""
        newest = self.database.run(lambda c: queries.find_ids(c, Filter(), 1))
        statuses = [s for s in _CAN_CHANGE[verb] if wanted.statuses is None or s in wanted.statuses]
        wanted = replace(wanted, last_id=min([*newest, wanted.last_id or 2**62]))
        searches = [replace(wanted, statuses=statuses)]
        if verb == "retry":
            # A task that is done has something to retry only if an item has failed.
            searches = [
                replace(wanted, statuses=[each], has_failures=wanted.has_failures or each == "done")
                for each in statuses
            ]
        for search in searches:
            find, after = partial(queries.find_ids, wanted=search, limit=_CHANGED_AT_ONCE), 0
            while ids := self.database.run(partial(find, after=after)):
                yield self.database.run(partial(_matching, ids=ids, wanted=wanted))
                after = ids[-1]

    def _let_others_write(self) -> None:
        if self.database.is_sqlite:
            native.sleep(_SQLITE_PAUSE)


def _matching(
    connection: sa.Connection, ids: list[int], wanted: Filter, *, lock: bool = False
) -> list[Any]:
    """The match is a column, so that no planner prefers a search index to the ids."""
    these = rows.BRIEF.where(tasks.c.id.in_(ids)).order_by(tasks.c.id)
    matches = sa.case((sa.and_(sa.true(), *queries.conditions(wanted)), 1), else_=0).label(
        "matches"
    )
    query = these.add_columns(matches)
    return [
        row for row in connection.execute(query.with_for_update() if lock else query) if row.matches
    ]
