"""An idle worker: its sockets, freeing its slot, and whose call it takes next."""

import _socket
import os
import signal
from collections import deque
from collections.abc import Iterator
from select import POLLIN
from time import monotonic

from .._os import native
from .._protocol import slots
from .._protocol.frames import (
    ASK,
    CALL,
    GRANT,
    REQUESTS,
    STALE,
    Channel,
    RequestHeader,
    reply_header,
)
from .._protocol.runtime import drain, unix_socket, wake
from .._protocol.shared_buffer import SharedBuffer
from .._protocol.table import Table
from .config import WorkerConfig

_BACKLOG = 1024
# How long a free slot is kept for the process that is first in line. It may be busy or frozen.
_TURN_TIMEOUT = 0.01
# A real frame is sent in one piece, so the rest of half a frame is not coming.
_HALF_FRAME_TIMEOUT = 1.0


class Intake:
    """Waits for frames from any caller, and decides which call the worker takes next.

    Most callers claim any free slot. One that needs this very worker sends ASK and waits. When it
    has waited longer than anyone else, the worker claims the slot for it and answers GRANT.
    """

    def __init__(
        self, config: WorkerConfig, table: Table, cells: slots.WorkerSlot, control: int
    ) -> None:
        self._table = table
        self._cells = cells
        self._control = control
        self._runtime = runtime = config.runtime
        self._number = number = config.number
        self._slot = slot = config.slot
        self._wakeup = unix_socket(_socket.SOCK_DGRAM, runtime.worker_wakeup(number, slot))
        self._server = unix_socket(_socket.SOCK_STREAM, runtime.worker(number, slot))
        self._server.listen(_BACKLOG)
        self._poller = native.poll()
        for fd in (self._server, self._wakeup, control):
            self._poller.register(fd, POLLIN)
        self._channels: dict[int, Channel] = {}
        self._half_frames: dict[Channel, float] = {}
        # The callers that have sent ASK, each with the time at which its call was made.
        self._asks: deque[tuple[Channel, float]] = deque()
        self._granted: Channel | None = None

    def free(self, channel: Channel | None = None, reply: bytes = b"", entry: int = -1) -> None:
        """Free the slot, and only then send the last call's `reply` to the process at `entry`.

        In that order, the caller's next call finds this slot at once.
        """
        is_reserved = self._is_turn_of_ask() if self._asks else False
        self._granted = None
        ticket = self._cells.free(is_reserved)
        if channel is not None:
            try:
                channel.send(reply)
            except OSError:
                self.drop(channel)
                entry = -1
        while is_reserved:
            if self._grant(ticket):
                return
            ticket = self._cells.free(is_reserved := self._is_turn_of_ask())
        # A process that gets a reply looks for a free slot without being woken.
        if self._table.find_waiting() >= 0 and (first := self._table.first_waiting()) != entry:
            self._wake_caller(first)

    def take(self, seconds: float) -> tuple[Channel, RequestHeader] | None:
        """The call that bears the slot's ticket, if it arrives within that time.

        Running out of descriptors is left to end the worker: its replacement will have some.
        """
        if self._asks or self._half_frames or self._table.find_waiting() >= 0:
            events = self._poll_while_others_wait(seconds)
        else:
            events = self._poller.poll(seconds * 1000)
        call, was_woken = None, False
        for fd, _ in events:
            if (channel := self._channels.get(fd)) is None:
                was_woken |= self._read_own_socket(fd, events)
                continue
            try:
                header = channel.receive()
            except ConnectionError:
                self.drop(channel)
                continue
            # header[2:4] is the frame's kind and ticket.
            if header and not call and header[2:4] == (CALL, self._table.ticket[self._slot]):
                call = channel, header
            else:
                self._put_aside(channel, header)
        if call is None and self._is_claim_lost(was_woken):
            self.free()
        return call

    def turn_away(self, channel: Channel, ticket: int, kind: int) -> None:
        """A large call stays in the shared buffer, from which its caller takes it back."""
        channel.drop_files()
        self.send(channel, reply_header(0, kind, ticket, 0, 0))

    def send(self, channel: Channel, frame: bytes) -> bool:
        try:
            channel.send(frame)
        except OSError:
            self.drop(channel)
            return False
        return True

    def drop(self, channel: Channel) -> None:
        """A channel may be dropped twice, and another may have its descriptor by then."""
        if self._channels.get(channel.fd) is channel:
            self._poller.unregister(channel.fd)
            del self._channels[channel.fd]
        channel.close()

    def buffers(self) -> list[SharedBuffer]:
        """The shared buffers that hold memory."""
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

    # Taking turns

    def _poll_while_others_wait(self, seconds: float) -> list[tuple[int, int]]:
        table, slot = self._table, self._slot
        if self._half_frames:
            self._close_half_frames()
            seconds = min(seconds, _HALF_FRAME_TIMEOUT / 4)
        if self._asks and table.claimed[slot] != table.ticket[slot] and self._is_turn_of_ask():
            self.free()
        if table.claimed[slot] == table.ticket[slot] or (first := table.first_waiting()) < 0:
            return self._poller.poll(seconds * 1000)  # type: ignore[no-any-return]
        oldest = table.oldest[first]
        if not (events := self._poller.poll(_TURN_TIMEOUT * 1000)):
            self._pass_over(first, oldest)
        return events  # type: ignore[no-any-return]

    def _pass_over(self, entry: int, oldest: float) -> None:
        """Let the next process have the slot. This one is back in line when it wakes."""
        table, slot = self._table, self._slot
        if table.oldest[entry] == oldest and table.claimed[slot] != table.ticket[slot]:
            slots.pass_over(table, entry)
            self._wake_caller(entry)
        self._wake_caller(table.first_waiting())

    def _wake_caller(self, entry: int) -> None:
        if entry >= 0:
            wake(self._wakeup, self._runtime.caller_wakeup(self._number, entry))

    def _is_turn_of_ask(self) -> bool:
        asks, table = self._asks, self._table
        while asks and asks[0][0].is_closed:
            asks.popleft()
        first = table.first_waiting()
        return bool(asks) and (first < 0 or asks[0][1] <= table.oldest[first])

    def _grant(self, ticket: int) -> bool:
        """Give the slot to the caller that asked first. False if that caller has gone."""
        channel = self._asks.popleft()[0]
        if self.send(channel, reply_header(0, GRANT, ticket, 0, 0)):
            self._granted = channel
        return self._granted is channel

    def _is_claim_lost(self, was_woken: bool) -> bool:
        if self._granted is not None and self._granted.is_closed:
            return True
        # Even with no claim: a caller may be frozen inside this ticket's lock.
        return was_woken and slots.is_idle_and_due(self._table, self._slot, monotonic())

    # What arrives besides the next call

    def _put_aside(self, channel: Channel, header: RequestHeader | None) -> None:
        if header is None:
            if channel.partial:
                self._half_frames.setdefault(channel, monotonic() + _HALF_FRAME_TIMEOUT)
            return
        _, _, kind, ticket, _, _, arrival, _ = header
        if kind == ASK:
            self._asks.append((channel, arrival))
        elif kind == CALL:
            self.turn_away(channel, ticket, STALE)
        else:
            self.drop(channel)

    def _read_own_socket(self, fd: int, events: list[tuple[int, int]]) -> bool:
        """Returns whether somebody wants the worker to look at its slot."""
        if fd == self._control:
            if not os.read(fd, 64):
                # The supervisor has died. An exit could outrun the thread that kills the group.
                os.killpg(os.getpid(), signal.SIGKILL)
        elif fd == self._wakeup.fileno():
            drain(self._wakeup)
        else:
            # Read at once, so that no frame that has been sent stays unseen during the next call.
            events += [(each, POLLIN) for each in self._accept()]
            return False
        return True

    def _accept(self) -> Iterator[int]:
        while True:
            try:
                fd, _ = self._server._accept()  # type: ignore[attr-defined]
            except (BlockingIOError, ConnectionError):
                return
            self._channels[fd] = Channel(_socket.socket(fileno=fd), self._runtime.path, REQUESTS)
            self._poller.register(fd, POLLIN)
            yield fd

    def _close_half_frames(self) -> None:
        now = monotonic()
        for channel, limit in list(self._half_frames.items()):
            if not channel.partial or channel.is_closed:
                del self._half_frames[channel]
            elif now >= limit:
                del self._half_frames[channel]
                self.drop(channel)
