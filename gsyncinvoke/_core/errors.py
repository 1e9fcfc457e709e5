"""The error tree. Each docstring says whether the call may have run."""

import enum
import reprlib

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = _brief.maxlong = 200
_brief.maxlevel = 2
# `repr` for a message that refuses a value. The value may have any size, and the message may not.
quote = _brief.repr


class Status(enum.Enum):
    """What ended a call."""

    CALLBACK = "callback"
    TIMEOUT = "timeout"
    UNKNOWN = "unknown"


class Error(Exception):
    """The base of every error that gsyncinvoke raises."""


class ConfigError(Error):
    """Bad settings or misuse. The message gives the remedy.

    A method can raise it too, after it has had its effect.
    """


class InvokeError(Error):
    """A call failed. ``status`` says at which stage, and may be set.

    ``may_have_run`` is false only when it is certain that the method did not start.
    """

    status: Status = Status.UNKNOWN
    may_have_run: bool = True

    def __init__(
        self, *args: object, status: Status | None = None, may_have_run: bool | None = None
    ) -> None:
        super().__init__(*args)
        if may_have_run is not None:
            self.may_have_run = may_have_run
        if status is not None:
            self.status = status


class InvokeTimeout(InvokeError, TimeoutError):
    """The budget ran out. The call may have had its effect."""

    status = Status.TIMEOUT


class PoolBusy(InvokeTimeout):
    """No worker was free in time. The call never started, so it is safe to retry."""

    may_have_run = False


class PoolUnavailable(InvokeError):
    """No pool is running. The call never started."""

    may_have_run = False


class WorkerLost(InvokeError):
    """The worker died in the call, which may have had its effect.

    ``exit_code`` is negative for a signal, and ``None`` if nobody saw the process end.
    """

    def __init__(self, *args: object, pid: int = 0, exit_code: int | None = None) -> None:
        super().__init__(*args)
        self.pid = pid
        self.exit_code = exit_code


class ActionNotFound(InvokeError):
    """The driver has no public method of that name. Only its hooks ran."""

    may_have_run = False


class MessageTooLarge(InvokeError):
    """A call (never started) or a reply (the call ran) is over ``max_message_size``."""


class SerializationError(InvokeError):
    """An argument (never started) or a result (the call ran) cannot travel."""


class RemoteError(InvokeError):
    """Stands in for an exception that the call raised and that cannot be raised here."""

    status = Status.CALLBACK


def calls_own_pool(name: str) -> ConfigError:
    return ConfigError(
        f"A worker of pool {name!r} called invoke() on its own pool, which could wait for itself. "
        "Call the method directly: self.method(...)."
    )


# Tracebacks and stored errors then show the public names.
for _kind in (Error, ConfigError, InvokeError, PoolBusy, *InvokeError.__subclasses__()):
    _kind.__module__ = "gsyncinvoke"
