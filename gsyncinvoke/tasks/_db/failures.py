"""Failed items and jobs, and their tracebacks, each of which is stored once."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from .._endings import TryError, fill_gaps
from .._values import from_json
from . import rows
from .schema import Now, constant, failures, items, tasks, tracebacks

_LONGEST_SAMPLE = 500
_ERROR_COLUMNS = "error", "traceback_id", "messages", "in_doubt"
_GIVEN = [sa.bindparam(f"new_{name}", type_=failures.c[name].type) for name in _ERROR_COLUMNS]
_TASK = sa.bindparam("task", type_=sa.BigInteger)
# The server copies the item, so that the statement is small however large the item is.
_ADD = {
    is_job: failures.insert().from_select(["task_id", "number", "item", *_ERROR_COLUMNS], source)
    for is_job, source in enumerate(
        [
            sa.select(items, *_GIVEN).where(
                items.c.task_id == _TASK, items.c.number == sa.bindparam("place")
            ),
            sa.select(tasks.c.id, constant(0), tasks.c.params, *_GIVEN).where(tasks.c.id == _TASK),
        ]
    )
}
#: In `Connection.info`, a function that keeps a statement until a user's transaction has committed.
#: Runners share the rows of `tracebacks`, and would wait for as long as that transaction lasts.
AFTER_COMMIT = "gsyncinvoke_after_commit"
#: The columns of a task that has no last error.
NO_ERROR = dict.fromkeys(("error", "traceback_id", "messages"), sa.null())


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:8], "big") >> 1


def traceback_id(name: str, error: TryError) -> int:
    return _digest(name, error.kind, error.place, error.stack, error.in_doubt)


def describe(connection: sa.Connection, name: str, error: TryError) -> dict[str, Any]:
    """The columns for an error. `remember` must store its traceback in the same transaction."""
    text = rows.error_json(connection, error.text)
    is_plain = not error.stack or list(error.messages) == _plain_messages(text)
    messages = None if is_plain else rows.error_json(connection, "\0".join(error.messages))
    return {"error": text, "traceback_id": traceback_id(name, error), "messages": messages}


def remember(connection: sa.Connection, errors: Sequence[tuple[str, TryError, bool]]) -> None:
    """Each is a task's name, an error, and whether it has a row in `failures`.

    All runners share these rows, so call it last in a transaction.
    """
    if not errors:
        return
    now, new = connection.scalar(sa.select(Now())), dict[int, dict[str, Any]]()
    for name, error, is_open in errors:
        if (key := traceback_id(name, error)) not in new:
            texts = {each: getattr(error, each) for each in ("kind", "place", "stack")}
            new[key] = {each: rows.error_json(connection, text) for each, text in texts.items()}
            new[key].update(id=key, name=name, in_doubt=error.in_doubt, failures=0)
            new[key].update(group_id=_digest(error.kind, error.place), first_at=now, last_at=now)
        new[key]["failures"] += is_open
        new[key]["sample"] = json.dumps(error.text[:_LONGEST_SAMPLE])
    in_order = [new[key] for key in sorted(new)]
    rows.insert_or_add(connection, tracebacks, in_order, ["failures"], ["last_at", "sample"])


def add(connection: sa.Connection, task: Any, failed: Sequence[tuple[int, TryError]]) -> None:
    """Each is an item's number and its error. `remember` must follow."""
    new = []
    for number, error in failed:
        columns = {**describe(connection, task.name, error), "in_doubt": error.in_doubt}
        new.append({"task": task.id, **{f"new_{name}": value for name, value in columns.items()}})
        if not task.is_job:
            new[-1]["place"] = number
    if new:
        connection.execute(_ADD[task.is_job], new)


def delete(connection: sa.Connection, *which: Any) -> None:
    query = sa.select(failures.c.traceback_id, sa.func.count()).where(*which)
    found = connection.execute(query.group_by(failures.c.traceback_id)).all()
    if found:
        connection.execute(failures.delete().where(*which))
    for key, count in sorted(tuple(each) for each in found if each[0] is not None):
        fewer = tracebacks.update().values(failures=tracebacks.c.failures - count)
        connection.info.get(AFTER_COMMIT, connection.execute)(fewer.where(tracebacks.c.id == key))


def in_group(group: int) -> "sa.Select[Any]":
    return sa.select(tracebacks.c.id).where(tracebacks.c.group_id == group)


def texts(connection: sa.Connection, found: Sequence[Any]) -> list[str]:
    """The traceback of each of these rows, which have the three columns of an error."""
    stacks: dict[int, str] = {}
    for part in rows.in_parts(list({row.traceback_id for row in found} - {None})):
        query = sa.select(tracebacks.c.id, tracebacks.c.stack).where(tracebacks.c.id.in_(part))
        stacks.update((key, str(from_json(stack))) for key, stack in connection.execute(query))
    return [
        fill_gaps(stacks[row.traceback_id], _messages(row)) if row.traceback_id in stacks else ""
        for row in found
    ]


def _messages(row: Any) -> list[str]:
    if row.messages is None:
        return _plain_messages(row.error)
    return str(from_json(row.messages)).split("\0")


def _plain_messages(stored_error: str) -> list[str]:
    return [str(from_json(stored_error)).partition(": ")[2]]
