"""``"sqlalchemy"``: cancel the running statement of any engine."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

from sqlalchemy import event
from sqlalchemy.engine import Connection, Engine
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session
from sqlalchemy.pool import Pool

from .._core.integration import LibraryIntegration
from .cancelling import Watcher, is_past_deadline


class _Begun(threading.local):
    """The sessions and connections that have begun a transaction in this thread."""

    def __init__(self) -> None:
        self.sessions: WeakSet[Session] = WeakSet()
        self.connections: WeakSet[Connection] = WeakSet()


_watcher = Watcher()
_begun = _Begun()


class SQLAlchemyIntegration(LibraryIntegration):
    """Watches each connection from its checkout or first statement to its rollback or return."""

    def prepare(self, *, inline: bool) -> None:
        if not inline:
            _listen()

    @contextlib.contextmanager
    def around(self, value: None) -> Iterator[None]:
        try:
            with _watcher.watching():
                yield
        finally:
            if is_past_deadline():
                _roll_back()


create = SQLAlchemyIntegration


@functools.cache
def _listen() -> None:
    """On the classes, so that engines which exist already are covered too."""
    event.listen(Pool, "checkout", lambda _, __, proxy: _watch(proxy))
    # For a connection that the driver keeps from call to call, or uses on after a rollback.
    for name in ("before_cursor_execute", "commit"):
        event.listen(Engine, name, _on_use)
    event.listen(Engine, "rollback", _on_rollback)
    for name in ("reset", "invalidate", "close"):
        event.listen(Pool, name, _release)
    event.listen(Pool, "close_detached", _watcher.release)
    event.listen(Session, "after_transaction_create", lambda each, _: _begun.sessions.add(each))
    event.listen(Engine, "begin", lambda each: _begun.connections.add(each))


def _roll_back() -> None:
    """A cancelled call keeps its driver, whose next commit must not store half of this call."""
    begun: list[Session | Connection] = [*_begun.sessions, *_begun.connections]
    for each in begun:
        # If this fails, the connection is broken, and can commit nothing.
        with contextlib.suppress(SQLAlchemyError):
            if (transaction := each.get_transaction()) is not None:
                transaction.rollback()


def _watch(proxy: Any) -> None:
    _watcher.watch(proxy.dbapi_connection, functools.partial(_connect_apart, proxy._pool))


def _on_use(connection: Connection, *_: object) -> None:
    if not connection.invalidated:
        _watch(connection.connection)


def _on_rollback(connection: Connection) -> None:
    if not (connection.invalidated or connection.closed):
        _watcher.release(connection.connection.dbapi_connection)


def _release(dbapi_connection: Any, *_: object) -> None:
    _watcher.release(dbapi_connection)


@contextlib.contextmanager
def _connect_apart(pool: Pool) -> Iterator[Any]:
    """With the engine's arguments and events, but not from its pool, which may be used up."""
    copy = pool.recreate()
    try:
        with contextlib.closing(copy.connect()) as connection:
            yield connection
    finally:
        copy.dispose()
