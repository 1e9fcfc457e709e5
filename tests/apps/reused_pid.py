"""In a PID namespace: a worker crashes in a call, with the pid of an earlier worker."""

import os
import signal
import sys
import time
from pathlib import Path

import tools
from kit import sync

import gsyncinvoke


def crash_with_the_supervisor_frozen(_):
    tools.note("calls", os.getpid())
    if not tools.exists("crashed"):
        tools.note("crashed", "")
        # It cannot record this exit, so the caller finds only the earlier worker's record.
        os.kill(os.getppid(), signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGKILL)


def wait_for_a_new_worker(restarts):
    while not (
        found := [w for w in sync.worker_info() if w.is_available and w.restarts > restarts]
    ):
        time.sleep(0.005)
    return found[0]


with gsyncinvoke.serving("kit"):
    supervisor = sync.invoke().apply(lambda _: os.getppid())
    (first,) = sync.worker_info()
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(first.pid - 1))
    os.kill(first.pid, signal.SIGKILL)
    assert wait_for_a_new_worker(first.restarts).pid == first.pid
    try:
        sync.invoke(10).apply(crash_with_the_supervisor_frozen)
    except gsyncinvoke.Error as error:
        print(type(error).__name__, file=sys.stdout)
    os.kill(supervisor, signal.SIGCONT)
