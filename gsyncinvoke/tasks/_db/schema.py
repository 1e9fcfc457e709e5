"""The tables. A change here needs a new VERSION and a migration."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement

from .._model import TaskStatus
from .._values import LONGEST_LABEL

VERSION = 1
MYSQL = ("mysql", "mariadb")

_CLOCKS = {
    "sqlite": "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
    "postgresql": "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)",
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


_LABEL = sa.String(LONGEST_LABEL).with_variant(_Utf8Bytes(4 * LONGEST_LABEL), *MYSQL)
_JSON = sa.Text().with_variant(mysql.MEDIUMTEXT(), *MYSQL)
_TABLE: dict[str, Any] = {f"{dialect}_engine": "InnoDB" for dialect in MYSQL}


def _count(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger, nullable=False, server_default="0")


def _item_key() -> list[sa.Column[int]]:
    names = ("task_id", "number")
    return [sa.Column(name, sa.BigInteger, primary_key=True, autoincrement=False) for name in names]


metadata = sa.MetaData()

versions = sa.Table(
    "gsyncinvoke_schema",
    metadata,
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    **_TABLE,
)

tasks = sa.Table(
    "gsyncinvoke_tasks",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("name", _LABEL, nullable=False),
    sa.Column("owner", _LABEL),
    sa.Column("task_key", _LABEL),
    # The key while the task is unfinished, and NULL afterwards.
    sa.Column("open_key", _LABEL, unique=True),
    sa.Column("status", sa.String(16), nullable=False),
    *map(_count, ("priority", "run_at", "listed", "total", "success", "fail")),
    # Items run in the order of their numbers. Every item below next_item has its outcome, but for
    # those in started_items (marked before `do`) and returned_items (to be run yet).
    _count("next_item"),
    sa.Column("started_items", sa.Text),
    sa.Column("returned_items", sa.Text),
    # The claim. `attempt` rises with each claim, and `step` with each write by the holder.
    *map(_count, ("held", "attempt", "step", "lease_until", "crashes")),
    sa.Column("holder", _LABEL),
    sa.Column("memo", _JSON),
    *map(_count, ("created_at", "modified_at")),
    sa.Column("started_at", sa.BigInteger),
    sa.Column("ended_at", sa.BigInteger),
    sa.Column("params", _JSON, nullable=False),
    sa.CheckConstraint(sa.column("status").in_([status.value for status in TaskStatus])),
    # An id is never used twice, even after a prune.
    sqlite_autoincrement=True,
    **_TABLE,
)
sa.Index("gsyncinvoke_tasks_next", tasks.c.status, tasks.c.priority.desc(), tasks.c.id)
sa.Index("gsyncinvoke_tasks_held", tasks.c.held)
sa.Index("gsyncinvoke_tasks_status", tasks.c.status, tasks.c.id)
sa.Index("gsyncinvoke_tasks_owner", tasks.c.owner, tasks.c.id)
sa.Index("gsyncinvoke_tasks_owner_status", tasks.c.owner, tasks.c.status, tasks.c.id)

items = sa.Table(
    "gsyncinvoke_items",
    metadata,
    *_item_key(),
    sa.Column("item", _JSON, nullable=False),
    sqlite_with_rowid=False,
    **_TABLE,
)

failures = sa.Table(
    "gsyncinvoke_failures",
    metadata,
    *_item_key(),
    sa.Column("item", _JSON, nullable=False),
    sa.Column("error", _JSON, nullable=False),
    sa.Column("in_doubt", sa.Boolean, nullable=False),
    sqlite_with_rowid=False,
    **_TABLE,
)


def read_numbers(text: str | None) -> set[int]:
    return set(map(int, (text or "").split()))


def write_numbers(numbers: Iterable[int]) -> str:
    return " ".join(map(str, numbers))
