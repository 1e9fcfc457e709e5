"""A worker's sockets: the one that it listens on, and its callers' connections."""

import _socket
import os
from collections.abc import Iterator
from select import POLLIN
from time import monotonic

from .._os import native
from .._protocol.channel import Channel
from .._protocol.frames import ASK, CALL, Frame
from .._protocol.runtime import Runtime, drain, unix_socket, wake
from .._protocol.shared_buffer import SharedBuffer

_BACKLOG = 1024
# A real frame is sent in one piece, so the rest of half a frame is not coming.
_HALF_FRAME_TIMEOUT = 1.0

Received = tuple[Channel, Frame]


class Listener:
    """Waits for frames from any caller, and for a wake-up from a caller or the supervisor."""

    def __init__(self, runtime: Runtime, number: int, slot: int, control: int) -> None:
        # Somebody wants the worker to look at its slot.
        self.was_woken = False
        self._runtime = runtime
        self._number = number
        self._wakeup = unix_socket(_socket.SOCK_DGRAM, runtime.worker_wakeup(number, slot))
        self._server = unix_socket(_socket.SOCK_STREAM, runtime.worker(number, slot))
        self._server.listen(_BACKLOG)
        self._control = control
        self._channels: dict[int, Channel] = {}
        self._half_frames: dict[Channel, float] = {}
        self._poller = native.poll()
        for fd in (self._server, self._wakeup, control):
            self._poller.register(fd, POLLIN)

    def wait(self, seconds: float) -> list[Received] | None:
        """Every frame that has arrived. None: nothing at all happened in that time.

        Running out of descriptors is left to end the worker: its replacement will have some.
        """
        if self._half_frames:
            seconds = min(seconds, self._close_half_frames())
        received: list[Received] = []
        events = self._poller.poll(seconds * 1000)
        for fd, _ in events:
            if (channel := self._channels.get(fd)) is not None:
                self._read(channel, received)
            elif fd == self._control:
                if not os.read(fd, 64):
                    raise SystemExit(1)
                self.was_woken = True
            elif fd == self._wakeup.fileno():
                drain(self._wakeup)
                self.was_woken = True
            else:
                self._accept(received)
        return received if events else None

    def wake_caller(self, entry: int) -> None:
        wake(self._wakeup, self._runtime.caller_wakeup(self._number, entry))

    def send(self, channel: Channel, frame: bytes) -> bool:
        try:
            channel.send(frame)
        except OSError:
            self.drop(channel)
            return False
        return True

    def drop(self, channel: Channel) -> None:
        """A call's channel may be dropped again, when its number is already another's."""
        if self._channels.get(channel.fd) is channel:
            self._poller.unregister(channel.fd)
            del self._channels[channel.fd]
        channel.close()

    def buffers(self) -> list[SharedBuffer]:
        """Those that hold memory."""
        buffers = (channel.buffer for channel in self._channels.values())
        return [each for each in buffers if each is not None and each.holds_memory()]

    def descriptors(self) -> Iterator[int]:
        yield from (self._server.fileno(), self._wakeup.fileno(), self._control)
        for channel in self._channels.values():
            yield channel.fd
            if channel.buffer is not None:
                yield channel.buffer.fd

    def close(self) -> None:
        self._server.close()
        self._wakeup.close()
        while self._channels:
            self._channels.popitem()[1].close()

    def _read(self, channel: Channel, received: list[Received]) -> None:
        try:
            frame = channel.receive()
        except ConnectionError:
            return self.drop(channel)
        if frame is None:
            if channel.partial:
                self._half_frames.setdefault(channel, monotonic() + _HALF_FRAME_TIMEOUT)
        elif frame.kind == CALL or frame.kind == ASK:
            received.append((channel, frame))
        else:
            self.drop(channel)

    def _accept(self, received: list[Received]) -> None:
        """Read at once, so that no frame that has been sent stays unseen during the next call."""
        while True:
            try:
                fd, _ = self._server._accept()  # type: ignore[attr-defined]
            except (BlockingIOError, ConnectionError):
                return
            channel = self._channels[fd] = Channel(_socket.socket(fileno=fd), self._runtime.path)
            self._poller.register(fd, POLLIN)
            self._read(channel, received)

    def _close_half_frames(self) -> float:
        now = monotonic()
        for channel, limit in list(self._half_frames.items()):
            if not channel.partial or channel.is_closed:
                del self._half_frames[channel]
            elif now >= limit:
                del self._half_frames[channel]
                self.drop(channel)
        return _HALF_FRAME_TIMEOUT / 4
