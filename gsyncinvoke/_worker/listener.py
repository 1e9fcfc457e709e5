"""A worker's listening socket and its callers' connections."""

import _socket
import os
from collections.abc import Iterator
from select import POLLIN
from time import monotonic

from .._os import native
from .._protocol import frames
from .._protocol.runtime import Runtime, unix_socket
from .._protocol.shared_buffer import SharedBuffer

_BACKLOG = 1024
# A real frame is sent in one piece, so the rest of half a frame is not coming.
_HALF_FRAME = 1.0


class Listener:
    def __init__(self, runtime: Runtime, address: str, link: int) -> None:
        self._directory = runtime.path
        self._listener = unix_socket(_socket.SOCK_STREAM, address)
        self._listener.listen(_BACKLOG)
        self._link = link
        self._channels: dict[int, frames.Channel] = {}
        self._halves: dict[frames.Channel, float] = {}
        self._poller = native.poll()
        self._poller.register(self._listener, POLLIN)
        self._poller.register(link, POLLIN)

    def next_call(self, seconds: float) -> tuple[frames.Channel, frames.Frame] | bool:
        """A call; or else whether something other than the time ended the wait.

        Running out of descriptors is left to end the worker: its replacement will have some.
        """
        if self._halves:
            seconds = min(seconds, self._close_halves())
        events = self._poller.poll(seconds * 1000)
        for fd, _ in events:
            if (channel := self._channels.get(fd)) is not None:
                try:
                    frame = channel.receive()
                except ConnectionError:
                    self.drop(channel)
                    continue
                if frame is None:
                    self._halves.setdefault(channel, monotonic() + _HALF_FRAME)
                elif frame[0] == frames.CALL:
                    return channel, frame
                else:
                    self.drop(channel)
            elif fd == self._link:
                if not os.read(fd, 64):
                    raise SystemExit(1)
            else:
                self._accept()
        return bool(events)

    def drop(self, channel: frames.Channel) -> None:
        """A call's channel may be dropped again, when its number is already another's."""
        if self._channels.get(channel.fd) is channel:
            self._poller.unregister(channel.fd)
            del self._channels[channel.fd]
        channel.close()

    def spools(self) -> Iterator[SharedBuffer]:
        """Those that hold memory."""
        for channel in self._channels.values():
            if channel.spool is not None and channel.spool.holds_memory():
                yield channel.spool

    def close(self) -> None:
        self._listener.close()
        while self._channels:
            self._channels.popitem()[1].close()

    def _accept(self) -> None:
        try:
            fd, _ = self._listener._accept()  # type: ignore[attr-defined]
        except (BlockingIOError, ConnectionError):
            return
        self._channels[fd] = frames.Channel(_socket.socket(fileno=fd), self._directory)
        self._poller.register(fd, POLLIN)

    def _close_halves(self) -> float:
        now = monotonic()
        for channel, limit in list(self._halves.items()):
            if not channel.partial or self._channels.get(channel.fd) is not channel:
                del self._halves[channel]
            elif now >= limit:
                del self._halves[channel]
                self.drop(channel)
        return _HALF_FRAME / 4
