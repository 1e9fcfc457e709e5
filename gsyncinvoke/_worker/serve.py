"""The worker's loop: take a call, run it, and decide whether to serve on."""

import gc
import os
import resource
import sys
import weakref
from time import monotonic

import psutil

from .._core.errors import ConfigError
from .._os.control_socket import ControlSocket
from .._os.log import log
from .._protocol import slots
from .._protocol.counters import CallOutcome, Counters
from .._protocol.files import received_files
from .._protocol.frames import (
    EXPIRED,
    FAILURE,
    LEAVING,
    STALE,
    reply_header,
)
from .._protocol.table import Table
from .alarm import Alarm
from .call_handler import NO_DEBUGGER, CallHandler
from .config import WorkerConfig
from .intake import Intake
from .lifecycle import DriverLifecycle, Loaded, load

# How often a worker gives back the memory of large messages, while it holds any.
_TIDY_INTERVAL = 1.0
_LONGEST_SLEEP = 3600.0


def serve(config: WorkerConfig, control: ControlSocket, loaded: Loaded | None = None) -> None:
    if "PYTHONBREAKPOINT" not in os.environ:
        sys.breakpointhook = _refuse_breakpoint
    _ServingLoop(config, control, loaded or load(config)).run()


class _ServingLoop:
    """The main loop of a worker process."""

    def __init__(self, config: WorkerConfig, control: ControlSocket, loaded: Loaded) -> None:
        self._config = config
        self._control = control
        self._slot = config.slot
        self._settings = config.settings
        self._label = config.label(os.getpid())
        self._memory = _MemoryGauge(
            config.settings.max_memory or 0, private=config.settings.preload
        )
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
        config.runtime.write_batching(config.number, config.slot, self._lifecycle.hosted.batching)
        self._intake = Intake(config, self._table, self._cells, control.fd)
        self._handler = CallHandler(self._alarm, self._counters, self._intake, config)
        self._has_limits = bool(config.max_calls or config.settings.max_memory)
        self._calls_left = config.max_calls or sys.maxsize
        self._reason_to_leave: str | None = None
        self._is_fork = False
        self._modules_reported = 0
        # Weak, or the user's modules would outlive the exit's last chance to close their files.
        disown = weakref.WeakMethod(self._disown)
        os.register_at_fork(after_in_child=lambda: (method := disown()) and method())

    def run(self) -> None:
        self._report_files()
        self._intake.free()
        self._control.send("ready")
        self._serve()
        self._control.send("leaving", self._reason_to_leave)
        for buffer in self._intake.buffers():
            buffer.release()
        self._intake.close()
        if self._lifecycle.has_driver:
            self._lifecycle.stop()
        self._lifecycle.exit_if_work_remains()

    def _serve(self) -> None:
        """Every call passes here, so what it needs is in locals."""
        intake, alarm, handler, counters = self._intake, self._alarm, self._handler, self._counters
        retire, slot, lifecycle = self._table.retire, self._slot, self._lifecycle
        kill_after, watches_caller = self._settings.kill_after, self._settings.cancel_abandoned
        captures_output = self._config.log_file.target.capture_output
        now, tidy_at, longest_wait = 0.0, 0.0, _LONGEST_SLEEP
        while not retire[slot] and self._reason_to_leave is None:
            if now > tidy_at:
                longest_wait = _LONGEST_SLEEP if self._tidy() else _TIDY_INTERVAL
                tidy_at = now + _TIDY_INTERVAL
            call = intake.take(longest_wait)
            began = now = monotonic()
            if call is None:
                continue
            channel, (_, _, _, ticket, entry, deadline, arrival, action) = call
            if retire[slot]:
                # The supervisor may be about to kill this worker, and must not hit a call.
                intake.turn_away(channel, ticket, STALE)
                continue
            if began >= deadline or (watches_caller and channel.is_closed_by_peer()):
                intake.free()
                intake.turn_away(channel, ticket, EXPIRED)
                continue
            self._cells.begin(ticket, began, deadline + kill_after)
            counters.begin_call(action)
            if captures_output:
                self._config.log_file.follow()
            alarm.set(deadline)
            kind, body, size = handler.run(
                lifecycle.hosted, channel, ticket, action, began - arrival
            )
            if self._is_fork:
                os._exit(0)
            alarm.clear()
            ran, longest_wait = monotonic() - began, _TIDY_INTERVAL
            if kind == FAILURE or alarm.timed_out or handler.batch_kinds:
                self._count_other_ending(kind, ran)
            else:
                counters.end_call("ok", ran)
            counters.record_times(began - arrival, ran)
            if (
                self._has_limits
                or alarm.timed_out
                or retire[slot]
                or lifecycle.hosted.needs_rebuild
            ):
                self._reason_to_leave = self._find_reason_to_leave()
                flags = LEAVING if self._reason_to_leave is not None or retire[slot] else 0
                if flags or alarm.timed_out or lifecycle.hosted.needs_rebuild:
                    intake.send(channel, reply_header(size, kind, ticket, flags, ran) + body)
                    self._recover(action, began, is_leaving=bool(flags))
                    continue
            intake.free(channel, reply_header(size, kind, ticket, 0, ran) + body, entry)

    def _count_other_ending(self, kind: int, ran: float) -> None:
        kinds, self._handler.batch_kinds = self._handler.batch_kinds or [kind], ()
        self._counters.end_batch([_outcome(self._alarm, each) for each in kinds], ran)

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
            for buffer in self._intake.buffers():
                buffer.unmap()
            if (used := self._memory.read()) > settings.max_memory:
                return f"it holds {used} bytes, over max_memory"
        return None

    def _recover(self, action: bytes, began: float, *, is_leaving: bool) -> None:
        """After a call that did not end normally: free the slot, or leave."""
        if self._alarm.timed_out:
            name, ran = action.decode(errors="replace"), monotonic() - began
            log.warning("%s: %r timed out after %.3f s", self._label, name, ran)
        lifecycle, resets = self._lifecycle, self._settings.after_timeout == "reset"
        if self._alarm.was_interrupted and (is_leaving or resets):
            has_killed = lifecycle.stop_interrupted(began)
            if is_leaving:
                return
            found = (
                "a process that it started was killed"
                if has_killed
                else lifecycle.find_leftover(self._intake.descriptors())
            )
            if found is not None:
                self._reason_to_leave = f"after a timeout, {found}"
                return
        elif is_leaving:
            return
        elif lifecycle.hosted.needs_rebuild:
            lifecycle.stop()
        if not lifecycle.has_driver:
            lifecycle.rebuild()
        self._intake.free()

    def _tidy(self) -> bool:
        """Give back what calls have left. Returns whether that was all."""
        self._report_files()
        if [each for each in self._intake.buffers() if each.release_if_unused()]:
            _trim_heap()
        if received_files:
            # A reference cycle may hold one, and an idle worker collects no garbage.
            received_files.clear()
            gc.collect()
        return not self._intake.buffers()

    def _report_files(self) -> None:
        if self._config.watch and self._modules_reported != len(sys.modules):
            self._modules_reported = len(sys.modules)
            self._control.send_source_files()

    def _disown(self) -> None:
        """In a process that the user's code has forked, which must never answer a caller."""
        self._is_fork = True
        self._intake.close()


class _MemoryGauge:
    """This process's resident memory, or with `private` only what it shares with no other."""

    def __init__(self, limit: int, *, private: bool) -> None:
        self._process = psutil.Process()
        self._limit = limit
        self._is_private = private
        # At the last exact reading.
        self._private = self._resident = self._faults = 0

    def read(self) -> int:
        """Bytes. A result within the limit may be too high."""
        resident: int = self._process.memory_info().rss
        if resident <= self._limit or not self._is_private:
            return resident
        # An exact reading takes milliseconds. Memory becomes private only through a page fault.
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        copied = (faults - self._faults) * resource.getpagesize()
        if (at_most := self._private + max(0, resident - self._resident) + copied) <= self._limit:
            return at_most
        self._private = self._process.memory_full_info().uss
        self._resident, self._faults = resident, faults
        return self._private


def _refuse_breakpoint(*args: object, **kwargs: object) -> None:
    raise ConfigError(NO_DEBUGGER)


def _outcome(alarm: Alarm, kind: int) -> CallOutcome:
    return "timeout" if alarm.timed_out else "error" if kind == FAILURE else "ok"


def _trim_heap() -> None:
    """glibc keeps freed memory until it is asked."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
