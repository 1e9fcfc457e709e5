"""Reaching the database from an application, without ever blocking a gevent hub."""

import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from .._core.errors import ConfigError
from .._os import native
from ._model import QueueConfig
from ._outcome import Outcome, capture, unwrap

if TYPE_CHECKING:
    from ._db.store import Store

T = TypeVar("T")
Purpose = Literal["read", "write", "join"]

# Apart, so that a read never queues behind writes that wait for a lock, and a transaction that
# holds the lock never queues behind them either. Threads start as they are needed.
_THREADS = {"read": 2, "write": 8, "join": 64}
# These yield to the hub by themselves, and their sockets cannot move to another thread.
_COOPERATIVE = ("pymysql", "pg8000", "mysqlconnector", "cymysql")

_pools: "weakref.WeakKeyDictionary[Any, dict[Purpose, Any]]" = weakref.WeakKeyDictionary()
_everyone: "weakref.WeakSet[Access]" = weakref.WeakSet()


class Access:
    def __init__(self, config: QueueConfig) -> None:
        self._config = config
        # By thread where gevent may have patched the locks and sockets; else one for all, at 0.
        self._stores: dict[int, Store] = {}
        self._joinable: set[object] = set()
        _everyone.add(self)

    def run(self, purpose: Purpose, work: "Callable[[Store], T]") -> T:
        if (hub := native.current_hub()) is None:
            return work(self._store(0))
        return _off_hub(hub, purpose, lambda: work(self._store(native.get_ident())))

    def submit_within(self, connection: Any, row: dict[str, Any]) -> int:
        import sqlalchemy

        from ._db.store import insert

        if not isinstance(connection, sqlalchemy.Connection):
            raise ConfigError(
                f"connection is of type {type(connection).__name__}. Pass a SQLAlchemy Connection, "
                "such as session.connection()."
            )

        if connection.dialect.name == "sqlite":
            self.run("join", lambda store: store.prepare_sqlite(connection))
        elif (url := connection.engine.url) not in self._joinable:
            self.run("read", lambda store: store.prepare_server(url))
            self._joinable.add(url)
        hub = native.current_hub()
        if hub is None or connection.dialect.driver in _COOPERATIVE:
            return insert(connection, row)
        return _off_hub(hub, "join", lambda: insert(connection, row))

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


def _forget_parent() -> None:
    for access in _everyone:
        while access._stores:
            access._stores.popitem()[1].database.disown()


os.register_at_fork(after_in_child=_forget_parent)
