"""Calling a server from outside, where a HUP replaces the generation under the caller."""

from collections.abc import Callable

from .._core.context import Binding
from .._core.errors import PoolUnavailable
from .._core.worker_info import WorkerInfo
from .._os import native
from .._protocol.codec import Payload
from .._protocol.frames import FAILURE, Reply
from .call import HELD, Call
from .client import Client
from .waiters import Steps


class FollowingClient:
    """A transport that sends each call to the server's newest generation."""

    def __init__(
        self, binding: Binding, client: Client, reopen: Callable[[Binding], Client]
    ) -> None:
        self.is_closed = False
        self.driver = client.driver
        self._binding = binding
        self._client = client
        self._reopen = reopen
        self._mutex = native.RLock()
        # A stream or a session stays with the generation that it began in.
        self._held: dict[Call, Client] = {}

    def current(self) -> Client:
        with self._mutex:
            successor = None if self.is_closed else self._binding.successor
            if successor is not None and (newer := successor()) is not None:
                old, self._client, self._binding = self._client, self._reopen(newer), newer
                # Calls that run there go on. Those that wait there are refused, and come here.
                old.close()
            return self._client

    def perform(self, call: Call) -> Steps[Reply]:
        while True:
            client = self.current()
            try:
                reply = yield from client.perform(call)
            except PoolUnavailable:
                if self.current() is client:
                    raise
                call.reopen()
            else:
                if call.stage is HELD:
                    self._held[call] = client
                return reply

    def perform_everywhere(self, call: Call) -> Steps[list[Reply]]:
        """If a reload interrupts it, it starts again on the new workers."""
        while True:
            client = self.current()
            replies = yield from client.perform_everywhere(call)
            is_cut_off = any(
                kind == FAILURE and isinstance(value, PoolUnavailable) for kind, value in replies
            )
            if not is_cut_off or self.current() is client:
                return replies

    def resume(self, call: Call, kind: int, action: str, payload: Payload) -> Steps[Reply]:
        return self._held[call].resume(call, kind, action, payload)

    def abandon(self, call: Call) -> None:
        self._held.pop(call, self._client).abandon(call)

    def worker_info(self) -> list[WorkerInfo]:
        return self.current().worker_info()

    def close(self) -> None:
        with self._mutex:
            self.is_closed = True
            self._client.close()

    def disown(self) -> None:
        self.is_closed = True
        self._client.disown()
