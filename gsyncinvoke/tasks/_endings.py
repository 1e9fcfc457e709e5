"""How a try can end, and what follows from it. Items and jobs share these rules."""

import os
import re
import sysconfig
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from .._core.errors import InvokeError, InvokeTimeout, WorkerLost
from .._core.text import describe_error, describe_exit, type_name
from ._config import LONGEST_WAIT, Options
from ._task import ItemFailed, SlowDown

_LONGEST_ERROR = 2**16
# How often an idempotent item may kill its worker before that counts as a failed try.
_MAX_WORKER_CRASHES = 3
#: Crashes of a runner, or failed starts, that end a task or job if nothing succeeds in between.
MAX_CRASHES = 5
# In a stored traceback, it stands for an exception's message.
_GAP = "\0"
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))
_FRAME = re.compile(r'^[ |]*File "(.+)", line (\d+)', re.MULTILINE)
_DUMPED_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')
# An exception's line: its class, which a group's member has behind a bar, and then its message.
_MESSAGE = re.compile(r"([ |]*[\w.<>]+: )(.*)\n", re.DOTALL)


class NoResult(NamedTuple):
    """A job has run, and what it returned cannot be stored."""

    memo: str

    @classmethod
    def because(cls, error: object) -> "NoResult":
        return cls(f"The job ran, but {error}")


class Verdict(NamedTuple):
    """What follows from an error."""

    # Seconds until the next try. None if there is none.
    delay: float | None
    # Whether it has used up a try. If not, it is not stored or logged as a failure.
    is_failure: bool = True


class TryError(NamedTuple):
    """In plain values, because the process that reads it imports none of the user's code."""

    text: str
    # The exception's class, and the file and line that raised it.
    kind: str
    place: str = ""
    # The traceback with gaps, which is the same for all items that fail alike, and what fills them.
    stack: str = ""
    messages: Sequence[str] = ()
    in_doubt: bool = False
    is_final: bool = False
    crashed: bool = False
    slow_down: float | None = None
    # The start hook raised SlowDown, so this worker will run nothing.
    is_from_start: bool = False

    @classmethod
    def final(cls, text: str) -> "TryError":
        """For a failure that is no exception, and that another try would not change."""
        return cls(text, text.partition(" (")[0], is_final=True)

    @classmethod
    def of(
        cls, error: BaseException, retry_on: tuple[type[BaseException], ...] = (Exception,)
    ) -> "TryError":
        """For what the user's code has raised."""
        if isinstance(error, SlowDown):
            return cls("", "", slow_down=min(error.seconds, LONGEST_WAIT))
        summary = traceback.TracebackException.from_exception(error, compact=True)
        summary.stack[:] = [f for f in summary.stack if not f.filename.startswith(_PACKAGE)]
        stack, messages = "", []
        for part in summary.format():
            if found := _MESSAGE.fullmatch(part):
                messages.append(found[2][:_LONGEST_ERROR])
            stack += f"{found[1]}{_GAP}\n" if found else part.replace(_GAP, "")
        # gevent's Timeout and asyncio's CancelledError are no Exceptions, but are raised as such.
        is_retried = isinstance(error, retry_on) or Exception in retry_on
        # A call to a pool that was cut off leaves the item as uncertain as a crash does.
        is_cut_off = isinstance(error, (InvokeTimeout, WorkerLost)) and error.may_have_run
        return cls(
            (str(error) if isinstance(error, ItemFailed) else describe_error(error))[
                :_LONGEST_ERROR
            ],
            type_name(type(error)),
            _place([(frame.filename, frame.lineno) for frame in summary.stack]),
            stack[-_LONGEST_ERROR:],
            messages,
            in_doubt=is_cut_off or isinstance(error, (SystemExit, KeyboardInterrupt)),
            is_final=isinstance(error, ItemFailed) or not is_retried,
        )

    @classmethod
    def of_call(cls, error: InvokeError, options: Options, last_stack: str = "") -> "TryError":
        """For a call to a worker that gave no answer. `last_stack` is from a worker that died."""
        # Not "Current thread's C stack trace", which follows from Python 3.14.
        current = last_stack.rpartition("Current thread 0x")[2].split("\n\n")[0]
        dumped = _DUMPED_FRAME.findall(current)
        frames = [
            traceback.FrameSummary(file, int(line), name) for file, line, name in dumped[::-1]
        ]
        if isinstance(error, WorkerLost):
            return cls.lost(describe_exit(error.exit_code), options, format_frames(frames))
        if isinstance(error, InvokeTimeout):
            frames = frames or traceback.extract_tb(error.__traceback__)
            return cls.overran(options, format_frames(frames))
        return cls.of(error)._replace(text=str(error), in_doubt=error.may_have_run, is_final=True)

    @classmethod
    def overran(cls, options: Options, stack: str) -> "TryError":
        message = f"it ran past item_timeout ({options.item_timeout:g} s)"
        return cls._cut_off("InvokeTimeout", message, options, stack)

    @classmethod
    def lost(cls, how: str, options: Options, stack: str = "") -> "TryError":
        return cls._cut_off("WorkerLost", f"its worker {how}", options, stack)

    @classmethod
    def _cut_off(cls, kind: str, message: str, options: Options, stack: str) -> "TryError":
        return cls(
            f"{kind}: {message}",
            f"gsyncinvoke.{kind}",
            _place(_FRAME.findall(stack)),
            stack and f"Traceback (most recent call last):\n{stack}gsyncinvoke.{kind}: {_GAP}\n",
            [message],
            in_doubt=True,
            is_final=kind not in options.retried_cut_offs,
            crashed=kind == "WorkerLost",
        )

    @classmethod
    def of_start(cls, report: str) -> "TryError":
        """For a supervisor's report of a worker that could not start."""
        stack = report[report.find("Traceback (") :] + "\n" if "Traceback (" in report else ""
        return cls(report, "A worker could not start", _place(_FRAME.findall(stack)), stack)

    @property
    def traceback(self) -> str:
        return fill_gaps(self.stack, self.messages)

    def judge(self, options: Options, tries: int, crashes: int) -> tuple["TryError", Verdict]:
        """After so many earlier failed tries, and deaths of a worker. Returns what to store."""
        if self.slow_down is not None:
            return self, Verdict(self.slow_down, is_failure=False)
        if self.crashed and options.idempotent and crashes + 1 < _MAX_WORKER_CRASHES:
            return self, Verdict(0.0, is_failure=False)
        error = self._replace(in_doubt=self.in_doubt and not options.idempotent)
        is_last = error.is_final or error.in_doubt or tries >= options.retries
        return error, Verdict(None if is_last else options.delay_after(tries + 1))


#: How a try has ended. Text is a success, with the result as JSON.
Ending = str | NoResult | TryError
NULL = "null"
CUT_OFF = TryError(
    "The task's process stopped while it ran.", "The task's process stopped", in_doubt=True
)


def fill_gaps(stack: str, messages: Sequence[str]) -> str:
    first, *rest = stack.split(_GAP)
    # The start of a very long stack has been cut off, with its gaps.
    fillers = ([""] * len(rest) + list(messages))[len(messages) :]
    return first + "".join(filler + part for filler, part in zip(fillers, rest, strict=True))


def format_frames(frames: Sequence[traceback.FrameSummary]) -> str:
    """With no columns marked, because those of a traceback that has travelled are made up."""
    lines = [(f.filename, f.lineno or 0, f.name, f.line) for f in frames]
    return "".join(traceback.format_list(f for f in lines if not f[0].startswith(_PACKAGE)))


def _place(frames: Sequence[tuple[str, object]]) -> str:
    """The innermost line of the application's own code, or else the innermost of all."""
    own = [each for each in frames if not each[0].startswith((*_INSTALLED, "<"))] or frames
    return f"{own[-1][0]}:{own[-1][1]}" if own else ""
