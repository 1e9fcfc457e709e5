"""Reaching the database from an application, without ever blocking a gevent hub."""

import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from .._core.errors import ConfigError
from .._os import native
from ._config import QueueConfig
from ._outcome import Outcome, capture, unwrap

if TYPE_CHECKING:
    from ._db.store import Store

T = TypeVar("T")
Purpose = Literal["read", "write", "join"]

# Each purpose has its own threads. So writes that wait for a lock delay neither a read nor the
# user's transaction that holds the lock. Threads start as they are needed.
_THREADS = {"read": 2, "write": 8, "join": 64}
# These yield to the hub by themselves, and their sockets cannot move to another thread.
_COOPERATIVE = ("pymysql", "pg8000", "mysqlconnector", "cymysql")

_pools: "weakref.WeakKeyDictionary[Any, dict[Purpose, Any]]" = weakref.WeakKeyDictionary()
# A forked child has none of the pools' threads.
os.register_at_fork(after_in_child=_pools.clear)


class Access:
    """Runs a queue's database work in this thread, or in another if this one has a hub."""

    def __init__(self, config: QueueConfig, check: Callable[[], None] = lambda: None) -> None:
        """`check` may refuse each use of the database."""
        self._check = check
        self._config = config
        # By thread where gevent may have patched the locks and sockets; else one for all, at 0.
        self._stores: dict[int, Store] = {}

    def run(self, purpose: Purpose, work: "Callable[[Store], T]") -> T:
        self._check()
        if (hub := native.current_hub()) is None:
            return work(self._store(0))
        return _off_hub(hub, purpose, lambda: work(self._store(native.get_ident())))

    def submit_within(self, connection: Any, row: dict[str, Any]) -> int:
        import sqlalchemy

        from ._db import joining

        if not isinstance(connection, sqlalchemy.Connection):
            raise ConfigError(
                f"connection is of type {type(connection).__name__}. Pass a SQLAlchemy Connection, "
                "such as session.connection()."
            )
        if connection.dialect.name == "sqlite":
            target = self.run(
                "join", lambda store: joining.sqlite_target(store.database, connection)
            )
        else:
            target = self.run(
                "read", lambda store: joining.server_target(store.database, connection.engine.url)
            )
            if found := self.run("read", lambda store: joining.duplicate_of(store.database, row)):
                return found
        hub = native.current_hub()
        if hub is None or connection.dialect.driver in _COOPERATIVE:
            return joining.submit(connection, target, row)
        return _off_hub(hub, "join", lambda: joining.submit(connection, target, row))

    def close(self) -> None:
        while self._stores:
            self._stores.popitem()[1].database.close()

    def _store(self, thread: int) -> "Store":
        if thread not in self._stores:
            from ._db.database import Database
            from ._db.store import Store

            self._stores.setdefault(thread, Store(Database(self._config)))
        return self._stores[thread]


def _off_hub(hub: Any, purpose: Purpose, work: Callable[[], T]) -> T:
    from gevent.threadpool import ThreadPool

    pools = _pools.setdefault(hub, {})
    if purpose not in pools:
        pools[purpose] = ThreadPool(_THREADS[purpose], hub)
    job = pools[purpose].spawn(capture, work)
    try:
        outcome: Outcome[T] = job.get()
    finally:
        if purpose == "join":
            # Even an interrupted caller must not have its connection back while a thread uses it.
            job.wait()
    return unwrap(outcome)
