"""Finding and killing whatever a process has started. That process must lead its own session."""

import contextlib
import os
import signal
import sys
import time

import psutil

# Each round finds what was forked during the last.
_ROUNDS = 10
# The kernel dates processes to a hundredth of a second.
_CLOCK_TICK = 0.02


def relatives(pid: int) -> set[psutil.Process]:
    """Its descendants, and the orphans that are still in its session."""
    found = _session(pid)
    for ancestor in [pid, *(member.pid for member in found if _is_orphan(member, pid))]:
        with contextlib.suppress(psutil.Error):
            found.update(psutil.Process(ancestor).children(recursive=True))
    return found


def relatives_since(pid: int, moment: float) -> set[psutil.Process]:
    """Those that were started after a reading of the monotonic clock."""
    since = _process_clock() - (time.monotonic() - moment) - _CLOCK_TICK
    young = set()
    for relative in relatives(pid):
        with contextlib.suppress(psutil.Error):
            if relative.create_time() >= since:
                young.add(relative)
    return young


def kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def kill_with_relatives(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGSTOP)
    kill(relatives(pid))
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def kill_session(pid: int) -> None:
    """Kill what a dead process has left in its session."""
    killed: set[psutil.Process] = set()
    for _ in range(_ROUNDS):
        if not (left := _session(pid) - killed):
            return
        kill(left)
        killed |= left


def _process_clock() -> float:
    """Now, as `create_time` counts. On Linux that is up to a second behind the wall clock."""
    if sys.platform == "linux":
        return psutil.boot_time() + time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.time()


def _session(leader: int) -> set[psutil.Process]:
    members = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid != leader and os.getsid(pid) == leader:
                members.add(psutil.Process(pid))
    return members


def _is_orphan(member: psutil.Process, leader: int) -> bool:
    try:
        return os.getsid(member.ppid()) != leader
    except (OSError, psutil.Error):
        return False
