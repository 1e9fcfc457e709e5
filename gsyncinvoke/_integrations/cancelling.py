"""Cancelling what a call runs on a DB-API connection.

A connection is watched for as long as the call uses it, and not only during `execute`, because a
commit or a fetch can block too. A cancel that reaches an idle connection does nothing.
"""

import _socket
import contextlib
import gc
import struct
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from .._core.driver import RunningCall, current_call

# Opens a second connection to the same server, as the same user.
Connect = Callable[[], contextlib.AbstractContextManager[Any]]

_CANCEL_TIMEOUT = 5.0
# The start of PostgreSQL's CancelRequest: its length and its code.
_CANCEL_REQUEST = struct.pack("!ii", 16, 80877102)


class Watcher:
    """Watches the connections that the current call has opened through one library."""

    def __init__(self) -> None:
        self._current: ContextVar[tuple[RunningCall, dict[int, contextlib.ExitStack]] | None]
        self._current = ContextVar("gsyncinvoke_watched", default=None)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds a call. Outside it, and where no deadline is known, nothing is watched."""
        call = current_call.get()
        watched: dict[int, contextlib.ExitStack] = {}
        self._current.set(None if call is None else (call, watched))
        try:
            yield
        finally:
            self._current.set(None)
            while watched:
                watched.popitem()[1].close()

    def watch(self, connection: Any, connect: Connect) -> None:
        if (current := self._current.get()) is None:
            return
        call, watched = current
        if id(connection) not in watched and (cancel := _find_cancel(connection, connect)):
            stack = watched[id(connection)] = contextlib.ExitStack()
            if hasattr(connection, "interrupt"):
                stack.callback(_end_interrupt, connection)
            stack.enter_context(call.cancelled_by(cancel))

    def release(self, connection: Any) -> None:
        """Before it is closed, rolled back or handed on. Waits for a cancel that is under way."""
        if (current := self._current.get()) and (stack := current[1].pop(id(connection), None)):
            stack.close()


def is_past_deadline() -> bool:
    """The error does not tell: on_exception may have answered, and a task sees the driver's own."""
    return (call := current_call.get()) is not None and call.request.remaining() <= 0


def _find_cancel(connection: Any, connect: Connect) -> Callable[[], object] | None:
    """By what the connection can do, because tracing libraries wrap it in classes of their own."""
    if hasattr(connection, "run_async"):  # It belongs to an event loop.
        return None
    if hasattr(connection, "interrupt"):  # sqlite3
        return lambda: connection.interrupt()
    if hasattr(connection, "cancel_safe"):  # psycopg 3.2 and later
        return lambda: connection.cancel_safe(timeout=_CANCEL_TIMEOUT)
    if hasattr(connection, "cancel"):  # psycopg2, and earlier psycopg 3
        return lambda: getattr(connection, "closed", False) or connection.cancel()
    if hasattr(connection, "_backend_key_data"):  # pg8000
        return lambda: _send_cancel_request(connection._usock, connection._backend_key_data)
    # The id is read now: these connections are not safe to touch from another thread.
    # It is a method in mysqlclient and PyMySQL, and a number in MariaDB's and MySQL's connectors.
    number = getattr(connection, "thread_id", None) or getattr(connection, "connection_id", None)
    if number is None:
        return None
    number = number() if callable(number) else number
    return lambda: _kill_query(connect, number)


def _kill_query(connect: Connect, number: int) -> None:
    with connect() as second, contextlib.closing(second.cursor()) as cursor:
        cursor.execute(f"KILL QUERY {number:d}")


def _send_cancel_request(original: _socket.socket, key: bytes) -> None:
    # Not `socket`, which gevent may have patched.
    with contextlib.closing(_socket.socket(original.family)) as second:
        second.settimeout(_CANCEL_TIMEOUT)
        second.connect(original.getpeername())
        second.sendall(_CANCEL_REQUEST + key)
        # The server closes the connection when it has passed the cancel on.
        second.recv(1)


def _end_interrupt(connection: Any) -> None:
    """SQLite interrupts every new statement until no half-read cursor is left."""
    if not is_past_deadline():
        return
    import sqlite3

    if not isinstance(connection, sqlite3.Connection):
        return
    try:
        connection.execute("SELECT 1").close()
    except sqlite3.OperationalError:
        for each in gc.get_objects():
            if issubclass(type(each), sqlite3.Cursor) and each.connection == connection:
                each.close()
    except sqlite3.ProgrammingError:
        pass  # It is closed.
