"""How a try can end without success, and what follows from it. Items and jobs share these rules."""

import traceback
from typing import NamedTuple

from ..._core.errors import InvokeError, InvokeTimeout, WorkerLost
from ..._core.text import describe_error, describe_exit, printable
from .._config import LONGEST_WAIT, Options
from .._task import ItemFailed, SlowDown

_LONGEST_ERROR = 2**16
# How often an idempotent item may kill its worker before that counts as a failed try.
_MAX_CRASHES = 3
_PACKAGE = __file__.removesuffix("tasks/_run/item_error.py")


class ItemError(NamedTuple):
    """In plain values, because the process that reads it imports none of the user's code."""

    error: str
    where: str = ""  # the line of the user's code, for the log
    in_doubt: bool = False
    is_final: bool = False
    crashed: bool = False
    slow_down: float | None = None
    # The start hook raised SlowDown, so this worker will run nothing.
    is_from_start: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "ItemError":
        """For what the user's code has raised."""
        if isinstance(error, SlowDown):
            return cls("", slow_down=min(error.seconds, LONGEST_WAIT))
        frames = traceback.extract_tb(error.__traceback__)
        places = (f" (at {f.filename}:{f.lineno})" for f in frames if _is_users(f.filename))
        is_final = isinstance(error, ItemFailed)
        text = str(error) if is_final else describe_error(error)
        # A call to a pool that was cut off leaves the item as uncertain as a crash does.
        cut_off = isinstance(error, (InvokeTimeout, WorkerLost)) and error.may_have_run
        in_doubt = cut_off or not isinstance(error, Exception)
        return cls(text[:_LONGEST_ERROR], next(places, ""), in_doubt, is_final)

    @classmethod
    def of_call(cls, error: InvokeError, timeout: float) -> "ItemError":
        """For a call to a worker that started and gave no answer."""
        if isinstance(error, WorkerLost):
            how = describe_exit(error.exit_code)
            return cls(f"WorkerLost: its worker {how}", in_doubt=True, crashed=True)
        if isinstance(error, InvokeTimeout):
            return cls.overran(timeout)
        return cls(str(error), is_final=True)

    @classmethod
    def overran(cls, timeout: float) -> "ItemError":
        return cls(f"InvokeTimeout: it ran past item_timeout ({timeout:g} s)", in_doubt=True)

    def is_free_to_repeat(self, options: Options, crashes: int) -> bool:
        """Whether it runs again at once with no retry used, after so many crashes with this one."""
        return self.crashed and options.idempotent and crashes < _MAX_CRASHES

    def is_in_doubt(self, options: Options) -> bool:
        return self.in_doubt and not options.idempotent

    def retry_delay(self, options: Options, tries: int) -> float | None:
        """Seconds until the next try, after so many failed tries with this one. None: no more."""
        if self.is_final or self.is_in_doubt(options) or tries > options.retries:
            return None
        return options.delay_after(tries)

    def for_log(self, options: Options, delay: float | None) -> str:
        how = "is in doubt" if self.is_in_doubt(options) else "failed"
        again = "" if delay is None else f", and runs again in {delay:.1f} s"
        return f"{how}{again}: {printable(self.error[:500] + self.where)}"


def _is_users(filename: str) -> bool:
    return not filename.startswith(_PACKAGE)
