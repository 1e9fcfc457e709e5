"""The worker's loop: take a call, run it, and decide whether to serve on."""

import math
import os
import sys
import weakref
from time import monotonic

from .._os.control_socket import ControlSocket
from .._os.log import log
from .._os.memory import MemoryGauge
from .._protocol import frames, slots
from .._protocol.channel import Channel
from .._protocol.counters import Counters, Outcome
from .._protocol.frames import EXPIRED, FAILURE, LEAVING, STALE, Frame
from .._protocol.table import Table
from .alarm import Alarm
from .call_handler import CallHandler
from .config import WorkerConfig
from .intake import Intake
from .lifecycle import DriverLifecycle, Loaded, load
from .listener import Listener

# How often a worker gives back the memory of large messages, while it holds any.
_TIDY_INTERVAL = 1.0
_LONGEST_SLEEP = 3600.0


def serve(config: WorkerConfig, control: ControlSocket, loaded: Loaded | None = None) -> None:
    _Worker(config, control, loaded or load(config)).run()


class _Worker:
    """The main loop of a worker process."""

    def __init__(self, config: WorkerConfig, control: ControlSocket, loaded: Loaded) -> None:
        self._config = config
        self._control = control
        self._slot = config.slot
        self._settings = config.settings
        self._label = config.label(os.getpid())
        self._memory = MemoryGauge(config.settings.max_memory or 0, private=config.settings.preload)
        self._table = Table(config.runtime.table(config.number))
        self._cells = slots.WorkerSlot(self._table, config.slot)
        self._cells.set_pid(os.getpid())
        self._counters = Counters(self._table, config.slot)
        self._alarm = Alarm(
            config.settings.kill_after,
            lambda deadline: self._cells.move_due(deadline + config.settings.kill_after),
        )
        config.log_file.install()
        config.log_file.adopt_root()
        self._lifecycle = DriverLifecycle(config, loaded, self._cells, self._alarm)
        config.runtime.write_batching(config.number, config.slot, self._lifecycle.runner.batching)
        self._handler = CallHandler(self._alarm, self._counters, config.settings)
        self._listener = Listener(config.runtime, config.number, config.slot, control.fd)
        self._intake = Intake(self._table, config.slot, self._cells, self._listener)
        self._captures_output = config.log_file.target.capture_output
        self._has_limits = bool(config.max_calls or config.settings.max_memory)
        self._calls_left = config.max_calls or sys.maxsize
        self._reason_to_leave: str | None = None
        self._tidy_at = math.inf
        self._is_fork = False
        self._modules_reported = 0
        # Weak, or the user's modules would outlive the exit's last chance to close their files.
        disown = weakref.WeakMethod(self._disown)
        os.register_at_fork(after_in_child=lambda: (method := disown()) and method())

    def run(self) -> None:
        retire, slot, take = self._table.retire, self._slot, self._intake.take
        self._report_files()
        self._intake.free()
        self._control.send("ready")
        while not retire[slot] and self._reason_to_leave is None:
            if (seconds := self._tidy_at - monotonic()) <= 0:
                self._tidy()
            elif call := take(seconds if seconds < _LONGEST_SLEEP else _LONGEST_SLEEP):
                self._answer(*call)
        self._control.send("leaving", self._reason_to_leave)
        for buffer in self._listener.buffers():
            buffer.release()
        self._listener.close()
        if self._lifecycle.has_driver:
            self._lifecycle.stop()
        self._lifecycle.exit_if_work_remains()

    def _answer(self, channel: Channel, frame: Frame) -> None:
        alarm, retire, slot = self._alarm, self._table.retire, self._slot
        _, _, entry, ticket, deadline, arrival, _, _, action, _ = frame
        began = monotonic()
        if retire[slot]:
            # The supervisor may be about to kill this worker, and must not hit a call.
            return self._intake.turn_away(channel, frame, STALE)
        if began >= deadline or (self._settings.cancel_abandoned and channel.is_closed_by_peer()):
            self._intake.free()
            return self._intake.turn_away(channel, frame, EXPIRED)
        self._cells.begin(ticket, began, deadline + self._settings.kill_after)
        self._counters.begin_call(action)
        if self._captures_output:
            self._config.log_file.follow()
        alarm.set(deadline)
        waited = began - arrival
        kind, body, size = self._handler.run(self._lifecycle.runner, channel, frame, waited)
        if self._is_fork:
            os._exit(0)
        alarm.clear()
        ran = monotonic() - began
        if self._handler.batch_kinds:
            self._counters.end_batch(
                [_outcome(alarm, each) for each in self._handler.batch_kinds], ran
            )
        else:
            is_ok = kind != FAILURE and not alarm.timed_out
            self._counters.end_call("ok" if is_ok else _outcome(alarm, kind), ran)
        self._counters.record_times(waited, ran)
        if self._tidy_at == math.inf:
            self._tidy_at = began + ran + _TIDY_INTERVAL
        if self._has_limits or alarm.timed_out:
            self._reason_to_leave = self._find_reason_to_leave()
        is_leaving = self._reason_to_leave is not None or retire[slot]
        reply = frames.reply_header(kind, LEAVING if is_leaving else 0, ticket, ran, size)
        if self._handler.is_unheard:
            self._listener.drop(channel)
        elif is_leaving or alarm.timed_out or self._lifecycle.runner.needs_rebuild:
            self._listener.send(channel, reply + body)
        else:
            return self._intake.free((channel, reply + body), entry)
        if alarm.timed_out:
            log.warning("%s: %r timed out after %.3f s", self._label, self._handler.action, ran)
        self._recover(began, bool(is_leaving))

    def _find_reason_to_leave(self) -> str | None:
        settings, alarm = self._settings, self._alarm
        self._calls_left -= 1
        if alarm.timed_out:
            if alarm.broke_an_import:
                return "a timeout interrupted an import"
            if alarm.was_interrupted and settings.after_timeout == "restart":
                return "after_timeout is 'restart'"
        if not self._calls_left:
            return "max_calls is reached"
        if settings.max_memory and self._memory.read() > settings.max_memory:
            # Mapped messages count as resident, but are no reason to leave.
            for buffer in self._listener.buffers():
                buffer.unmap()
            if (used := self._memory.read()) > settings.max_memory:
                return f"it holds {used} bytes, over max_memory"
        return None

    def _recover(self, began: float, is_leaving: bool) -> None:
        """After a call that did not end normally: free the slot, or leave."""
        lifecycle, resets = self._lifecycle, self._settings.after_timeout == "reset"
        if self._alarm.was_interrupted and (is_leaving or resets):
            has_killed = lifecycle.stop_interrupted(began)
            if is_leaving:
                return
            found = (
                "a process that it started was killed"
                if has_killed
                else lifecycle.find_leftover(self._listener.descriptors())
            )
            if found is not None:
                self._reason_to_leave = f"after a timeout, {found}"
                return
        elif is_leaving:
            return
        elif lifecycle.runner.needs_rebuild:
            lifecycle.stop()
        if not lifecycle.has_driver:
            lifecycle.rebuild()
        self._intake.free()

    def _tidy(self) -> None:
        self._report_files()
        if [each for each in self._listener.buffers() if each.release_if_unused()]:
            _trim_heap()
        self._tidy_at = monotonic() + _TIDY_INTERVAL if self._listener.buffers() else math.inf

    def _report_files(self) -> None:
        if self._config.watch and self._modules_reported != len(sys.modules):
            self._modules_reported = len(sys.modules)
            self._control.send_source_files()

    def _disown(self) -> None:
        """In a process that the user's code has forked, which must never answer a caller."""
        self._is_fork = True
        self._listener.close()


def _outcome(alarm: Alarm, kind: int) -> Outcome:
    return "timeout" if alarm.timed_out else "error" if kind == FAILURE else "ok"


def _trim_heap() -> None:
    """glibc keeps freed memory until it is asked."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
