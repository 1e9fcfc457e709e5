"""A task's runner: it takes the task, has its items listed and run, and leaves it."""

import time
from collections.abc import Callable
from time import monotonic
from typing import Any

import sqlalchemy as sa

from ..._core.errors import ConfigError
from ..._core.text import printable, printable_lines
from ..._os.log import log
from .._db import items, leases, rows, states
from .._db.backlog import Backlog
from .._db.channels import DISPATCHERS
from .._db.errors import describe, is_transient
from .._db.leases import Declined, Lease, LeaseLost, Wait
from .._db.schema import Held, tasks
from .._endings import MAX_CRASHES, TryError
from .._model import TaskNotFound
from .._store.database import Database
from .._values import parse_json
from .feeder import WorkersFailed
from .runner import Runner, Stopped, with_traceback
from .task_items import TaskItems
from .workers import TICK_INTERVAL, Starter, Workers

_LONGEST_BACKOFF = 60.0
# A host that cannot join a spread task tries again after this time.
_BEFORE_JOINING_AGAIN = 5.0
# A task that has been ready for this many milliseconds has found no free process on any host.
_NO_ROOM_AFTER = 500
# A task that waits for less gives way only to a higher priority.
_WORTH_GIVING_WAY = 1.0


class _Fatal(Exception):
    """The task cannot go on. The message becomes its memo."""

    def __init__(self, memo: str, error: TryError | None = None) -> None:
        super().__init__(memo)
        self.error = error


class TaskRunner(Runner):
    """Runs one task, or a part of a spread one, until it ends, must stop or has long to wait."""

    def __init__(
        self,
        database: Database,
        starter: Starter,
        task_id: int,
        on_tick: Callable[[], None],
        *,
        gives_way: bool = False,
    ) -> None:
        super().__init__(database, starter, f"Task {task_id}", on_tick)
        self._task_id = task_id
        self._gives_way = gives_way
        self._is_stopping_workers = False
        self.items: TaskItems | None = None

    def run(self, holder: str) -> None:
        """Raises Declined if this process may not run the task now."""
        self._lease = Lease(self.repeat, holder, self.config.lease, self._task_id)
        try:
            task = self.repeat(lambda connection: rows.fetch(connection, self._task_id))
            self.label = f"Task {printable(task.name)} {task.id}"
            if (options := self.config.options_for(task)) is None:
                raise Declined(f"{self.label} needs code that has it at version {task.version}.")
            self._options = options
            self._time_for_threads = options.item_timeout if options.threads > 1 else 0.0
            if not self.is_draining:
                self._hold(task)
        except Stopped:
            pass
        except (LeaseLost, TaskNotFound):
            if self.items is None:
                raise
            log.warning("%s has passed to another process; this one stops", self.label)
        finally:
            self._sum_up_failures()

    def _hold(self, task: Any) -> None:
        leave: Callable[[sa.Connection, Any], None] = self._leave
        try:
            self._work(task)
        except Stopped:
            pass
        except WorkersFailed as failure:
            leave = self._back_off(failure)
        except (_Fatal, sa.exc.DBAPIError) as error:
            if isinstance(error, sa.exc.DBAPIError):
                if is_transient(error) or self.items is None:
                    raise
                self.items.forget_unsaved()
                error = _Fatal(f"The database refused a statement: {describe(error)}")
            leave = self._give_up(error)
        finally:
            self._workers = None
        if self.items is not None:
            self._end_lease(self.items, leave)

    def _work(self, task: Any) -> None:
        query = sa.select(tasks.c.params).where(tasks.c.id == task.id)
        given = {name: getattr(task, name) for name in ("id", "name", "owner", "version")}
        given["params"] = self.repeat(lambda connection: connection.scalar(query))
        # A process that joins starts its workers first. So a host that cannot, holds up nothing.
        joins = self._options.spread and _can_be_joined(task)
        if not joins and not self._begin(self._take(joins=False), given["params"]):
            return
        with self._starter.task_workers(given, self._options, self._meanwhile) as self._workers:
            source = self.items or self._take(joins=True)
            if source.task.listed or self._list(source, self._workers):
                self._workers.feed(source)
            self._is_stopping_workers = True

    def _take(self, *, joins: bool) -> TaskItems:
        def take(connection: sa.Connection) -> Any:
            task = rows.fetch(connection, self._task_id, lock=True)
            if not (_can_be_joined(task) if joins else states.allows(task, "take")):
                raise declined(connection, task)
            self._lease.renew(
                connection, {"crashes": task.crashes, "failed_tries": task.failed_tries}
            )
            if not joins:
                values = {"attempt": task.attempt + 1, "started_at": task.started_at or task.now}
                on_end = self._options.on_end or task.on_end
                states.move(connection, [task], "take", on_end=on_end, **values)
                if self._options.spread and task.listed:
                    DISPATCHERS.wake(connection)
            return rows.fetch(connection, task.id)

        task = self._lease.write(take)
        self.items = TaskItems(self, self._lease, task, self._options, self._should_give_way)
        if joins:
            log.info("%s is joined by this process", self.label)
        return self.items

    def _begin(self, source: TaskItems, params: str) -> bool:
        """Returns whether workers are needed."""
        task, options = source.task, self._options
        try:
            if task.started_items or task.returned_items:
                source.report(lambda c, row: items.settle_own_record(c, row, options.idempotent))
        except ValueError as error:
            raise _Fatal(f"Its record of running items is damaged: {error}") from None
        if task.crashes >= MAX_CRASHES + options.retries:
            raise _Fatal(f"Its process crashed {task.crashes} times with no progress in between.")
        try:
            parse_json(params)
        except ValueError as error:
            raise _Fatal(f"Its stored parameters are not JSON ({error}). Submit it anew.") from None
        if needs_workers := source.needs_workers():
            log.info("%s %s", self.label, "started" if task.attempt == 1 else "resumed")
        return needs_workers

    def _meanwhile(self) -> None:
        if self.items is None:
            self.tick()
        else:
            self.items.commit([])
        must_stop = self.is_draining if self.items is None else self.items.must_stop
        if must_stop and not self._is_stopping_workers:
            raise Stopped

    def _list(self, source: TaskItems, workers: Workers) -> bool:
        """Store the items. Returns False if the task must slow down first."""
        total = 0
        self._delete_items(source)
        for chunk in workers.list_items(self._options):
            if isinstance(chunk, TryError):
                if chunk.slow_down is not None:
                    source.slow_down(chunk._replace(is_from_start=True))
                    return False
                place = chunk.place and f" (at {chunk.place})"
                raise _Fatal(f"items() raised {chunk.text}{place}", chunk)
            try:
                source.report(lambda c, task, new=chunk, at=total: items.add(c, task.id, at, new))  # type: ignore[misc]
            except ConfigError as error:
                raise _Fatal(str(error)) from None
            total += len(chunk)
            self._meanwhile()

        def end_listing(connection: sa.Connection, task: Any) -> None:
            rows.update(connection, task.id, listed=1, total=total, crashes=0)
            if self._options.spread:
                DISPATCHERS.wake(connection)

        source.crashes = 0
        source.report(end_listing)
        return True

    def _delete_items(self, source: TaskItems) -> None:
        while source.report(lambda connection, task: items.delete_some(connection, task.id)):
            pass

    def _should_give_way(self, seconds: float) -> bool:
        if not (self._gives_way and self.items):
            return False
        (backlog := Backlog(self.repeat, self.config, None)).scan()
        mine, first = self.items.task, backlog.peek()
        if first is not None and first.priority <= mine.priority:
            # Tasks of one name share one rate, so none of them would get further than this one.
            first = seconds >= _WORTH_GIVING_WAY and backlog.peek(lambda name: name != mine.name)
        if not first:
            return False
        other = self.repeat(lambda connection: rows.fetch(connection, first.id))
        return bool(other.now - max(other.wake_at, other.modified_at) > _NO_ROOM_AFTER)

    def _has_something_to_save(self) -> bool:
        return self.items is not None

    # Each way to leave is the last work in the transaction that ends the lease.

    def _leave(self, connection: sa.Connection, task: Any) -> None:
        assert self.items is not None
        memo, wait = self.items.pause_memo, self.items.wait
        has_ended = task.listed and task.success + task.fail == task.total
        if memo is not None and not has_ended and states.allows(task, "pause"):
            states.move(connection, [task], "pause", memo=rows.error_json(connection, memo))
            rows.update(connection, task.id, crashes=0)
            self._lease.update(connection, crashes=0, failed_tries=0)
        elif wait is not None and (values := wait.values(task)):
            rows.update(connection, task.id, **values)

    def _give_up(self, fatal: _Fatal) -> Callable[[sa.Connection, Any], None]:
        trace = (
            with_traceback(fatal.error) if fatal.error and fatal.error.text != str(fatal) else ""
        )
        log.error("%s failed: %s%s", self.label, printable_lines(str(fatal)), trace)
        if self.items is not None and not self.items.task.listed:
            self._delete_items(self.items)
        return lambda connection, task: leases.give_up(connection, task, str(fatal), fatal.error)

    def _back_off(self, failure: WorkersFailed) -> Callable[[sa.Connection, Any], None]:
        if (source := self.items) is None:
            log.error("%s cannot run here for now: %s", self.label, failure)
            give_up = monotonic() + _BEFORE_JOINING_AGAIN
            while monotonic() < give_up and not self.is_draining:
                time.sleep(TICK_INTERVAL)
                self.tick()
            return self._leave
        source.crashes += 1
        error = TryError.of_start(str(failure))
        memo = f"{source.crashes} tries made no progress. {failure}"
        if source.crashes < MAX_CRASHES + self._options.retries:
            log.error("%s will try again: %s", self.label, failure)
            delay = min(0.25 * 2 ** min(source.crashes, 20), _LONGEST_BACKOFF)
            source.wait = Wait(delay, "its workers failed to start")
        elif self._options.pause_after is None:
            return self._give_up(_Fatal(memo, error._replace(text=memo)))
        else:
            source.pause_memo = f"It paused itself. Resume it when the cause is fixed. {memo}"
        source.report(lambda connection, task: leases.note_error(connection, task, error))
        return self._leave

    def _end_lease(self, source: TaskItems, leave: Callable[[sa.Connection, Any], None]) -> None:
        def end(connection: sa.Connection, task: Any) -> None:
            leave(connection, rows.fetch(connection, task.id))
            leases.end_for_task(connection, self._lease.row(connection), 0, False)

        source.report(end)
        task = source.task
        if task.held:
            log.info("%s is left by this process", self.label)
        elif task.status == "paused" and source.pause_memo is not None:
            log.error("%s: %s", self.label, printable(source.pause_memo[:1000]))
        elif task.status != "failed":
            log.info(
                "%s %s: %d succeeded and %d failed, of %d",
                *(self.label, _how_it_stands(task), task.success, task.fail, task.total),
            )
        # The transaction that finished it has deleted only the first of them.
        while task.status == "done" and self.repeat(self._delete_if_done, transaction=True):
            pass

    def _delete_if_done(self, connection: sa.Connection) -> bool:
        is_done = sa.select(tasks.c.status == "done").where(tasks.c.id == self._task_id)
        return bool(connection.scalar(is_done.with_for_update())) and items.delete_some(
            connection, self._task_id
        )


def _can_be_joined(task: Any) -> bool:
    return bool(task.status == "running" and task.held == Held.LEASES and task.listed)


def _how_it_stands(task: Any) -> str:
    if task.status == "done":
        return "is done"
    if task.status != "pending":
        return "has stopped, as a user asked"
    waits = task.wait_reason is not None and task.wake_at > task.now
    return f"waits, because {task.wait_reason}" if waits else "is handed back"


def declined(connection: sa.Connection, task: Any) -> Declined:
    """Why a task or job that is not ready cannot be taken."""
    for lease in leases.find_all(connection) if task.held else ():
        if lease.task_id == task.id or lease.holder == task.holder:
            left = max(0, lease.lease_until - lease.now) // 1000 + 1
            host = printable(leases.host_of(lease.holder))
            return Declined(
                f"Task {task.id} is already running on {host}: it has a live owner. If that "
                f"process has just died, try again when its lease ends, in {left} s."
            )
    if task.status == "pending":
        return Declined(f"Task {task.id} waits for its time or for its lock.")
    remedy = {"paused": " Resume it first.", "failed": " Retry it first."}.get(task.status, "")
    return Declined(f"Task {task.id} is {task.status}.{remedy}")
