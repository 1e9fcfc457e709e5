"""How dispatchers show that they are alive, and what each of them can run."""

import json
import os
from typing import Any

import sqlalchemy as sa

from .._config import DEFAULT_QUEUE, QueueConfig
from .schema import Now, counts, dispatchers

# Among a dispatcher's versions, it stands for every job whose name is a dotted path.
_OTHER_JOBS = "*.*"
_MOST_KINDS = 1000


def announce(connection: sa.Connection, key: str, config: QueueConfig, seconds: float) -> None:
    """Count as a live dispatcher for so long."""
    until = Now() + int(seconds * 1000)
    mine = dispatchers.c.id == key, dispatchers.c.pid == os.getpid()
    if connection.execute(dispatchers.update().where(*mine).values(alive_until=until)).rowcount:
        return
    gone = sa.or_(dispatchers.c.id == key, dispatchers.c.alive_until < Now())
    connection.execute(dispatchers.delete().where(gone))
    queues = config.job_workers if config.has_jobs else {}
    versions = {name: each.version for name, each in config.options.items()}
    connection.execute(
        dispatchers.insert().values(
            id=key,
            host=os.uname().nodename,
            pid=os.getpid(),
            processes=config.processes,
            job_workers=sum(queues.values()),
            started_at=Now(),
            alive_until=until,
            versions=json.dumps(versions | ({_OTHER_JOBS: 1} if config.other_jobs else {})),
            queues=json.dumps(queues),
        )
    )


def withdraw(connection: sa.Connection, key: str) -> None:
    connection.execute(dispatchers.delete().where(dispatchers.c.id == key))


def live(connection: sa.Connection) -> list[dict[str, Any]]:
    query = sa.select(dispatchers).where(dispatchers.c.alive_until > Now())
    found = connection.execute(query.order_by(dispatchers.c.host, dispatchers.c.started_at))
    return [
        {
            **row,
            "versions": json.loads(row["versions"]),
            "queues": json.loads(row["queues"] or "{}"),
        }
        for row in found.mappings()
    ]


def lacking(running: list[dict[str, Any]], task: Any) -> str | None:
    """The dispatcher that a task waits for, if none of the running ones can run it."""
    if not running:
        return "a dispatcher, because none is running"
    serving = [
        each["versions"]
        for each in running
        if (task.queue in each["queues"] if task.is_job else each["processes"])
    ]
    names = [task.name, _OTHER_JOBS] if task.is_job and "." in task.name else [task.name]
    if not serving and any(name in each["versions"] for each in running for name in names):
        queue = task.queue if task.is_job else DEFAULT_QUEUE
        return f"a dispatcher that serves the queue {queue!r}, because no running one does"
    if not (versions := [each[name] for each in serving for name in names if name in each]):
        return f"a dispatcher that has {task.name}, because no running one has it"
    if max(versions) < task.version:
        return (
            f"a dispatcher that has version {task.version} of {task.name}, because the running "
            f"ones have at most version {max(versions)}"
        )
    return None


def stranded(connection: sa.Connection) -> list[tuple[str, Any]]:
    """Each is a dispatcher that is `lacking`, and a count of pending tasks that wait for it."""
    query = sa.select(counts).where(counts.c.status == "pending", counts.c.tasks > 0)
    pending = connection.execute(query.limit(_MOST_KINDS)).all()
    running = live(connection) if pending else []
    return [(reason, row) for row in pending if (reason := lacking(running, row))]
