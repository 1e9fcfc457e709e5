"""Getting a call to a worker: at once if one is free, otherwise in order of arrival.

Whoever finds a free row sends the oldest waiting call on its caller's behalf. Claiming and sending
are then one step that never yields, so a cancelled caller is either still in line or already sent.
"""

from collections import OrderedDict
from collections.abc import Callable
from time import monotonic
from typing import Any

from .._core import context
from .._core.errors import PoolBusy, PoolUnavailable
from .._os import native
from .._protocol import frames
from .._protocol.runtime import Runtime
from .._protocol.table import Table
from .call import Call
from .caller_entry import CallerEntry
from .connections import Connections, unreachable
from .dice import Dice
from .shedding import RunTimes

# The slow timer, which runs only while callers wait.
_TICK = 0.1
# Arrivals this close count as simultaneous, which saves waking another process for each call.
_TIE = 0.001
# How slowly, in bytes a second, a large call may be copied before its claim counts as stalled.
_SLOWEST_COPY = 20e6


class CallQueue:
    def __init__(self, binding: context.Binding, name: str, number: int, table: Table) -> None:
        self._binding = binding
        self._name = name
        self._runtime = Runtime(binding.directory)
        self._table = table
        self._seat = CallerEntry(self._runtime, number, table)
        self.connections = Connections(self._runtime, number)
        self.run_times = RunTimes()
        self.calls: OrderedDict[Call, None] = OrderedDict()
        # Held only for steps that never yield or wait, so greenlets never contend for it.
        self._mutex = native.RLock()
        self._dice = Dice()
        self._listeners: dict[Any, Callable[[], None] | None] = {}
        self._idle_at_tick: set[tuple[int, int]] = set()
        self._last_tick = 0.0
        self.closed = False

    def enter(self, call: Call, max_waiting: int | None, *, again: bool = False) -> None:
        """Send or refuse `call`, or put it in line: first, if it was turned away unstarted."""
        with self._mutex:
            if self.closed:
                raise self._stopped()
            calls = self.calls
            if not calls and not self._table.anyone_waiting() and self._send(call):
                return
            calls[call] = None
            if again:
                calls.move_to_end(call, last=False)
            if again or len(calls) == 1:
                # Published before looking again, so that a worker freed just now sees it.
                self._publish()
            if max_waiting == 0:
                # Nobody ever waits, so the slow timer never runs.
                self._tick()
            self._advance()
            if call not in calls:
                return
            if not again and max_waiting is not None and len(calls) > max_waiting:
                self._refuse(call, self.busy(f"max_waiting is {max_waiting}, and it is reached"))
                self._publish()
            elif call.sleeper.hub not in self._listeners:
                self._listen(call)

    def leave(self, call: Call) -> None:
        """After this, nobody will send `call`. It may have been sent already."""
        with self._mutex:
            if call in self.calls:
                del self.calls[call]
                self._advance()

    def advance(self) -> None:
        with self._mutex:
            self._advance()

    def busy(self, reason: str) -> PoolBusy:
        remedy = "If this is common, add workers; `gsyncinvoke status` shows what they are doing."
        if not self._table.has_live_worker():
            remedy = "It has no live worker just now; the server's error log says why."
        with self._mutex:
            if not self.closed:
                self._table.refused[self._seat.index] += 1
        return PoolBusy(
            f"Pool {self._name!r} is busy: {reason}. The call never started, so it is safe to "
            f"retry. {remedy}"
        )

    def _advance(self) -> None:
        if self.closed:
            return
        table, calls, seat = self._table, self.calls, self._seat
        backlog = len(calls) > 1
        while table.find_free() >= 0:
            call = next(iter(calls), None)
            self._publish()
            first = table.first_in_line()
            if first >= 0 and first != seat.index:
                if call is None or table.oldest[first] < call.arrival - _TIE:
                    seat.ring(first)
                    return
                backlog = True
            if call is None:
                return
            left = call.deadline - monotonic()
            if left <= 0:
                self._refuse(call, self.no_worker(call))
            elif not call.waits_free and self._is_shed(call, left, backlog):
                reason = f"the {left:.3f} s left after waiting are too few for {call.action!r}"
                self._refuse(call, self.busy(reason))
            elif self._send(call):
                del calls[call]
                call.sleeper.wake(call.connection)
            else:
                break
        self._publish()

    def no_worker(self, call: Call) -> PoolBusy:
        return self.busy(f"no worker was free in {call.deadline - call.arrival:.3g} s")

    def _is_shed(self, call: Call, left: float, backlog: bool) -> bool:
        return self.run_times.is_hopeless(call.action, call.budget, left) and (
            backlog or any(seat != self._seat.index for seat in self._table.waiting_seats())
        )

    def _refuse(self, call: Call, error: Exception) -> None:
        del self.calls[call]
        call.refusal = error
        call.sleeper.wake(None)

    def _publish(self) -> None:
        calls = self.calls
        self._seat.publish(len(calls), next(iter(calls)).arrival if calls else 0.0)

    def _send(self, call: Call) -> bool:
        """False if no row is free. Otherwise the call has a connection or a refusal."""
        table = self._table
        while claim := table.claim(self._dice.roll(table.size[0])):
            row, ticket = claim
            deadline = monotonic() + call.budget if call.waits_free else call.deadline
            if call.payload[1] > frames.INLINE_LIMIT:
                table.writing_until[row] = monotonic() + call.payload[1] / _SLOWEST_COPY
            connection = None
            try:
                connection = self.connections.take(row, table.pid[row])
                connection.send(
                    connection.pack(
                        frames.CALL, self._seat.index, ticket, deadline, call.arrival, call.payload
                    )
                )
            except BaseException as error:
                if connection is not None:
                    self.connections.drop(connection)
                if isinstance(error, (ConnectionError, BlockingIOError)):
                    # The worker has gone. The claim stays, and keeps others off its row.
                    continue
                if not isinstance(error, OSError):
                    # An interrupt, perhaps just after the send: the call must not go out again.
                    self.calls.pop(call, None)
                    raise
                table.revoke(row)
                call.refusal = unreachable(self._name, self._runtime.path, error)
                return True
            call.ticket, call.deadline, call.connection = ticket, deadline, connection
            return True
        return False

    def _listen(self, call: Call) -> None:
        hub = call.sleeper.hub

        def listener(is_tick: bool) -> bool:
            with self._mutex:
                self._seat.silence()
                if self.calls:
                    self._tick()
                self._advance()
                if self.closed or (is_tick and not self.calls):
                    self._listeners.pop(hub, None)
                    if self.closed and not self._listeners:
                        self._seat.close()
                    return False
                return True

        self._listeners[hub] = call.sleeper.listen(self._seat.bell.fileno(), _TICK, listener)

    def _tick(self) -> None:
        """Recover from processes that died or froze at a bad moment."""
        table, now = self._table, monotonic()
        if now - self._last_tick < _TICK * 0.9:
            return
        self._last_tick = now
        idle = table.idle_tickets()
        for row, _ in idle & self._idle_at_tick:
            # Idle for a whole tick while we waited: a claimant or the first in line has stalled.
            if table.writing_until[row] < now:
                table.revoke(row)
                for seat in table.waiting_seats():
                    table.waiting[seat] = 0
                    self._seat.ring(seat)
        self._idle_at_tick = idle
        try:
            if not self._runtime.is_supervised():
                self._runtime.read_manifest()
                if self._binding.revive is None:
                    self._refuse_all(self._stopped)
                else:
                    self._binding.revive()
        except FileNotFoundError as error:
            missing = error
            self._refuse_all(lambda: unreachable(self._name, self._runtime.path, missing))
        except OSError:
            pass  # Out of descriptors or processes. The next tick tries again.

    def _refuse_all(self, make_error: Callable[[], Exception]) -> None:
        for call in list(self.calls):
            self._refuse(call, make_error())

    def _stopped(self) -> PoolUnavailable:
        return PoolUnavailable(f"Pool {self._name!r} has stopped. Start its server again.")

    def close(self) -> None:
        with self._mutex:
            self._refuse_all(self._stopped)
            self._publish()
            self.closed = True
            self.connections.close(in_use_too=False)
            if stop := self._listeners.get(hub := native.current_hub()):
                stop()
                del self._listeners[hub]
            if self._listeners:
                # Other threads are watching the bell. The last of them closes it.
                self._seat.ring(self._seat.index)
            else:
                self._seat.close()

    def disown(self) -> None:
        """In a forked child, whose copies of the parent's calls must not be sent or answered."""
        self._mutex = native.RLock()
        self.closed = True
        while self.calls:
            self.calls.popitem()[0].refusal = self._stopped()
        self.connections.close(in_use_too=True)
        while self._listeners:
            if stop := self._listeners.popitem()[1]:
                stop()
        self._seat.close()
