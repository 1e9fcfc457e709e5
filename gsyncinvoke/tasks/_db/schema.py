"""The tables. A change here needs a new VERSION.

A new column needs a default that is right for the rows of an earlier release, because that release
may still be writing rows after the migration. For the same reason, no column is dropped or renamed.
"""

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import visitors
from sqlalchemy.sql.expression import FunctionElement

from .._config import DEFAULT_QUEUE
from .._model import TaskStatus
from .._values import LONGEST_LABEL

VERSION = 3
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


class _MediumText(sa.Text):
    """MySQL's TEXT holds only 64 KiB."""


@compiles(_MediumText)
def _compile_medium_text(*_: Any, **options: Any) -> str:
    return "MEDIUMTEXT"


class Stage(enum.IntEnum):
    """What a task waits for, beside its status. `states` has the meanings.

    Format 2 used 0, 1 and 2 for WAITING, READY and BLOCKED. So its dispatchers see no work here.
    """

    # The sweep works out the stage, as it does for the rows of an earlier release.
    UNSWEPT = 0
    WAITING = 3
    READY = 4
    BLOCKED = 5
    NONE = 6
    PRUNING = 7


class Held(enum.IntEnum):
    """Who runs a task now."""

    NOBODY = 0
    # It keeps its lease in the task's own row, unless the task is spread.
    EARLIER_RELEASE = 1
    LEASES = 2


#: The status in `counts` of the tasks that have been deleted.
PRUNED = "pruned"

_LABEL = sa.String(LONGEST_LABEL).with_variant(_Utf8Bytes(4 * LONGEST_LABEL), *MYSQL)
_STATUS = sa.String(16)
_JSON = sa.Text().with_variant(_MediumText(), *MYSQL)

metadata = sa.MetaData()


def _table(name: str, *columns: Any, **options: Any) -> sa.Table:
    return sa.Table(f"gsyncinvoke_{name}", metadata, *columns, **options)


def _counts(*names: str, default: str = "0") -> list[sa.Column[int]]:
    return [sa.Column(n, sa.BigInteger, nullable=False, server_default=default) for n in names]


def _optional(*names: str) -> list[sa.Column[int]]:
    return [sa.Column(name, sa.BigInteger) for name in names]


def _keys(*names: str) -> list[sa.Column[int]]:
    return [sa.Column(name, sa.BigInteger, primary_key=True, autoincrement=False) for name in names]


def _progress() -> list[sa.Column[Any]]:
    return [
        *_counts("success", "fail", "next_item"),
        # Crashes with no progress in between, and failed tries with no success in between.
        *_counts("crashes", "failed_tries", "modified_at"),
        # The rest is a lease's. In a task's row, only an earlier release writes it.
        # If the holder dies, the started items are in doubt and the returned ones run again.
        sa.Column("started_items", _JSON),
        sa.Column("returned_items", _JSON),
        *_counts("step", "lease_until"),
    ]


def _error(*, nullable: bool = True) -> list[sa.Column[Any]]:
    """`messages` fills the gaps in the traceback. It is NULL if `error` tells what it would be."""
    return [
        sa.Column("error", _JSON, nullable=nullable),
        *_optional("traceback_id"),
        sa.Column("messages", _JSON),
    ]


versions = _table("schema", sa.Column("version", sa.Integer, primary_key=True, autoincrement=False))

tasks = _table(
    "tasks",
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("name", _LABEL, nullable=False),
    sa.Column("queue", _LABEL, nullable=False, server_default=DEFAULT_QUEUE),
    sa.Column("owner", _LABEL),
    sa.Column("task_key", _LABEL),
    # The key while the task is unfinished, and NULL afterwards.
    sa.Column("open_key", _LABEL, unique=True),
    sa.Column("lock_name", _LABEL),
    # The lock's name from when it is this task's turn until the task has finished and is not held.
    sa.Column("open_lock", _LABEL),
    # Its state. Only `states` writes these.
    sa.Column("status", _STATUS, nullable=False),
    *_counts("stage", "held"),
    # Of a job that is held. A task's holders are in `leases`.
    sa.Column("holder", _LABEL),
    *_counts("version", default="1"),
    # `attempt` is the number of times that it has been taken.
    *_counts("is_job", "priority", "run_at", "listed", "total", "attempt"),
    # When it is due, or became due. Within one priority, tasks start in this order.
    *_counts("wake_at"),
    sa.Column("wait_reason", sa.Text),
    # Each item below next_item has its outcome, unless a lease or `retries` has it.
    *_progress(),
    *_optional("progress_done", "progress_total"),
    # The status and the counters with which it is included in `counts`.
    sa.Column("counted", _STATUS),
    *_counts("counted_success", "counted_fail", "created_at"),
    *_optional("started_at", "ended_at"),
    sa.Column("on_end", sa.Text),
    sa.Column("memo", _JSON),
    *_error(),
    sa.Column("params", _JSON, nullable=False),
    sa.Column("result", _JSON),
    sa.CheckConstraint(sa.column("status").in_([status.value for status in TaskStatus])),
    # An id is never used twice, even after a prune.
    sqlite_autoincrement=True,
)

items = _table(
    "items",
    *_keys("task_id", "number"),
    sa.Column("item", _JSON, nullable=False),
    sqlite_with_rowid=False,
)

# A job that has failed has one, with its parameters as the item.
failures = _table(
    "failures",
    *_keys("task_id", "number"),
    sa.Column("item", _JSON, nullable=False),
    *_error(nullable=False),
    sa.Column("in_doubt", sa.Boolean, nullable=False),
    sqlite_with_rowid=False,
)

# Each distinct way to fail, with gaps in place of the exceptions' messages.
tracebacks = _table(
    "tracebacks",
    *_keys("id"),
    # The same for all that have one `kind` (the exception's class) and `place` (file and line).
    *_counts("group_id"),
    sa.Column("kind", _JSON, nullable=False),
    sa.Column("place", _JSON, nullable=False),
    sa.Column("name", _LABEL, nullable=False),
    sa.Column("in_doubt", sa.Boolean, nullable=False),
    sa.Column("stack", _JSON, nullable=False),
    # The start of the last error's text.
    sa.Column("sample", _JSON, nullable=False),
    # `failures` is the number of rows in that table that refer to this one.
    *_counts("failures", "first_at", "last_at"),
)

# Items that wait for another try, or that a lease gave back (with no tries). A row stays until its
# item has an outcome.
retries = _table(
    "retries",
    *_keys("task_id", "number"),
    *_counts("tries", "due_at"),
    # The lease that has taken it.
    *_optional("share_id"),
    *_error(),
    sqlite_with_rowid=False,
)

# One runner's right to run some jobs (with the task id 0), or a task's items from next_item to
# before end_item. Its counters are those that it has not yet added to the task's.
leases = _table(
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
    *_optional("last_run_at", "last_task_id"),
    # The ticks that have been skipped since the last run.
    *_counts("skipped"),
    *_optional("skipped_at"),
    # The row that the newest dispatcher submits.
    sa.Column("submission", _JSON),
)

dispatchers = _table(
    "dispatchers",
    sa.Column("id", _LABEL, primary_key=True),
    sa.Column("host", _LABEL, nullable=False),
    *_counts("pid", "processes", "job_workers", "started_at", "alive_until"),
    # JSON objects: the version of each task and job that it has, and each named queue's workers.
    sa.Column("versions", _JSON, nullable=False),
    sa.Column("queues", _JSON),
)

# Sums over the tasks, as the sweep last saw each of them.
counts = _table(
    "counts",
    *_keys("is_job"),
    sa.Column("queue", _LABEL, primary_key=True),
    sa.Column("name", _LABEL, primary_key=True),
    *_keys("version"),
    sa.Column("status", _STATUS, primary_key=True),
    *_counts("tasks", "success", "fail"),
)


class Flag(sa.ColumnElement[bool]):
    """A condition on a task's row that has an index.

    MySQL has no partial index, so there it is a generated column.
    """

    type = sa.Boolean()
    inherit_cache = True
    _traverse_internals = [("name", visitors.InternalTraversal.dp_string)]  # noqa: RUF012
    _is_implicitly_boolean = True

    def __init__(self, name: str, condition: str) -> None:
        self.name: str = name
        self.condition = condition


@compiles(Flag)
def _compile_flag(flag: Flag, compiler: Any, **_: Any) -> str:
    return f"{flag.name} = 1" if compiler.dialect.name in MYSQL else flag.condition


# The sweep has not seen the row as it is now. This follows from the columns, so that it also holds
# when an earlier release has written them. As an equality, PostgreSQL expects it of few rows.
IS_UNSWEPT = Flag(
    "is_unswept",
    "CASE WHEN counted = status AND counted_success = success AND counted_fail = fail "
    f"AND stage >= {Stage.WAITING:d} AND (open_lock IS NULL OR ended_at IS NULL) "
    "THEN 0 ELSE 1 END = 1",
)
HAS_FAILED = Flag("has_failed", "fail > 0")
FLAGS = IS_UNSWEPT, HAS_FAILED


#: How PostgreSQL sorts by these columns in our indexes: names as Python does, and ids so that it
#: cannot use the primary key. It would go back through all newer tasks to find one that matches.
POSTGRESQL_KEYS = {"name": 'name COLLATE "C"', "id": "(id + 0)"}


class SortKey(sa.ColumnElement[Any]):
    """A task's column, as an index has it if the index names it in braces."""

    inherit_cache = True
    _traverse_internals = [("name", visitors.InternalTraversal.dp_string)]  # noqa: RUF012

    def __init__(self, name: str) -> None:
        self.name: str = name
        self.type = tasks.c[name].type


@compiles(SortKey)
def _compile_sort_key(key: SortKey, compiler: Any, **_: Any) -> str:
    return POSTGRESQL_KEYS[key.name] if compiler.dialect.name == "postgresql" else key.name


class Index(NamedTuple):
    """MySQL ignores `where`, and puts `first_in_mysql` before the columns instead."""

    columns: str
    where: str = ""
    first_in_mysql: str = ""
    table: sa.Table = tasks
    is_unique: bool = False


_COUNTED = "counted IS NOT NULL"
_OWNED = f"{_COUNTED} AND owner IS NOT NULL"
# A query uses a partial index only if it repeats the condition. No condition follows from
# another's query, so that a planner with old statistics has no wrong one to choose.
INDEXES = {
    # For the runners and the sweep.
    "backlog": Index(
        "is_job, queue, {name}, version, priority DESC, wake_at, id",
        f"stage = {Stage.READY:d}",
        "stage",
    ),
    "due": Index("stage, wake_at, id", "ended_at IS NULL AND held = 0"),
    "behind_lock": Index("lock_name, id", f"stage = {Stage.BLOCKED:d}", "stage"),
    "open_lock": Index("open_lock", "open_lock IS NOT NULL", is_unique=True),
    "is_held": Index("held", f"held = {Held.EARLIER_RELEASE:d}"),
    "unswept": Index("id", IS_UNSWEPT.condition, IS_UNSWEPT.name),
    "retries_due": Index("task_id, due_at, number", table=retries),
    # For searches. Most go by `counted`, so the sweep updates them for many jobs at once.
    "by_status": Index("counted, {id}", _COUNTED),
    "by_name": Index("name, counted, {id}", _COUNTED),
    "by_owner": Index("owner, counted, {id}", _OWNED),
    "by_owner_name": Index("owner, name, counted, {id}", _OWNED),
    "by_queue": Index("queue, counted, {id}", f"{_COUNTED} AND queue <> '{DEFAULT_QUEUE}'"),
    "by_end": Index("counted, ended_at", "counted <> 'pending' AND ended_at IS NOT NULL"),
    "by_key": Index("task_key, id", "task_key IS NOT NULL"),
    "failed": Index("status, {id}", HAS_FAILED.condition, HAS_FAILED.name),
    "failures_alike": Index("traceback_id, task_id", table=failures),
}


def index_name(name: str) -> str:
    return f"gsyncinvoke_{'tasks_' * (INDEXES[name].table is tasks)}{name}"


def by_index(query: "sa.Select[Any]", name: str) -> "sa.Select[Any]":
    """Limit a query on `tasks` to the rows of that index, and have it use the index."""
    if where := INDEXES[name].where:
        flag = next((each for each in FLAGS if each.condition == where), None)
        query = query.where(sa.text(where) if flag is None else flag)
    for dialect in MYSQL:
        query = query.with_hint(tasks, f"FORCE INDEX ({index_name(name)})", dialect)
    return query


def constant(value: int | str) -> sa.ColumnElement[Any]:
    """Written into the statement, where a planner sees it. Never for a user's text."""
    return sa.literal_column(f"{value:d}" if isinstance(value, int) else f"'{value}'")


IS_HELD = tasks.c.held != constant(Held.NOBODY)
IS_UNFINISHED = tasks.c.ended_at.is_(None) | IS_HELD


def read_numbers(text: str | None) -> set[int]:
    return set(map(int, (text or "").split()))


def write_numbers(numbers: Iterable[int]) -> str:
    return " ".join(map(str, numbers))
