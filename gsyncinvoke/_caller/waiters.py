"""How a caller sleeps: by yielding to its gevent hub, or by blocking its plain thread.

A call's steps are a generator that yields what to wait for, and a waiter runs it. Any waiter can
be woken from any thread, and may wake early. `async_waiter` has the third kind.
"""

from collections.abc import Callable, Generator, Sequence
from select import POLLIN
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from greenlet import getcurrent

from .._os import native
from .connections import Connection

T = TypeVar("T")

# Wait until that time, or until one of these connections can be read.
Steps = Generator[tuple[float, Sequence[Connection]], None, T]
# Called when the wakeup socket can be read (False) and on a timer (True). Returns whether to go on.
OnEvent = Callable[[bool], bool]


class Listening(NamedTuple):
    """An `OnEvent` that is installed in some event loop or thread."""

    stop: Callable[[], None] = lambda: None
    has_ended: Callable[[], bool] = lambda: False


class Waiter:
    """What the queue needs of a sleeping caller."""

    __slots__ = ("loop",)

    # The event loop that the caller belongs to. Plain threads all have None.
    loop: Any

    def wake(self, connection: Connection | None) -> None:
        """With a connection, the call has been sent, and the caller may sleep until the reply."""
        raise NotImplementedError

    def listen(self, fd: int, interval: float, on_event: OnEvent) -> Listening:
        raise NotImplementedError

    def is_cancelled(self) -> bool:
        """Whether the caller has given up, and has not yet had its turn to say so."""
        return False


class BlockingWaiter(Waiter):
    """A waiter whose `run` returns only when the steps have ended."""

    __slots__ = ()

    def run(self, steps: Steps[T]) -> T:
        try:
            while True:
                try:
                    until, connections = next(steps)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
                self._sleep(until - monotonic(), connections)
        except BaseException:
            steps.close()
            raise

    def _sleep(self, seconds: float, connections: Sequence[Connection]) -> None:
        raise NotImplementedError


class GreenletWaiter(BlockingWaiter):
    """Sleeps in a gevent hub."""

    __slots__ = ("_greenlet", "_watchers")

    def __init__(self, hub: Any) -> None:
        self.loop = hub
        self._greenlet: Any = None
        self._watchers: list[Any] = []

    def _sleep(self, seconds: float, connections: Sequence[Connection]) -> None:
        timer = self.loop.loop.timer(seconds if seconds > 0 else 0)
        try:
            self._greenlet = getcurrent()
            for connection in connections:
                self._watch(connection)
            timer.start(self._resume, update=True)
            self.loop.switch()
        finally:
            self._greenlet = None
            timer.close()
            while self._watchers:
                self._watchers.pop().stop()

    def wake(self, connection: Connection | None) -> None:
        if native.current_hub() is not self.loop:
            self.loop.loop.run_callback_threadsafe(self._resume)
        elif self._greenlet is None:
            pass  # It is running, and looks at its call before it sleeps.
        elif connection is None:
            self.loop.loop.run_callback(self._resume)
        else:
            self._watch(connection)

    def listen(self, fd: int, interval: float, on_event: OnEvent) -> Listening:
        reader = self.loop.loop.io(fd, 1, ref=False)
        timer = self.loop.loop.timer(interval, interval, ref=False)

        hub = self.loop

        def stop() -> None:
            if hub.loop is not None:
                reader.close()
                timer.close()

        def notify(is_tick: bool) -> None:
            if not on_event(is_tick):
                stop()

        reader.start(notify, False)
        timer.start(notify, True, update=True)
        return Listening(stop, lambda: hub.loop is None or hub.dead)

    def _watch(self, connection: Connection) -> None:
        if connection.hub is not self.loop:
            connection.unwatch()
            connection.hub = self.loop
            connection.watcher = self.loop.loop.io(connection.fd, 1)
        self._watchers.append(connection.watcher)
        connection.watcher.start(self._resume)

    def _resume(self) -> None:
        if self._greenlet is not None:
            self._greenlet.switch()


class ThreadWaiter(BlockingWaiter):
    """Blocks a thread that has no gevent hub."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self.loop = None
        self._lock = native.allocate_lock()
        self._lock.acquire()

    def _sleep(self, seconds: float, connections: Sequence[Connection]) -> None:
        if not connections:
            self._lock.acquire(True, max(seconds, 0))
            return
        poller = native.poll()
        for connection in connections:
            poller.register(connection.fd, POLLIN)
        poller.poll(native.poll_ms(seconds))

    def wake(self, connection: Connection | None) -> None:
        if self._lock.locked():
            self._lock.release()

    def listen(self, fd: int, interval: float, on_event: OnEvent) -> Listening:
        def run() -> None:
            while on_event(not native.wait_readable(fd, interval)):
                pass

        native.start_new_thread(run, ())
        return Listening()


def make_waiter() -> BlockingWaiter:
    hub = native.current_hub()
    return ThreadWaiter() if hub is None else GreenletWaiter(hub)
