"""Reaching the database from an application, without ever blocking a gevent hub."""

import contextlib
import importlib
import os
import signal
import sys
from _queue import Empty, SimpleQueue
from collections import defaultdict, deque
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from .._core.errors import ConfigError
from .._core.late_imports import import_lock
from .._os import native
from ._config import QueueConfig

if TYPE_CHECKING:
    from ._store.store import Store

T = TypeVar("T")
# "borrow" is work on the user's own connection, and "wait" is a read by `TaskQueue.wait`.
Purpose = Literal["read", "wait", "write", "borrow"]

# Each purpose has its own limit. So writes that wait for a lock delay neither a read nor the
# user's transaction that holds the lock.
_MOST_THREADS = {"read": 2, "wait": 2, "write": 8, "borrow": 64}
_LONGEST_WAIT_FOR_THREAD = 30.0
# An idle thread ends, with its connection, after the first time. The last one stays for the second.
_SPARE_FOR, _LAST_STAYS_FOR = 2.0, 60.0
# These yield to the hub by themselves, and their sockets cannot move to another thread.
_COOPERATIVE = ("pymysql", "pg8000", "mysqlconnector", "cymysql")


class Access:
    """Runs a queue's database work in this thread, or in another where gevent is in use."""

    def __init__(self, config: QueueConfig, check: Callable[[], None] = lambda: None) -> None:
        """`check` may refuse each use of the database."""
        self._check = check
        self._config = config
        self._stores: _Stores | None = None
        if native.current_hub() is not None:
            # Now, while the application is loaded, and not while its first request holds the hub.
            with import_lock:
                importlib.import_module("sqlalchemy")

    def config(self) -> QueueConfig:
        """With the URL that is to be used now."""
        return self._config

    def run(self, purpose: Purpose, work: "Callable[[Store], T]") -> T:
        return self._open().run(purpose, work)

    def submit(self, row: dict[str, Any], connection: Any = None) -> int:
        stores = self._open()
        if connection is None:
            return stores.run("write", lambda store: store.submit(row))
        if "django.db" not in sys.modules:
            return self._submit_within(stores, row, connection)
        with import_lock:
            from ._store.django import borrowing
        with borrowing(connection) as borrowed:
            return self._submit_within(stores, row, borrowed, may_yield=borrowed is connection)

    def _submit_within(
        self, stores: "_Stores", row: dict[str, Any], connection: Any, *, may_yield: bool = True
    ) -> int:
        import sqlalchemy

        from ._store import user_transaction

        if not isinstance(connection, sqlalchemy.Connection):
            raise ConfigError(
                f"connection is of type {type(connection).__name__}. Pass a SQLAlchemy Connection, "
                "such as session.connection(), or a connection of Django's."
            )

        def on_theirs(work: Callable[[Any], T]) -> T:
            if not may_yield or connection.dialect.driver in _COOPERATIVE:
                return work(stores.shared.database)
            return stores.run("borrow", lambda store: work(store.database))

        def on_ours(work: Callable[[Any], T]) -> T:
            if not may_yield:
                return work(stores.shared.database)
            return stores.run("read", lambda store: work(store.database))

        return user_transaction.submit(connection, row, stores.config, on_ours, on_theirs)

    def sleep(self, seconds: float) -> None:
        """Lets the other greenlets run, whether or not gevent has patched anything."""
        (native if native.current_hub() is None else sys.modules["gevent"]).sleep(seconds)

    def close(self) -> None:
        if self._stores is not None:
            self._stores.close()

    def _open(self) -> "_Stores":
        self._check()
        config, seen = self.config(), self._stores
        # A forked child has none of the threads.
        if seen is not None and seen.pid == os.getpid() and seen.config.url == config.url:
            return seen
        with import_lock:
            if self._stores is None or self._stores is seen:
                self.close()
                self._stores = _Stores(config)
            return self._stores


class _DatabaseCall(Generic[T]):
    """Work for a thread, and its outcome. The caller may be a greenlet or a thread."""

    def __init__(self, purpose: Purpose, work: "Callable[[Store], T]", hub: Any) -> None:
        self.purpose, self.work, self._hub = purpose, work, hub
        self.outcome: tuple[T] | BaseException | None = None
        if hub is None:
            self._ended = native.allocate_lock()
            self._ended.acquire()
        else:
            self._ended = sys.modules["gevent.event"].Event()

    def wait(self, seconds: float) -> None:
        (self._ended.acquire if self._hub is None else self._ended.wait)(timeout=seconds)

    def wake(self) -> None:
        if self._hub is None:
            self._ended.release()
            return
        # A caller that has given up may have ended its thread, and destroyed the hub's loop.
        with contextlib.suppress(AttributeError, ValueError):
            self._hub.loop.run_callback_threadsafe(self._ended.set)


class _Stores:
    """One process's connections to a database, and the threads that use them for greenlets.

    Each thread has a store of its own, so that no two meet at a lock or socket that gevent has
    patched. The thread that was used last is used next, so that the others end after a burst.
    """

    def __init__(self, config: QueueConfig) -> None:
        # A thread must import nothing. A driver's patched socket needs gevent's resolver.
        from ._db import reports  # noqa: F401
        from ._store import user_transaction  # noqa: F401

        if "gevent" in sys.modules:
            _ = sys.modules["gevent"].config.resolver, sys.modules["gevent"].config.threadpool
        self.config, self.pid = config, os.getpid()
        #: For a process without gevent, whose callers do their own work.
        self.shared = self._make_store()
        self._all = {self.shared}
        self._lock = native.allocate_lock()
        self._room = dict(_MOST_THREADS)
        self._waiting: defaultdict[Purpose, deque[_DatabaseCall[Any]]] = defaultdict(deque)
        self._idle: list[SimpleQueue[_DatabaseCall[Any]]] = []

    def run(self, purpose: Purpose, work: "Callable[[Store], T]") -> T:
        hub, monkey = native.current_hub(), sys.modules.get("gevent.monkey")
        if hub is None and not (monkey and monkey.is_anything_patched()):
            return work(self.shared)
        request = _DatabaseCall(purpose, work, hub)
        self._start(request)
        try:
            request.wait(_LONGEST_WAIT_FOR_THREAD)
            if request.outcome is None and self._withdraw(request):
                raise sys.modules["sqlalchemy"].exc.TimeoutError(
                    f"All connections to {self.shared.database.url} have been waiting for "
                    f"{_LONGEST_WAIT_FOR_THREAD:g} s. Nothing was sent. Check the database."
                )
            while request.outcome is None:
                request.wait(_LONGEST_WAIT_FOR_THREAD)
        finally:
            # Even an interrupted caller must not have its connection back while a thread uses it.
            if request.outcome is None and not self._withdraw(request):
                while purpose == "borrow" and request.outcome is None:
                    request.wait(_LONGEST_WAIT_FOR_THREAD)
        if isinstance(request.outcome, BaseException):
            raise request.outcome
        return request.outcome[0]

    def close(self) -> None:
        for store in list(self._all):
            store.database.close()

    def _make_store(self) -> "Store":
        from ._store.database import Database
        from ._store.store import Store

        return Store(Database(self.config))

    def _start(self, request: _DatabaseCall[Any]) -> None:
        with self._lock:
            if not self._room[request.purpose]:
                self._waiting[request.purpose].append(request)
                return
            if not self._idle:
                inbox: SimpleQueue[_DatabaseCall[Any]] = SimpleQueue()
                native.start_new_thread(self._serve, (inbox,))
                self._idle.append(inbox)
            self._room[request.purpose] -= 1
            self._idle.pop().put(request)

    def _withdraw(self, request: _DatabaseCall[Any]) -> bool:
        """False if a thread has taken it."""
        with self._lock, contextlib.suppress(ValueError):
            self._waiting[request.purpose].remove(request)
            return True
        return False

    def _serve(self, inbox: "SimpleQueue[_DatabaseCall[Any]]") -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        store = None
        while request := self._next(inbox):
            try:
                if store is None:
                    self._all.add(store := self._make_store())
                request.outcome = (request.work(store),)
            except BaseException as error:
                request.outcome = error
            # Before the caller wakes, so that its next request finds this thread.
            with self._lock:
                if waiting := self._waiting[request.purpose]:
                    inbox.put(waiting.popleft())
                else:
                    self._room[request.purpose] += 1
                    self._idle.append(inbox)
            request.wake()
            del request
        if store is not None:
            self._all.remove(store)
            store.database.close()
        # A driver that waits through gevent has made one.
        if (hub := native.current_hub()) is not None:
            hub.destroy(destroy_loop=True)

    def _next(self, inbox: "SimpleQueue[_DatabaseCall[Any]]") -> _DatabaseCall[Any] | None:
        idle_since = monotonic()
        while True:
            with contextlib.suppress(Empty):
                return inbox.get(timeout=_SPARE_FOR)
            with self._lock:
                is_spare = len(self._idle) > 1 or monotonic() - idle_since > _LAST_STAYS_FOR
                if is_spare and inbox.empty():
                    self._idle.remove(inbox)
                    return None
