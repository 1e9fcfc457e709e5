"""How a caller sleeps: in its gevent hub, in its asyncio loop, or by blocking its plain thread.

A call's steps are a generator that yields what to wait for, and a waiter runs it. Any waiter can
be woken from any thread, and may wake early.
"""

import contextlib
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

    # The hub or event loop that the caller belongs to. Plain threads all have None.
    loop: Any

    def wake(self, connection: Connection | None) -> None:
        """With a connection, the call has been sent, and the caller may sleep until the reply."""
        raise NotImplementedError

    def listen(self, fd: int, interval: float, on_event: OnEvent) -> Listening:
        raise NotImplementedError

    def is_cancelled(self) -> bool:
        """Whether the caller has given up, and has not yet had its turn to say so."""
        return False


class GreenletWaiter(Waiter):
    """Sleeps in a gevent hub."""

    __slots__ = ("_switch", "_watched")

    def __init__(self, hub: Any) -> None:
        self.loop = hub
        # While it sleeps: what wakes it.
        self._switch: Any = None
        self._watched: Sequence[Connection] = ()

    def run(self, steps: Steps[T]) -> T:
        hub = self.loop
        try:
            while True:
                try:
                    until, self._watched = next(steps)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
                seconds = until - monotonic()
                timer = hub.loop.timer(seconds if seconds > 0 else 0)
                try:
                    self._switch = switch = getcurrent().switch
                    for connection in self._watched:
                        if connection.hub is not hub:
                            connection.watch_in(hub)
                        connection.watcher.start(switch)
                    timer.start(switch, update=True)
                    hub.switch()
                finally:
                    self._switch = None
                    timer.close()
                    for connection in self._watched:
                        if connection.hub is hub:
                            connection.watcher.stop()
        except BaseException:
            steps.close()
            raise

    def wake(self, connection: Connection | None) -> None:
        hub = self.loop
        if hub.thread_ident != native.get_ident():
            hub.loop.run_callback_threadsafe(self._resume)
        elif self._switch is None:
            pass  # It is running, and looks at its call before it sleeps.
        elif connection is None:
            hub.loop.run_callback(self._resume)
        else:
            self._watched = (connection,)
            if connection.hub is not hub:
                connection.watch_in(hub)
            connection.watcher.start(self._switch)

    def listen(self, fd: int, interval: float, on_event: OnEvent) -> Listening:
        hub = self.loop
        reader = hub.loop.io(fd, 1, ref=False)
        timer = hub.loop.timer(interval, interval, ref=False)

        def stop() -> None:
            if hub.loop is not None:
                reader.close()
                timer.close()

        def notify(is_timer: bool) -> None:
            if not on_event(is_timer):
                stop()

        reader.start(notify, False)
        timer.start(notify, True, update=True)
        return Listening(stop, lambda: hub.loop is None or hub.dead)

    def _resume(self) -> None:
        if self._switch is not None:
            self._switch()


class ThreadWaiter(Waiter):
    """Blocks a thread that has no gevent hub."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self.loop = None
        self._lock = native.allocate_lock()
        self._lock.acquire()

    def run(self, steps: Steps[T]) -> T:
        try:
            while True:
                try:
                    until, connections = next(steps)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
                if connections:
                    poller = native.poll()
                    for connection in connections:
                        poller.register(connection.fd, POLLIN)
                    poller.poll(native.poll_ms(until - monotonic()))
                else:
                    self._lock.acquire(True, max(until - monotonic(), 0))
        except BaseException:
            steps.close()
            raise

    def wake(self, connection: Connection | None) -> None:
        if self._lock.locked():
            self._lock.release()

    def listen(self, fd: int, interval: float, on_event: OnEvent) -> Listening:
        def run() -> None:
            while on_event(not native.wait_readable(fd, interval)):
                pass

        native.start_new_thread(run, ())
        return Listening()


class AsyncWaiter(Waiter):
    """Sleeps in the running asyncio loop."""

    __slots__ = ("_future",)

    def __init__(self) -> None:
        # Whoever awaits a call has imported it already, and nobody else needs it.
        import asyncio

        self.loop = asyncio.get_running_loop()
        self._future: asyncio.Future[None] | None = None

    async def run(self, steps: Steps[T]) -> T:
        try:
            while True:
                try:
                    until, connections = next(steps)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
                await self._sleep(until - monotonic(), connections)
        except BaseException:
            steps.close()
            raise

    async def _sleep(self, seconds: float, connections: Sequence[Connection]) -> None:
        loop = self.loop
        self._future = loop.create_future()
        timer = loop.call_later(seconds, self._resume)
        try:
            for connection in connections:
                loop.add_reader(connection.fd, self._resume)
            await self._future
        finally:
            timer.cancel()
            if not loop.is_closed():
                for connection in connections:
                    loop.remove_reader(connection.fd)

    def wake(self, connection: Connection | None) -> None:
        # Its loop may have been closed with the task still waiting.
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self._resume)

    def is_cancelled(self) -> bool:
        return (self._future is not None and self._future.cancelled()) or self.loop.is_closed()

    def listen(self, fd: int, interval: float, on_event: OnEvent) -> Listening:
        loop = self.loop
        timer: Any

        def notify(is_timer: bool) -> None:
            nonlocal timer
            # First, because `on_event` may close the socket.
            loop.remove_reader(fd)
            if not on_event(is_timer):
                timer.cancel()
                return
            loop.add_reader(fd, notify, False)
            if is_timer:
                timer = loop.call_later(interval, notify, True)

        timer = loop.call_later(interval, notify, True)
        loop.add_reader(fd, notify, False)
        return Listening(has_ended=loop.is_closed)

    def _resume(self) -> None:
        if self._future is not None and not self._future.done():
            self._future.set_result(None)


def make_waiter() -> GreenletWaiter | ThreadWaiter:
    """For a caller that blocks."""
    hub = native.current_hub()
    return ThreadWaiter() if hub is None else GreenletWaiter(hub)
