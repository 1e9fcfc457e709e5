"""The worker's loop: take a call, run it, free the row, wake the next caller."""

import _socket
import os
import sys
from time import monotonic

from .._core import context
from .._core.errors import MessageTooLarge
from .._os.control_socket import ControlSocket
from .._os.log import log
from .._protocol import codec, frames
from .._protocol.runtime import ring, unix_socket
from .._protocol.table import Table
from .alarm import Alarm
from .call_handler import CallHandler
from .config import WorkerConfig
from .lifecycle import DriverLifecycle
from .listener import Listener

# How long a free row is kept for the process that is first in line. It may be busy or frozen.
_GRACE = 0.01
# Idle for this long, a worker gives back the memory of large messages.
_TIDY_AFTER = 1.0
_LONG_SLEEP = 3600.0


def serve(post: WorkerConfig, link: ControlSocket) -> None:
    context.worker_of = post.settings.name
    _Server(post, link).run()


class _Server:
    def __init__(self, post: WorkerConfig, link: ControlSocket) -> None:
        self._post = post
        self._link = link
        self._row = post.row
        self._settings = post.settings
        self._table = Table(post.runtime.table(post.number))
        self._table.pid[post.row] = os.getpid()
        self._alarm = Alarm()
        self._life = DriverLifecycle(post, self._table, self._alarm)
        self._life.start()
        self._exchange = CallHandler(
            self._table, post.row, self._alarm, post.settings.max_message_size
        )
        self._board = Listener(post.runtime, post.runtime.worker(post.number, post.row), link.fd)
        self._ringer = unix_socket(_socket.SOCK_DGRAM)
        self._calls_left = post.max_calls or sys.maxsize
        self._leaving: str | None = None
        # What the row was freed with. A call with any other ticket follows a revoked claim.
        self._ticket = 0
        self._forked = False
        self._modules_reported = 0
        os.register_at_fork(after_in_child=self._disown)

    def run(self) -> None:
        table, row = self._table, self._row
        self._report_files()
        self._free()
        self._link.send("ready")
        untidy = False
        while not table.retire[row] and self._leaving is None:
            first = table.first_in_line()
            if first >= 0 and table.claimed[row] != table.ticket[row]:
                oldest = table.oldest[first]
                found = self._board.next_call(_GRACE)
                if found is False:
                    self._pass_over(first, oldest)
            else:
                found = self._board.next_call(_TIDY_AFTER if untidy else _LONG_SLEEP)
                if found is False and untidy:
                    untidy = self._tidy()
            if not isinstance(found, bool):
                untidy = True
                self._answer(*found)
        self._link.send("leaving", self._leaving)
        self._life.withdraw()
        for spool in self._board.spools():
            spool.release()
        self._board.close()
        self._life.stop()

    def _answer(self, channel: frames.Channel, frame: frames.Frame) -> None:
        _, seat, ticket, deadline, arrival, body = frame
        table, row, alarm = self._table, self._row, self._alarm
        began = monotonic()
        if began >= deadline:
            if ticket == table.ticket[row]:
                self._free()
            return self._turn_away(channel, frame, frames.EXPIRED)
        if not table.begin(row, ticket, began, deadline + self._settings.kill_after):
            return self._turn_away(channel, frame, frames.STALE)
        if ticket != self._ticket:
            self._turn_away_the_rest()
        if self._post.log_file.target.capture_output:
            self._post.log_file.follow()
        alarm.set(deadline)
        kind, payload = self._exchange.run(self._life.engine, channel, ticket, body)
        alarm.clear()
        if self._forked:
            os._exit(0)
        ran = monotonic() - began
        self._leaving = self._reason_to_leave()
        is_last = self._leaving is not None or table.retire[row]
        kind, reply = self._pack(channel, kind, frames.LAST if is_last else 0, ticket, ran, payload)
        outcome = (
            table.timeouts if alarm.fired else table.ok if kind == frames.VALUE else table.errors
        )
        outcome[row] += 1
        table.record_times(row, began - arrival, ran)
        if alarm.fired or is_last or table.retire[row]:
            self._send(channel, reply)
            if alarm.fired:
                self._recover(began, ran)
            return
        # Free before the reply, so that its caller's next call finds this row at once.
        self._ticket = table.free(row)
        # A process that gets a reply looks for a free row without being rung.
        self._ring_first(but=seat if self._send(channel, reply) else -1)

    def _reason_to_leave(self) -> str | None:
        settings = self._settings
        self._calls_left -= 1
        if self._alarm.fired and settings.after_timeout == "restart":
            return "after_timeout is 'restart'"
        if not self._calls_left:
            return "max_calls is reached"
        if settings.max_memory and self._life.resident_bytes() > settings.max_memory:
            # Mapped messages count as resident, but are no reason to leave.
            for spool in self._board.spools():
                spool.unmap()
            if (used := self._life.resident_bytes()) > settings.max_memory:
                return f"it holds {used} bytes, over max_memory"
        return None

    def _pack(
        self,
        channel: frames.Channel,
        kind: int,
        seat: int,
        ticket: int,
        ran: float,
        payload: codec.Payload,
    ) -> tuple[int, bytes | None]:
        if self._exchange.unheard:
            return kind, None
        try:
            return kind, channel.pack(kind, seat, ticket, ran, 0, payload)
        except OSError as error:
            problem = MessageTooLarge(
                f"There is no room for the {payload[1]} bytes of the result of "
                f"{self._exchange.action!r}: {error}. Send less at a time."
            )
        kind, payload = self._exchange.failure(problem)
        return kind, channel.pack(kind, seat, ticket, ran, 0, payload)

    def _send(self, channel: frames.Channel, reply: bytes | None) -> bool:
        try:
            if reply is not None:
                channel.send(reply)
                return True
        except OSError:
            pass
        self._board.drop(channel)
        return False

    def _turn_away(self, channel: frames.Channel, frame: frames.Frame, kind: int) -> None:
        channel.skip(frame[-1])
        self._send(channel, channel.pack(kind, 0, frame[2], 0, 0, frames.NOTHING))

    def _turn_away_the_rest(self) -> None:
        """Calls whose claims were taken back must not wait behind the one that is to run."""
        while found := self._board.next_call(0):
            if found is not True:
                self._turn_away(*found, frames.STALE)

    def _recover(self, began: float, ran: float) -> None:
        log.warning("%s: %r timed out after %.3f s", self._life.label, self._exchange.action, ran)
        if self._leaving is not None or self._table.retire[self._row]:
            self._life.kill_younger_than(began)
            return
        if self._settings.after_timeout == "reset":
            self._life.reset(began)
        self._free()

    def _free(self) -> None:
        self._ticket = self._table.free(self._row)
        self._ring_first()

    def _ring_first(self, but: int = -1) -> None:
        first = self._table.first_in_line()
        if first >= 0 and first != but:
            self._ring(first)

    def _ring(self, seat: int) -> None:
        ring(self._ringer, self._post.runtime.bell(self._post.number, seat))

    def _pass_over(self, seat: int, oldest: float) -> None:
        """Let the next process have the row. This one is back in line when it hears its bell."""
        table = self._table
        if table.oldest[seat] == oldest and table.claimed[self._row] != table.ticket[self._row]:
            table.waiting[seat] = 0
            self._ring(seat)
        self._ring_first()

    def _tidy(self) -> bool:
        """Returns whether something is left for later."""
        self._report_files()
        if not (spools := list(self._board.spools())):
            return False
        for spool in spools:
            spool.release()
        # A call that was being copied into one of those is damaged, and must be sent again.
        self._table.revoke(self._row)
        self._ring_first()
        _trim_heap()
        return any(self._board.spools())

    def _report_files(self) -> None:
        if self._post.watch and self._modules_reported != len(sys.modules):
            self._modules_reported = len(sys.modules)
            self._link.send_source_files()

    def _disown(self) -> None:
        """In a process that the user's code has forked, which must never answer a caller."""
        self._forked = True
        self._board.close()


def _trim_heap() -> None:
    """glibc keeps freed memory until it is asked."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
