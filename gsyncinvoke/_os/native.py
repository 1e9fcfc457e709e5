"""The operating system's own primitives, whether or not gevent has patched this process."""

import importlib
import sys
from typing import Any


def _original(module: str, name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    if monkey is not None:
        return monkey.get_original(module, name)
    return getattr(importlib.import_module(module), name)


allocate_lock = _original("_thread", "allocate_lock")
RLock = _original("_thread", "RLock")
get_ident = _original("_thread", "get_ident")
start_new_thread = _original("_thread", "start_new_thread")
poll = _original("select", "poll")
sleep = _original("time", "sleep")
close = _original("os", "close")
fork = _original("os", "fork")
waitpid = _original("os", "waitpid")
posix_spawn = _original("os", "posix_spawn")

_LONGEST_POLL = 86400.0

# These locks are normally held, so the check for a clean worker must skip them.
wakeup_locks: list[Any] = []


def make_wakeup_lock() -> Any:
    """A held lock for a lasting thread of ours to sleep on. Releasing it wakes the thread."""
    wakeup_locks.append(lock := allocate_lock())
    lock.acquire()
    return lock


def poll_ms(seconds: float) -> float:
    """A timeout for ``poll``, which waits for ever below zero and overflows at 25 days."""
    return min(max(seconds, 0.0), _LONGEST_POLL) * 1000


def wait_readable(fd: int, seconds: float) -> bool:
    poller = poll()
    poller.register(fd, 1)
    return bool(poller.poll(poll_ms(seconds)))


def current_hub() -> Any:
    """This thread's gevent hub. Without one there is no other greenlet to yield to."""
    module = sys.modules.get("gevent._hub_local")
    return None if module is None else module.get_hub_if_exists()
