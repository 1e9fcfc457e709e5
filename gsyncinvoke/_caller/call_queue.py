"""Getting a call to a worker: at once if one is free, otherwise in order of arrival.

Whoever finds a free slot sends the oldest waiting call on its caller's behalf. Claiming and
sending never yield, so a cancelled caller's call is either still in the queue or already sent.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from .._core import context
from .._core.errors import InvokeError, PoolBusy, PoolUnavailable
from .._os import native
from .._protocol import codec, slots
from .._protocol.frames import INLINE_LIMIT
from .._protocol.runtime import Runtime, drain
from .._protocol.table import Table
from .batch import Batch
from .call import Call
from .caller_entry import CallerEntry
from .connections import Connections, unreachable
from .sender import Sender
from .shedding import RunTimes
from .waiters import Listening

# The slow timer, which runs only while callers wait.
_TICK_INTERVAL = 0.1
# Arrivals this close count as simultaneous, which saves waking another process for each call.
_TIE = 0.001


class CallQueue:
    """One process's calls that wait for any worker of one pool."""

    def __init__(self, binding: context.Binding, name: str, number: int, table: Table) -> None:
        self._binding = binding
        self._name = name
        self._runtime = Runtime(binding.directory)
        self.table = table
        self.directory = binding.directory
        self.entry = CallerEntry(self._runtime, number, table)
        self.connections = Connections(self._runtime, number, table)
        self.sender = Sender(table, self.entry, self.connections, binding.directory)
        self.run_times = RunTimes()
        self.calls: OrderedDict[Call, None] = OrderedDict()
        # Held only for steps that never yield or wait, so greenlets never contend for it.
        self.mutex = native.RLock()
        # By event loop: what watches the wakeup socket and runs the slow timer there.
        self._listening: dict[Any, Listening] = {}
        self._idle_at_tick: set[tuple[int, int]] = set()
        self._last_tick = 0.0
        self.is_closed = False

    def enter(self, call: Call, max_waiting: int | None, *, again: bool = False) -> None:
        """Send or refuse `call`, or queue it: first, if it was turned away unstarted."""
        with self.mutex:
            if self.is_closed:
                return call.refused(self.stopped())
            calls = self.calls
            is_first = not (calls or call.batching) and self.table.first_waiting() < 0
            if is_first and self.sender.send(call):
                return
            calls[call] = None
            if again:
                calls.move_to_end(call, last=False)
            self._admit((call,), None if again else max_waiting, again or len(calls) == 1)
            if call in calls:
                if call.payload[1] > INLINE_LIMIT:
                    call.payload = codec.copy_pieces(call.payload)
                self._listen_for(call)

    def enter_together(self, calls: list[Call], max_waiting: int | None) -> None:
        """For calls of the running event loop that are to form one batch."""
        with self.mutex:
            self.calls.update(dict.fromkeys(calls))
            if self.is_closed:
                return self._refuse_all(self.stopped)
            self._admit(calls, max_waiting, True)
            for call in calls:
                self._listen_for(call)

    def _listen_for(self, call: Call) -> None:
        """In the caller's own thread: have its loop notice free slots."""
        if call.waiter.loop not in self._listening and call in self.calls:
            self._listen(call)

    def _admit(self, new: Sequence[Call], max_waiting: int | None, has_new_first: bool) -> None:
        if has_new_first:
            # Published before looking again, so that a worker freed just now sees it.
            self._publish()
        if max_waiting == 0:
            # Nobody ever waits, so the slow timer never runs.
            self._tick()
        self._advance()
        if max_waiting is not None and len(self.calls) > max_waiting:
            for call in reversed(new):
                if call in self.calls and len(self.calls) > max_waiting:
                    reason = f"max_waiting is {max_waiting}, and it is reached"
                    self._refuse(call, self.busy(reason))
            self._publish()

    def leave(self, call: Call) -> None:
        """After this, nobody will send `call`. It may have been sent already."""
        with self.mutex:
            if call in self.calls:
                del self.calls[call]
                self._advance()

    def advance(self) -> None:
        with self.mutex:
            self._advance()

    def busy(self, reason: str) -> PoolBusy:
        remedy = "If this is common, add workers; `gsyncinvoke status` shows what they are doing."
        if not self.table.has_live_worker():
            remedy = "It has no live worker just now; the server's error log says why."
        with self.mutex:
            if not self.is_closed:
                slots.count_refusal(self.table, self.entry.index)
        return PoolBusy(
            f"Pool {self._name!r} is busy: {reason}. The call never started, so it is safe to "
            f"retry. {remedy}"
        )

    def no_worker(self, call: Call) -> PoolBusy:
        return self.busy(f"no worker was free in {call.deadline - call.arrival:.3g} s")

    def stopped(self) -> PoolUnavailable:
        return PoolUnavailable(f"Pool {self._name!r} has stopped. Start its server again.")

    def find_outage(self) -> PoolUnavailable | None:
        """For callers that wait. Launches a supervisor, if the generation has lost its own."""
        try:
            if self._binding.successor is not None and self._binding.successor() is not None:
                return self.stopped()
            if not self._runtime.is_supervised():
                self._runtime.read_manifest()
                if self._binding.revive is None:
                    return self.stopped()
                self._binding.revive()
        except FileNotFoundError as error:
            return unreachable(self._name, self.directory, error)
        except OSError:
            pass  # Out of descriptors or processes. The next look tries again.
        return None

    def _advance(self) -> None:
        if self.is_closed:
            return
        table, calls, entry = self.table, self.calls, self.entry
        backlog = len(calls) > 1
        while slots.find_free(table) >= 0:
            call = self._publish()
            first = table.first_waiting()
            if first >= 0 and first != entry.index:
                if call is None or table.oldest[first] < call.arrival - _TIE:
                    return entry.wake_caller(first)
                backlog = True
            if call is None:
                return
            left = call.deadline - monotonic()
            if call.waiter.is_cancelled():
                del calls[call]
            elif left <= 0:
                self._refuse(call, self.no_worker(call))
            elif not call.has_queue_timeout and self._is_shed(call, left, backlog):
                reason = f"the {left:.3f} s left after waiting are too few for {call.action!r}"
                self._refuse(call, self.busy(reason))
            elif not self._send_first(call):
                break
        self._publish()

    def _send_first(self, call: Call) -> bool:
        batch = call.batching and Batch(call, self.calls, monotonic())
        members = list(batch.members) if batch else (call,)
        try:
            if not self.sender.send(batch.carrier if batch else call):
                return False
        except BaseException:
            # An interrupt, perhaps just after the send: the call must not go out again.
            for each in members:
                self._refuse(each, InvokeError(f"Sending {call.action!r} was interrupted."))
            raise
        for each in members:
            del self.calls[each]
        if batch:
            batch.sent()
        else:
            # With a queue_timeout, the time to wake at has changed too.
            call.waiter.wake(None if call.has_queue_timeout else call.connection)
        return True

    def _is_shed(self, call: Call, left: float, backlog: bool) -> bool:
        return self.run_times.is_hopeless(call.action, call.budget, left) and (
            backlog or any(entry != self.entry.index for entry in self.table.waiting_entries())
        )

    def _refuse(self, call: Call, error: Exception) -> None:
        del self.calls[call]
        call.refused(error)
        call.waiter.wake(None)

    def _refuse_all(self, make_error: Callable[[], Exception]) -> None:
        for call in list(self.calls):
            self._refuse(call, make_error())

    def _publish(self) -> Call | None:
        """Returns the oldest waiting call."""
        first = next(iter(self.calls), None)
        oldest = 0.0 if first is None else first.arrival
        slots.publish_waiting(self.table, self.entry.index, len(self.calls), oldest)
        return first

    def _listen(self, call: Call) -> None:
        loop = call.waiter.loop

        def on_event(is_tick: bool) -> bool:
            with self.mutex:
                drain(self.entry.wakeup_socket)
                if self.calls:
                    self._tick()
                self._advance()
                if self.is_closed or (is_tick and not self.calls):
                    self._listening.pop(loop, None)
                    self._close_entry_if_unwatched()
                    return False
                return True

        self._forget_closed_loops()
        fd = self.entry.wakeup_socket.fileno()
        self._listening[loop] = call.waiter.listen(fd, _TICK_INTERVAL, on_event)

    def _tick(self) -> None:
        """Recover from processes that died or froze at a bad moment."""
        table, now = self.table, monotonic()
        if now - self._last_tick < _TICK_INTERVAL * 0.9:
            return
        self._last_tick = now
        idle = slots.idle_tickets(table)
        # Idle for a whole tick while we waited: a claimant or the first in line has stalled.
        for slot, _ in idle & self._idle_at_tick:
            self.entry.wake_worker(slot)
            if slots.find_free(table, slot, slot + 1) >= 0:
                for entry in table.waiting_entries():
                    slots.pass_over(table, entry)
                    self.entry.wake_caller(entry)
        self._idle_at_tick = idle
        if (outage := self.find_outage()) is not None:
            self._refuse_all(lambda: PoolUnavailable(*outage.args))

    def _forget_closed_loops(self) -> None:
        for loop in [loop for loop, each in self._listening.items() if each.has_ended()]:
            del self._listening[loop]

    def _close_entry_if_unwatched(self) -> None:
        self._forget_closed_loops()
        if self.is_closed and not self._listening:
            self.entry.close()

    def close(self) -> None:
        with self.mutex:
            self._refuse_all(self.stopped)
            self._publish()
            self.is_closed = True
            self.connections.close(in_use_too=False)
            if (hub := native.current_hub()) is not None and hub in self._listening:
                self._listening.pop(hub).stop()
            # Other loops may be watching the wakeup socket. The last of them closes it.
            self.entry.wake_caller(self.entry.index)
            self.entry.release()
            self._close_entry_if_unwatched()

    def disown(self) -> None:
        """In a forked child, whose copies of the parent's calls must not be sent or answered."""
        self.mutex = native.RLock()
        self.is_closed = True
        while self.calls:
            self.calls.popitem()[0].refused(self.stopped())
        self.connections.close(in_use_too=True)
        while self._listening:
            self._listening.popitem()[1].stop()
        self.entry.close()
