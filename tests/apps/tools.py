"""What the test applications share."""

import ctypes
import io
import os
import signal
import threading
import time
from dataclasses import dataclass

# Seconds for a budget, a lease or a start that is meant to run out. The work must begin before it
# does, even on a machine that stalls. Whatever is not meant to run out gets far longer.
BRIEF = 3


def note(path, text):
    with open(os.path.join(os.environ["SANDBOX"], path), "a") as file:
        file.write(f"{text}\n")


def exists(path):
    return os.path.exists(os.path.join(os.environ["SANDBOX"], path))


def wait_at(gate):
    note(f"{gate}.reached", os.getpid())
    while not exists(gate):
        time.sleep(0.005)


def expire(seconds=0.0):
    """In a call: bring its deadline forward, so that a test need not wait for a budget to pass.

    The caller keeps its own, so this is for a worker that answers its timeout, and is not killed.
    """
    signal.getsignal(signal.SIGALRM).__self__.move(time.monotonic() + seconds)


def time_out(*_):
    """In a call or an item: be interrupted by the alarm, here and now."""
    expire()
    time.sleep(1000)


def hold_the_gil():
    """A C call that no signal ends: it locks one mutex twice."""
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_init(mutex, None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def block_in_c(gate):
    note(f"{gate}.reached", os.getpid())
    while not exists(gate):
        ctypes.CDLL(None).usleep(5000)


def segfault():
    ctypes.string_at(0)


class TwoArguments(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class KeywordOnly(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


class HoldsLock(Exception):
    def __init__(self):
        super().__init__("locked out")
        self.lock = threading.Lock()


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


@dataclass(frozen=True, slots=True)
class FrozenWithSlots(Exception):
    code: int


class ReadsItsFile(Exception):
    def __init__(self):
        super().__init__()
        self.file = io.FileIO(2, "w", closefd=False)

    def __str__(self):
        return f"cannot write in mode {self.file.mode}"
