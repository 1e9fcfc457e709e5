"""How an asyncio task sleeps while its call waits."""

import asyncio
import contextlib
from collections.abc import Sequence
from time import monotonic

from .connections import Connection
from .waiters import Listening, OnEvent, Steps, T, Waiter


class AsyncWaiter(Waiter):
    """Sleeps in the running asyncio loop."""

    __slots__ = ("_future",)

    def __init__(self) -> None:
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
        timer: asyncio.TimerHandle

        def notify(is_tick: bool) -> None:
            nonlocal timer
            # First, because `on_event` may close the socket.
            loop.remove_reader(fd)
            if not on_event(is_tick):
                return timer.cancel()
            loop.add_reader(fd, notify, False)
            if is_tick:
                timer = loop.call_later(interval, notify, True)

        timer = loop.call_later(interval, notify, True)
        loop.add_reader(fd, notify, False)
        return Listening(has_ended=loop.is_closed)

    def _resume(self) -> None:
        if self._future is not None and not self._future.done():
            self._future.set_result(None)
