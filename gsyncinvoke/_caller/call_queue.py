"""Getting a call to a worker: at once if one is free, otherwise in order of arrival.

Whoever finds a free slot sends the oldest waiting call on its caller's behalf. Claiming and
sending never yield, so a cancelled caller's call is either still in the queue or already sent.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any

from .._core import context
from .._core.errors import InvokeError, PoolBusy, PoolUnavailable
from .._os import native
from .._protocol import codec, slots
from .._protocol.runtime import Runtime, drain
from .._protocol.table import Table
from .batches import Batch
from .call import Call
from .connections import stopped, unreachable
from .sender import CallSender
from .waiters import Listening

# How often to look for stalled processes. The timer runs only while callers wait.
_CHECK_INTERVAL = 0.1
# Arrivals this close count as simultaneous, which saves waking another process for each call.
_TIE = 0.001

# A call is shed if it has less time left than the upper quartile of its action's latest runs,
# times _HEADROOM, plus _SLACK. But one that has spent under _SPENT of its budget is in no backlog.
_RUNS = 16
_HEADROOM = 1.25
_SLACK = 0.005
_SPENT = 0.1
_ACTIONS = 1024


class RunTimes(dict[str, deque[float]]):
    """The latest run times of each action, as one process has seen them."""

    def __missing__(self, action: str) -> deque[float]:
        if len(self) >= _ACTIONS:
            self.clear()
        return self.setdefault(action, deque(maxlen=_RUNS))

    def is_hopeless(self, action: str, budget: float, left: float) -> bool:
        # A run longer than this call's whole budget was a different sort of call.
        runs = [run for run in sorted(self[action]) if run < budget]
        return bool(runs) and left < runs[len(runs) * 3 // 4] * _HEADROOM + _SLACK


class CallQueue:
    """One process's calls that wait for any worker of one pool."""

    def __init__(self, binding: context.Binding, name: str, number: int, table: Table) -> None:
        self._binding = binding
        self._name = name
        self._runtime = Runtime(binding.directory)
        self.table = table
        self.directory = binding.directory
        self.sender = CallSender(self._runtime, number, table)
        self.connections = self.sender.connections
        self.run_times = RunTimes()
        self.calls: OrderedDict[Call, None] = OrderedDict()
        # Held only for steps that never yield or wait, so greenlets never contend for it.
        self.mutex = native.RLock()
        self.is_closed = False
        self._entry = self.sender.entry
        # By event loop: what watches the wakeup socket and runs the timer there.
        self._listening: dict[Any, Listening] = {}
        self._idle_at_check: set[tuple[int, int]] = set()
        self._checked_at = 0.0

    def send_at_once(self, call: Call) -> bool:
        """If nobody waits and a worker is free. True: the call has been sent or refused."""
        with self.mutex:
            if self.calls or self.is_closed or self.table.find_waiting() >= 0:
                return False
            return self.sender.send(call, call.slot)

    def enter(self, call: Call) -> None:
        """Send or refuse `call`, or queue it: first, if it was turned away unstarted."""
        with self.mutex:
            calls = self.calls
            calls[call] = None
            if call.ticket:
                calls.move_to_end(call, last=False)
                self._admit((call,), None)
            else:
                self._admit((call,), call.settings.max_waiting)
            if call in calls:
                if type(call.payload) is not bytes:
                    call.payload = codec.snapshot(call.payload)
                if call.waiter.loop not in self._listening:
                    self._listen(call)

    def enter_together(self, calls: list[Call]) -> None:
        """For calls of the running event loop that are to form one batch."""
        with self.mutex:
            self.calls.update(dict.fromkeys(calls))
            self._admit(calls, calls[0].settings.max_waiting)
            if calls[0].waiter.loop not in self._listening and self.calls:
                self._listen(calls[0])

    def _admit(self, new: Sequence[Call], max_waiting: int | None) -> None:
        if self.is_closed:
            return self._refuse_all(self.stopped)
        # Published before looking again, so that a worker freed just now sees it.
        self._publish()
        if max_waiting == 0:
            # Nobody ever waits, so the timer never runs.
            self._check_for_stalls()
        self._advance()
        if max_waiting is not None:
            for call in reversed(new):
                if len(self.calls) > max_waiting and call in self.calls:
                    reason = f"max_waiting is {max_waiting}, and it is reached"
                    self._refuse(call, self.busy(reason))

    def leave(self, call: Call) -> None:
        """After this, nobody will send `call`. It may have been sent already."""
        with self.mutex:
            if call in self.calls:
                del self.calls[call]
                self._publish()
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
                slots.count_refusal(self.table, self._entry, monotonic())
        return PoolBusy(
            f"Pool {self._name!r} is busy: {reason}. The call never started, so it is safe to "
            f"retry. {remedy}"
        )

    def no_worker(self, call: Call) -> PoolBusy:
        return self.busy(f"no worker was free in {call.deadline - call.arrival:.3g} s")

    def stopped(self) -> PoolUnavailable:
        return stopped(self._name)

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
        """Give each free slot to the oldest waiting call, or wake the process that has it."""
        table, calls = self.table, self.calls
        is_backlog = len(calls) > 1
        while (slot := slots.find_free(table)) >= 0 and not self.is_closed:
            call = next(iter(calls), None)
            if (first := table.first_waiting()) != self._entry and first >= 0:
                if call is None or table.oldest[first] < call.arrival - _TIE:
                    return self.sender.wake_caller(first)
                is_backlog = True
            if call is None:
                return
            left = call.deadline - monotonic()
            if call.waiter.is_cancelled():
                del calls[call]
                self._publish()
            elif left <= 0:
                self._refuse(call, self.no_worker(call))
            elif left < call.budget * (1 - _SPENT) and self._is_shed(call, left, is_backlog):
                reason = f"the {left:.3f} s left after waiting are too few for {call.action!r}"
                self._refuse(call, self.busy(reason))
            elif not (self._send_batch(call) if call.batching else self._send_one(call, slot)):
                return

    def _send_one(self, call: Call, slot: int) -> bool:
        try:
            if not self.sender.send(call, slot):
                return False
        except BaseException:
            self._refuse_interrupted([call])
            raise
        del self.calls[call]
        self._publish()
        # With a queue_timeout, the time to wake at has changed too.
        call.waiter.wake(call.connection if call.queue_timeout is None else None)
        return True

    def _send_batch(self, first: Call) -> bool:
        batch = Batch(first, self.calls, monotonic())
        try:
            # Every batch comes this way, and they are not all to go to the first worker.
            if not self.sender.send(batch.carrier, None):
                return False
        except BaseException:
            self._refuse_interrupted(batch.members)
            raise
        for call in batch.members:
            del self.calls[call]
        self._publish()
        batch.sent()
        return True

    def _refuse_interrupted(self, calls: Iterable[Call]) -> None:
        """The interrupt may have come just after the send, so they must not go out again."""
        for call in calls:
            self._refuse(call, InvokeError(f"Sending {call.action!r} was interrupted."))

    def _is_shed(self, call: Call, left: float, is_backlog: bool) -> bool:
        return (
            call.queue_timeout is None
            and self.run_times.is_hopeless(call.action, call.budget, left)
            and (is_backlog or any(each != self._entry for each in self.table.waiting_entries()))
        )

    def _refuse(self, call: Call, error: Exception) -> None:
        del self.calls[call]
        self._publish()
        call.refused(error)
        call.waiter.wake(None)

    def _refuse_all(self, make_error: Callable[[], Exception]) -> None:
        for call in list(self.calls):
            self._refuse(call, make_error())

    def _publish(self) -> None:
        """Call it after every change. Once closed, the queue no longer owns its entry."""
        if self.is_closed:
            return
        if calls := self.calls:
            slots.publish_waiting(self.table, self._entry, len(calls), next(iter(calls)).arrival)
        else:
            slots.publish_nobody_waiting(self.table, self._entry)

    def _listen(self, call: Call) -> None:
        """In the caller's own thread: have its loop notice free slots."""
        loop = call.waiter.loop

        def on_event(is_timer: bool) -> bool:
            with self.mutex:
                drain(self.sender.wakeup_socket)
                if self.calls:
                    self._check_for_stalls()
                # This process may have been passed over.
                self._publish()
                self._advance()
                if self.is_closed or (is_timer and not self.calls):
                    self._listening.pop(loop, None)
                    self._close_sender_if_unwatched()
                    return False
                return True

        self._forget_ended_loops()
        fd = self.sender.wakeup_socket.fileno()
        self._listening[loop] = call.waiter.listen(fd, _CHECK_INTERVAL, on_event)

    def _check_for_stalls(self) -> None:
        """Recover from processes that died or froze at a bad moment."""
        table, now = self.table, monotonic()
        if now - self._checked_at < _CHECK_INTERVAL * 0.9:
            return
        self._checked_at = now
        idle = slots.idle_tickets(table)
        # Idle since the last check, while we waited: a claimant or the first in line has stalled.
        for slot, _ in idle & self._idle_at_check:
            self.sender.wake_worker(slot)
            if slots.find_free(table, slot, slot + 1) >= 0:
                for entry in table.waiting_entries():
                    slots.pass_over(table, entry)
                    self.sender.wake_caller(entry)
        self._idle_at_check = idle
        if (outage := self.find_outage()) is not None:
            self._refuse_all(lambda: PoolUnavailable(*outage.args))

    def _forget_ended_loops(self) -> None:
        for loop in [loop for loop, each in self._listening.items() if each.has_ended()]:
            del self._listening[loop]

    def _close_sender_if_unwatched(self) -> None:
        self._forget_ended_loops()
        if self.is_closed and not self._listening:
            self.sender.close()

    def close(self) -> None:
        with self.mutex:
            self._refuse_all(self.stopped)
            self.is_closed = True
            self.connections.close(in_use_too=False)
            if (hub := native.current_hub()) is not None and hub in self._listening:
                self._listening.pop(hub).stop()
            # Other loops may be watching the wakeup socket. The last of them closes it.
            self.sender.wake_caller(self._entry)
            self.sender.release_entry()
            self._close_sender_if_unwatched()

    def disown(self) -> None:
        """In a forked child, whose copies of the parent's calls must not be sent or answered."""
        self.mutex = native.RLock()
        self.is_closed = True
        while self.calls:
            self.calls.popitem()[0].refused(self.stopped())
        self.connections.close(in_use_too=True)
        while self._listening:
            self._listening.popitem()[1].stop()
        self.sender.close()
