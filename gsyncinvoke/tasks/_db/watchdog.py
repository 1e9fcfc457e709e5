"""Ending a wait in libpq, which has no timeout for a server that has gone silent.

A thread shuts the socket down, and the driver then reports a lost connection.
"""

import _socket
import contextlib
import os
import signal
from time import monotonic
from typing import Any

from ..._os import native

_INTERVAL = 1.0
_LONGEST_GREETING = 30.0

# For each connection that waits for an answer: a copy of its socket, and its deadline.
_watched: dict[object, tuple[int, float]] = {}
_lock = native.allocate_lock()
_has_thread = False


def watch(connection: Any, seconds: float) -> None:
    """Break the driver's connection unless `release` is called within that time."""
    global _has_thread
    release(connection)
    # The driver may close its own descriptor, and another file then gets the number.
    copy = os.dup(connection.fileno())
    with _lock:
        _watched[connection] = copy, monotonic() + seconds
        if not _has_thread:
            native.start_new_thread(_run, ())
            _has_thread = True


def on_connect(connection: Any, _: object) -> None:
    watch(connection, _LONGEST_GREETING)


def release(connection: Any) -> None:
    with _lock:
        if found := _watched.pop(connection, None):
            os.close(found[0])


def _run() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        native.sleep(_INTERVAL)
        with _lock:
            for connection in [c for c, (_, due) in _watched.items() if monotonic() > due]:
                copy = _socket.socket(fileno=_watched.pop(connection)[0])
                with contextlib.suppress(OSError), contextlib.closing(copy):
                    copy.shutdown(_socket.SHUT_RDWR)


def _forget_parent() -> None:
    global _lock, _has_thread
    _lock, _has_thread = native.allocate_lock(), False
    while _watched:
        os.close(_watched.popitem()[1][0])


os.register_at_fork(after_in_child=_forget_parent)
