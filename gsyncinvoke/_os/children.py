"""Forking children, waiting for what happens to them, and starting them again when they die."""

import _socket
import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from select import POLLIN
from typing import NamedTuple

from .._core.own_code import PACKAGE
from .._core.text import describe_exit
from . import child_main, native, process_tree
from .control_socket import ControlSocket, Inbox
from .log import log

# Seconds. On a busy machine, a child may be slow to write its stack and pause in the middle.
_LONGEST_STACK = 1.0
# A stack ends with the main thread's first frame, unless it is in a greenlet or 100 frames deep.
_FIRST_FRAME = 'File "<string>", line 1 in <module>'

# The reasons for a kill.
FROZEN = "is stopped by a signal"
OVERSTAYED = "has not stopped in time"

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
# A process that did start may have been killed from outside, and is wanted back sooner.
_LONGEST_PAUSE_IF_STARTED = 1.0
_SHORTEST_GOOD_LIFE = 1.0
_SIGNAL_INTERVAL = 0.5
_SIGNAL_INTERVAL_WHILE_STARTING = 0.02


class Forker(NamedTuple):
    """A way to make one process."""

    title: str
    # Gets the child's ends of its control socket and parent-death pipe, and returns its pid.
    run: Callable[[int, int], int]


class Child:
    """One forked process, as its parent sees it."""

    def __init__(
        self, pid: int, control: int = -1, parent_death_pipe: int = -1, title: str = ""
    ) -> None:
        self.title = title
        self.pid = pid
        self.control = control
        self.parent_death_pipe = parent_death_pipe
        self.inbox = Inbox()
        self.born = time.monotonic()
        self.exit_code: int | None = None
        self.frozen_since: float | None = None
        self.killed = False
        self._stack_by = math.inf

    def signal(self, number: int) -> None:
        if self.exit_code is None:
            os.kill(self.pid, number)

    def nudge(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self.control, b"!")

    def ask_for_stack(self, now: float) -> None:
        self.inbox.take_trace()
        self.signal(child_main.DUMP_SIGNAL)
        self._stack_by = now + _LONGEST_STACK

    def has_given_stack(self, now: float) -> bool:
        """Asks for it the first time. True also once it is not worth waiting any longer."""
        if not self.was_asked_for_stack:
            self.ask_for_stack(now)
        return now >= self.stack_by

    @property
    def was_asked_for_stack(self) -> bool:
        return self._stack_by != math.inf

    @property
    def stack_by(self) -> float:
        """Until when the stack that was asked for is worth waiting for."""
        if self.frozen_since is not None or self.inbox.trace_has(_FIRST_FRAME):
            return -math.inf
        return self._stack_by

    def kill(self) -> None:
        if self.exit_code is None and not self.killed:
            self.killed = True
            process_tree.kill_with_relatives(self.pid)

    def describe_failed_start(self) -> tuple[str, str]:
        """How it ended, and its `crash_output`."""
        raised = "failed" in self.inbox.messages
        how = "could not start" if raised else f"{describe_exit(self.exit_code)} at its start"
        return how, self.crash_output()

    def crash_output(self) -> str:
        """Its traceback or faulthandler's trace, for the end of a log record."""
        lines = self.inbox.take_trace().splitlines()
        ours = (f'File "{PACKAGE}', _FIRST_FRAME)
        trace = "\n".join(line for line in lines if not line.strip().startswith(ours))
        return "".join(f"\n{part}" for part in (self.inbox.messages.get("failed"), trace) if part)


class Children:
    """All of this process's children. It owns SIGCHLD and the signal wakeup descriptor."""

    def __init__(self, log_fd: int) -> None:
        self._log_fd = log_fd
        #: Gets the source files that a child has reported, and that child's age.
        self.on_files: Callable[[list[str], float], None] = lambda *_: None
        self._by_pid: dict[int, Child] = {}
        self._by_control: dict[int, Child] = {}
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._poller = native.poll()
        self._poller.register(self._woken, POLLIN)

    def forker(
        self, title: str, main: Callable[[ControlSocket], None], *, dies_with_parent: bool = True
    ) -> Forker:
        """A child that does not die with this process sees its control socket close instead."""

        def run(control: int, parent_death_pipe: int) -> int:
            with child_main.signals_blocked():
                if (pid := os.fork()) == 0:
                    ends = ControlSocket(control, parent_death_pipe if dies_with_parent else -1)
                    keep = (ends.fd, ends.parent_death_pipe, self._log_fd)
                    child_main.run_child(
                        title, main, ends, lambda: child_main.release_inherited(keep)
                    )
            return pid

        return Forker(title, run)

    def start(self, forker: Forker) -> Child:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            control, their_control = (sock.detach() for sock in _socket.socketpair())
            ours.callback(os.close, control)
            theirs.callback(os.close, their_control)
            their_pipe, parent_death_pipe = os.pipe()
            ours.callback(os.close, parent_death_pipe)
            theirs.callback(os.close, their_pipe)
            child = Child(
                forker.run(their_control, their_pipe), control, parent_death_pipe, forker.title
            )
            ours.pop_all()
        os.set_blocking(control, False)
        self._by_control[control] = self.adopt(child)
        self._poller.register(control, POLLIN)
        return child

    def adopt(self, child: Child) -> Child:
        self._by_pid[child.pid] = child
        return child

    def any_left(self) -> bool:
        return bool(self._by_pid)

    def also_wait_for(self, fd: int, wanted: bool) -> None:
        if wanted:
            self._poller.register(fd, POLLIN)
        else:
            self._poller.unregister(fd)

    def wait(self, seconds: float) -> None:
        signalled = False
        for fd, _ in self._poller.poll(native.poll_ms(seconds)):
            if fd == self._woken:
                os.read(fd, 4096)
                signalled = True
            elif fd in self._by_control:
                self._read(self._by_control[fd])
        if signalled:
            self._reap()

    def disown(self) -> None:
        """In the standby, which must hold no child's parent-death pipe."""
        signal.set_wakeup_fd(-1)
        for child in self._by_pid.values():
            _close(child)
        os.close(self._woken)
        os.close(self._wake)

    def _read(self, child: Child) -> None:
        with contextlib.suppress(BlockingIOError):
            with contextlib.suppress(ConnectionError):
                while data := os.read(child.control, 2**16):
                    child.inbox.feed(data)
            self._forget_control(child)
        if files := child.inbox.messages.pop("files", None):
            self.on_files(files, time.monotonic() - child.born)

    def _forget_control(self, child: Child) -> None:
        if self._by_control.pop(child.control, None):
            self._poller.unregister(child.control)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (event := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = event
                if (child := self._by_pid.get(pid)) is None:
                    continue
                if os.WIFCONTINUED(status):
                    child.frozen_since = None
                elif os.WIFSTOPPED(status):
                    child.frozen_since = time.monotonic()
                else:
                    self._record_exit(child, os.waitstatus_to_exitcode(status))

    def _record_exit(self, child: Child, exit_code: int) -> None:
        del self._by_pid[child.pid]
        child.exit_code = exit_code
        if child.control in self._by_control:
            self._read(child)
            self._forget_control(child)
        _close(child)
        process_tree.kill_session(child.pid)


def _close(child: Child) -> None:
    for fd in (child.control, child.parent_death_pipe):
        if fd >= 0:
            os.close(fd)
    child.control = child.parent_death_pipe = -1


class Backoff:
    """Spaces out the starts of a process that keeps dying before it does any work."""

    def __init__(self) -> None:
        self._pause = 0.0

    def after_death(self, *, started: bool, worked: bool, lived: float) -> float:
        """Seconds until the next start."""
        if started and (worked or lived > _SHORTEST_GOOD_LIFE):
            self._pause = 0.0
        else:
            longest = _LONGEST_PAUSE_IF_STARTED if started else _LONGEST_PAUSE
            self._pause = min(max(self._pause * 2, _FIRST_PAUSE), longest)
        return self._pause


class SupervisedChild:
    """Holds one process at a time: starts it, stops it, kills it, and delays the next start.

    The owner calls `collect` and `enforce` after each `Children.wait`. The process sends "ready"
    on its control socket once it has started and has set its signal handlers.
    """

    def __init__(self, children: Children, longest_freeze: float = math.inf) -> None:
        self._children = children
        self._backoff = Backoff()
        self._stop_signal: int | None = None
        self._stop_by = math.inf
        #: A process that a signal has stopped for this many seconds is killed.
        self.longest_freeze = longest_freeze
        #: The earliest time for the next start.
        self.not_before = 0.0
        self.process: Child | None = None

    @property
    def is_ready(self) -> bool:
        return self.process is not None and "ready" in self.process.inbox.messages

    def start(
        self,
        title: str,
        main: Callable[[ControlSocket], None],
        now: float,
        *,
        dies_with_parent: bool = True,
    ) -> Child:
        """Fork a process that runs `main`. An OSError counts as a failed start."""
        forker = self._children.forker(title, main, dies_with_parent=dies_with_parent)
        return self.start_with(forker, now)

    def start_with(self, forker: Forker, now: float) -> Child:
        self._stop_signal, self._stop_by = None, math.inf
        try:
            self.process = self._children.start(forker)
        except OSError:
            self.not_before = now + self._backoff.after_death(started=False, worked=False, lived=0)
            raise
        return self.process

    def stop(self, by: float = math.inf, signal_number: int | None = None) -> None:
        """Have `enforce` send that signal until the process ends, and kill it at the time `by`."""
        self._stop_by = min(self._stop_by, by)
        self._stop_signal = signal_number

    def collect(
        self, now: float, *, started: bool | None = None, worked: bool = False
    ) -> Child | None:
        """Return the process if it has ended, once, and set `not_before`."""
        if (process := self.process) is None or process.exit_code is None:
            return None
        self.not_before = now + self._backoff.after_death(
            started=self.is_ready if started is None else started,
            worked=worked,
            lived=now - process.born,
        )
        self.process = None
        return process

    def enforce(self, now: float, kill: Callable[[str], None] | None = None) -> float:
        """Signal or kill the process as is due, and return when to call this again.

        `kill` replaces the plain logged kill. It gets the reason.
        """
        if (process := self.process) is None or process.killed:
            return math.inf
        thaw_by = (process.frozen_since or math.inf) + self.longest_freeze
        if now >= (kill_at := min(thaw_by, self._stop_by)):
            reason = FROZEN if now >= thaw_by else OVERSTAYED
            if kill is None:
                log.error("%r (pid %d) %s; killing it", process.title, process.pid, reason)
                process.kill()
            else:
                kill(reason)
            return math.inf
        if self._stop_signal is None:
            return kill_at
        # Repeated, because a process that has just been forked has no handler for it yet.
        process.signal(self._stop_signal)
        interval = _SIGNAL_INTERVAL if self.is_ready else _SIGNAL_INTERVAL_WHILE_STARTING
        return min(kill_at, now + interval)

    def reset_backoff(self) -> None:
        """For when the code has changed, so that the last failure says nothing of the next."""
        self._backoff, self.not_before = Backoff(), 0.0
