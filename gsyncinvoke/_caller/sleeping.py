"""How a caller sleeps: by yielding to its gevent hub, or by blocking its plain thread.

Either kind can be woken from any thread, and may wake early.
"""

from collections.abc import Callable
from typing import Any

from greenlet import getcurrent

from .._os import native
from .connections import Connection

# Called when the bell rings (False) and on the slow timer (True). Returns whether to go on.
Listener = Callable[[bool], bool]


class GreenSleeper:
    __slots__ = ("_greenlet", "_watcher", "hub")

    def __init__(self, hub: Any) -> None:
        self.hub = hub
        self._greenlet: Any = None
        self._watcher: Any = None

    def sleep(self, seconds: float, connection: Connection | None = None) -> None:
        timer = self.hub.loop.timer(seconds if seconds > 0 else 0)
        try:
            self._greenlet = getcurrent()
            if connection is not None:
                self._watch(connection)
            timer.start(self._resume, update=True)
            self.hub.switch()
        finally:
            self._greenlet = None
            timer.close()
            if self._watcher is not None:
                self._watcher.stop()
                self._watcher = None

    def wake(self, connection: Connection | None) -> None:
        if native.current_hub() is not self.hub:
            self.hub.loop.run_callback_threadsafe(self._resume)
        elif connection is None:
            self.hub.loop.run_callback(self._resume)
        elif self._greenlet is not None:
            # Its call was sent for it, so it can sleep on until the reply.
            self._watch(connection)

    def listen(self, fd: int, interval: float, listener: Listener) -> Callable[[], None]:
        """Run `listener` in this hub. Returns what stops it, to be called in this thread."""
        bell = self.hub.loop.io(fd, 1, ref=False)
        timer = self.hub.loop.timer(interval, interval, ref=False)

        def stop() -> None:
            bell.close()
            timer.close()

        def notify(is_tick: bool) -> None:
            if not listener(is_tick):
                stop()

        bell.start(notify, False)
        timer.start(notify, True, update=True)
        return stop

    def _watch(self, connection: Connection) -> None:
        if connection.hub is not self.hub:
            connection.unwatch()
            connection.hub = self.hub
            connection.watcher = self.hub.loop.io(connection.fd, 1)
        self._watcher = connection.watcher
        self._watcher.start(self._resume)

    def _resume(self) -> None:
        if self._greenlet is not None:
            self._greenlet.switch()


class ThreadSleeper:
    __slots__ = ("_lock",)
    hub = None

    def __init__(self) -> None:
        self._lock = native.allocate_lock()
        self._lock.acquire()

    def sleep(self, seconds: float, connection: Connection | None = None) -> None:
        if connection is None:
            self._lock.acquire(True, max(seconds, 0))
        else:
            native.wait_readable(connection.fd, seconds)

    def wake(self, connection: Connection | None) -> None:
        if self._lock.locked():
            self._lock.release()

    def listen(self, fd: int, interval: float, listener: Listener) -> None:
        """Run `listener` in a thread of its own, until it says to stop."""

        def run() -> None:
            while listener(not native.wait_readable(fd, interval)):
                pass

        native.start_new_thread(run, ())


Sleeper = GreenSleeper | ThreadSleeper


def make_sleeper() -> Sleeper:
    hub = native.current_hub()
    return ThreadSleeper() if hub is None else GreenSleeper(hub)
