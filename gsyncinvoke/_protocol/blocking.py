"""The blocking report: what a web worker tells the supervisor, and what the supervisor publishes.

Web workers write to one named pipe, in the format of a control socket. Each message has a kind
of its own, and its value is a `Report`.
"""

import contextlib
import json
import os
import signal
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from .._core.own_code import is_own
from .runtime import Runtime

#: A web worker reports at least this often, unless a C call holds the GIL.
REPORT_INTERVAL = 0.25
#: Makes a web worker write its stacks to the pipe, with or without the GIL. By default a process
#: ignores this signal, so it harms no other that has the pid by then.
STACK_SIGNAL = signal.SIGURG

#: A file, a line number and a function.
Place = tuple[str, int, str]


class Sender(NamedTuple):
    """A web worker."""

    pid: int
    #: The directories and files of the modules that the server was given.
    roots: Sequence[str]
    #: Python's id of the thread that runs the hub.
    hub_thread: int
    #: Where to send STACK_SIGNAL: on Linux the monitor's thread, so that it interrupts no call.
    signal_to: int


class Report(NamedTuple):
    """A web worker's hub now. To *hold* it is to run without switching back to it."""

    sender: Sender
    #: The line that has held the hub, or None if there is nothing to count.
    line: Place | None = None
    #: Innermost first.
    stack: Sequence[Place] = ()
    seconds: float = 0.0
    is_over: bool = True

    @classmethod
    def parse(cls, value: Any) -> "Report":
        sender, line, stack, seconds, is_over = value
        return cls(Sender(*sender), line and tuple(line), list(map(tuple, stack)), seconds, is_over)


@dataclass
class BlockingLine:
    """What is counted against one line, over all web workers."""

    file: str
    line: int
    function: str
    count: int = 0
    total_seconds: float = 0.0
    longest_seconds: float = 0.0
    #: It holds some web worker's hub now.
    is_blocking: bool = False


def open_pipe(runtime: Runtime) -> int:
    """For reading and writing, so that neither side notices when the other is replaced."""
    path = f"{runtime.path}/blocking.pipe"
    with contextlib.suppress(FileExistsError):
        os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def is_importing(stack: Sequence[Place]) -> bool:
    return any(file.startswith("<frozen importlib") for file, _, _ in stack)


def find_own_line(stack: Sequence[Place], roots: Sequence[str]) -> Place | None:
    """The innermost. A compiled template has its file's name, but not its line numbers."""
    return next((at for at in stack if at[0].endswith(".py") and is_own(at[0], roots)), None)


def read_lines(runtime: Runtime) -> list[BlockingLine]:
    try:
        with open(f"{runtime.path}/blocking", encoding="utf-8") as file:
            return [BlockingLine(**each) for each in json.load(file)]
    except FileNotFoundError:
        return []


def write_lines(runtime: Runtime, lines: Sequence[BlockingLine]) -> None:
    longest_first = sorted(lines, key=lambda line: -line.total_seconds)
    with open(f"{runtime.path}/blocking.new", "w", encoding="utf-8") as file:
        json.dump([asdict(line) for line in longest_first], file)
    os.replace(file.name, f"{runtime.path}/blocking")
