"""The tables. A change here needs a new VERSION.

A new column needs a default that is right for the rows of an earlier release, because that release
may still be writing rows after the migration.
"""

import enum
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement

from .._model import TaskStatus
from .._values import LONGEST_LABEL

VERSION = 2
MYSQL = ("mysql", "mariadb")

_CLOCKS = {
    "sqlite": "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
    # Not clock_timestamp(), with which PostgreSQL uses no index.
    "postgresql": "CAST(EXTRACT(EPOCH FROM statement_timestamp()) * 1000 AS BIGINT)",
    **dict.fromkeys(MYSQL, "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)"),
}
DIALECTS = tuple(_CLOCKS)


class Now(FunctionElement[int]):
    """The database's clock, in milliseconds since 1970, as every time here is."""

    type = sa.BigInteger()
    inherit_cache = True


@compiles(Now)
def _compile_now(element: Now, compiler: Any, **_: Any) -> str:
    return _CLOCKS[compiler.dialect.name]


class _Utf8Bytes(sa.TypeDecorator[str]):
    """MySQL's own text would equate 'Shop' with 'shop ', and depend on the character set."""

    impl = sa.VARBINARY
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> bytes | None:
        return None if value is None else value.encode()

    def process_result_value(self, value: bytes | None, dialect: Any) -> str | None:
        return None if value is None else value.decode(errors="replace")


class Stage(enum.IntEnum):
    """Where a pending task stands. Only the sweep moves a task out of WAITING or BLOCKED."""

    WAITING = 0  # for `wake_at`
    READY = 1
    BLOCKED = 2  # behind another task with the same lock


class Tallied(enum.IntEnum):
    """Whether a task is counted in `totals`."""

    NO = 0
    YES = 1
    PRUNED = 2  # and its rows are being deleted


# The status in `totals` of the tasks that have been deleted.
PRUNED = "pruned"

_LABEL = sa.String(LONGEST_LABEL).with_variant(_Utf8Bytes(4 * LONGEST_LABEL), *MYSQL)
_JSON = sa.Text().with_variant(mysql.MEDIUMTEXT(), *MYSQL)

metadata = sa.MetaData()


def _table(name: str, *columns: Any, **options: Any) -> sa.Table:
    engines: dict[str, Any] = {f"{dialect}_engine": "InnoDB" for dialect in MYSQL}
    return sa.Table(f"gsyncinvoke_{name}", metadata, *columns, **engines, **options)


def _counts(*names: str, default: str = "0") -> list[sa.Column[int]]:
    return [sa.Column(n, sa.BigInteger, nullable=False, server_default=default) for n in names]


def _keys(*names: str) -> list[sa.Column[int]]:
    return [sa.Column(name, sa.BigInteger, primary_key=True, autoincrement=False) for name in names]


def _progress() -> list[sa.Column[Any]]:
    """Items start in the order of their numbers. Each item below next_item has its outcome, unless
    it is in started_items (marked before `do`), in returned_items (yet to run) or in `retries`."""
    return [
        *_counts("success", "fail", "next_item"),
        sa.Column("started_items", _JSON),
        sa.Column("returned_items", _JSON),
        # Crashes with no progress in between, and failed tries with no success in between.
        *_counts("crashes", "failed_tries"),
        # `attempt` rises each time that the lease is taken, and `step` with each write under it.
        *_counts("attempt", "step", "lease_until", "modified_at"),
    ]


versions = _table("schema", sa.Column("version", sa.Integer, primary_key=True, autoincrement=False))

tasks = _table(
    "tasks",
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("name", _LABEL, nullable=False),
    sa.Column("owner", _LABEL),
    sa.Column("task_key", _LABEL),
    # The key while the task is unfinished, and NULL afterwards.
    sa.Column("open_key", _LABEL, unique=True),
    sa.Column("lock_name", _LABEL),
    # The lock's name from when it is this task's turn until the task has finished and is not held.
    sa.Column("open_lock", _LABEL),
    sa.Column("status", sa.String(16), nullable=False),
    *_counts("version", default="1"),
    *_counts("is_job", "priority", "run_at", "stage", "tallied", "listed", "total"),
    # No item starts before this time.
    *_counts("wake_at"),
    sa.Column("wait_reason", sa.Text),
    *_progress(),
    # A task that is held and has no holder is held by its rows in `shares`.
    *_counts("held"),
    sa.Column("holder", _LABEL),
    *_counts("created_at"),
    sa.Column("started_at", sa.BigInteger),
    sa.Column("ended_at", sa.BigInteger),
    sa.Column("on_end", sa.Text),
    sa.Column("memo", _JSON),
    sa.Column("params", _JSON, nullable=False),
    sa.Column("result", _JSON),
    sa.CheckConstraint(sa.column("status").in_([status.value for status in TaskStatus])),
    # An id is never used twice, even after a prune.
    sqlite_autoincrement=True,
)


def _is(column: sa.Column[Any], literal: object) -> sa.ColumnElement[bool]:
    """A planner uses a partial index only if it sees the value in the statement."""
    return column == sa.literal_column(str(literal))


def _pending_at(stage: Stage) -> sa.ColumnElement[bool]:
    return _is(tasks.c.status, "'pending'") & _is(tasks.c.stage, stage.value)


IS_WAITING, IS_READY, IS_BLOCKED = map(_pending_at, Stage)
IS_HELD = _is(tasks.c.held, 1)
# `+ 0` keeps MySQL's planner off this column's index, which all the finished tasks share.
IS_FREE = _is(tasks.c.held + sa.literal_column("0"), 0)  # type: ignore[arg-type]


def _index(name: str, *columns: Any, where: Any = None, unique: bool = False) -> None:
    """MySQL has no partial index, so the columns must serve without `where` too."""
    name = f"gsyncinvoke_tasks_{name}"
    sa.Index(name, *columns, unique=unique, sqlite_where=where, postgresql_where=where)


def by_index(query: "sa.Select[Any]", name: str) -> "sa.Select[Any]":
    """MySQL may prefer an index that gives the order, and read past any number of other tasks."""
    for dialect in MYSQL:
        query = query.with_hint(tasks, f"FORCE INDEX (gsyncinvoke_tasks_{name})", dialect)
    return query


_c = tasks.c
_index("waiting", _c.status, _c.stage, _c.wake_at, _c.id, where=IS_WAITING)
_index("ready", _c.status, _c.stage, _c.name, _c.priority.desc(), _c.id, where=IS_READY)
_index("blocked", _c.lock_name, _c.status, _c.stage, _c.id, where=IS_BLOCKED)
_index("open_lock", _c.open_lock, where=_c.open_lock.is_not(None), unique=True)
_index("is_held", _c.held, where=IS_HELD)
_index("tallied", _c.tallied, _c.ended_at)
_index("status", _c.status, _c.id)
_index("name", _c.name, _c.id)
_index("name_status", _c.name, _c.status, _c.id)
_index("owned", _c.owner, _c.id, where=_c.owner.is_not(None))
_index("owned_name", _c.owner, _c.name, _c.status, _c.id, where=_c.owner.is_not(None))
_index("owned_status", _c.owner, _c.status, _c.id, where=_c.owner.is_not(None))

# Format 1 has these, and the indexes above take their place.
DROPPED_INDEXES = [
    f"gsyncinvoke_tasks_{name}" for name in ("next", "held", "owner", "owner_status")
]

items = _table(
    "items",
    *_keys("task_id", "number"),
    sa.Column("item", _JSON, nullable=False),
    sqlite_with_rowid=False,
)

failures = _table(
    "failures",
    *_keys("task_id", "number"),
    sa.Column("item", _JSON, nullable=False),
    sa.Column("error", _JSON, nullable=False),
    sa.Column("in_doubt", sa.Boolean, nullable=False),
    sqlite_with_rowid=False,
)

# Items that wait for another try, or that a share gave back (with no tries). A row stays until its
# item has an outcome.
retries = _table(
    "retries",
    *_keys("task_id", "number"),
    *_counts("tries", "due_at"),
    sa.Column("share_id", sa.BigInteger),
    sa.Index("gsyncinvoke_retries_due", "task_id", "due_at", "number"),
    sqlite_with_rowid=False,
)

# One process's part in a spread task: it runs the items from next_item to before end_item. Its
# counters are those that it has not yet added to the task's.
shares = _table(
    "shares",
    *_keys("task_id", "id"),
    sa.Column("holder", _LABEL, nullable=False),
    *_progress(),
    *_counts("end_item"),
    # 1: the holder must read the task's row before it starts another item.
    *_counts("is_stale"),
    sqlite_with_rowid=False,
)

# For each name with a rate, the first moment that no process has reserved, in microseconds.
rates = _table("rates", sa.Column("name", _LABEL, primary_key=True), *_counts("next_at"))

schedules = _table(
    "schedules",
    sa.Column("name", _LABEL, primary_key=True),
    sa.Column("cron", sa.Text, nullable=False),
    sa.Column("tz", sa.Text, nullable=False),
    # Every tick up to this time has been submitted or skipped.
    *_counts("checked_at"),
    sa.Column("last_run_at", sa.BigInteger),
    sa.Column("last_task_id", sa.BigInteger),
)

dispatchers = _table(
    "dispatchers",
    sa.Column("id", _LABEL, primary_key=True),
    sa.Column("host", _LABEL, nullable=False),
    *_counts("pid", "processes", "job_workers", "started_at", "alive_until"),
    # The version of each task and job that it has, as a JSON object.
    sa.Column("versions", _JSON, nullable=False),
)

# The sums over the tasks that are tallied.
totals = _table(
    "totals",
    sa.Column("name", _LABEL, primary_key=True),
    sa.Column("status", sa.String(16), primary_key=True),
    *_counts("tasks", "success", "fail"),
)


def read_numbers(text: str | None) -> set[int]:
    return set(map(int, (text or "").split()))


def write_numbers(numbers: Iterable[int]) -> str:
    return " ".join(map(str, numbers))
