"""The blocking report: what a web worker tells the supervisor, and what the supervisor publishes.

Web workers write to one named pipe, in the format of a control socket. A message's kind is the
web worker's pid and the message's number, and its value is a `Report`.
"""

import json
import os
import signal
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from .._core.own_code import is_own
from .runtime import Runtime

#: A web worker reports at least this often, unless a C call holds the GIL.
REPORT_INTERVAL = 0.25
#: Makes a web worker write its stack to the pipe, with or without the GIL. By default a process
#: ignores this signal, so it harms no other that has the pid by then.
STACK_SIGNAL = signal.SIGURG

#: A file, a line number and a function.
Place = tuple[str, int, str]


class Report(NamedTuple):
    """A web worker's hub now. To *hold* it is to run without switching back to it."""

    #: The directories and files of the modules that the server was given.
    roots: Sequence[str]
    #: The line that has held the hub, or None if there is nothing to count.
    line: Place | None = None
    #: Innermost first.
    stack: Sequence[Place] = ()
    seconds: float = 0.0
    is_over: bool = True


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


def pipe_path(runtime: Runtime) -> str:
    return f"{runtime.path}/blocking.pipe"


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
