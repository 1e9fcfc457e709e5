"""One driver's life, and one call's way through its hooks. Knows no sockets or tables."""

import inspect
from collections.abc import Callable, Generator
from functools import partialmethod, singledispatchmethod
from types import CoroutineType, GeneratorType, TracebackType
from typing import Any

from .._core import discovery
from .._core.driver import Driver, Request, Worker
from .._core.errors import ConfigError, InvokeError, InvokeTimeout, Status
from .._core.text import describe_error
from .alarm import Alarm, DeadlineReached

_HOOKS = frozenset(name for name in vars(Driver) if not name.startswith("_")) | {"request"}

Steps = Generator[Any, None, Any]


class CallRunner:
    def __init__(self, factory: Callable[[], Any], worker: Worker, alarm: Alarm) -> None:
        driver = factory()
        if not isinstance(driver, Driver):
            raise ConfigError(
                f"{factory!r} returned a {type(driver).__name__}. "
                "Make it return an instance of a subclass of gsyncinvoke.Driver."
            )
        if hasattr(type(driver), "request"):
            raise ConfigError(
                f"{type(driver).__name__}.request would hide the current call, which is "
                "self.request. Give it another name."
            )
        driver.on_worker_start(worker)
        self.driver = driver
        self.alarm = alarm
        self._methods: set[str] = set()

    def perform(
        self, action: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Steps:
        """Returns the reply. For a stream it first yields None, and then each item."""
        driver, alarm = self.driver, self.alarm
        request = driver.request = Request(action, args, kwargs, alarm.deadline)
        streaming = False
        try:
            try:
                value = alarm.run(self._begin, request, target)
                if type(value) is GeneratorType:
                    streaming = True
                    value = yield from self._stream(value)
                elif type(value) is CoroutineType:
                    value.close()
                    raise ConfigError(f"{action!r} is async, so it never ran. Use a plain def.")
            except DeadlineReached as reached:
                # An error kept in a local would keep this frame, and so the arguments, in a cycle.
                value = self._recover(timed_out(action, reached.__traceback__), None)
            except InvokeError as error:
                value = self._recover(error, None)
            except Exception as error:
                value = self._recover(_wrap(error), error)
            else:
                return value
        finally:
            try:
                alarm.run_anyway(driver.after_request)
            finally:
                # The arguments may be large, and the worker may now idle for hours.
                vars(driver).pop("request", None)
        if streaming and value is not None:
            yield value
            return None
        return value

    def _begin(self, request: Request, target: Any) -> Any:
        driver = self.driver
        driver.on_request()
        if target is None:
            if request.action not in self._methods and not self._admit(request.action):
                return driver.action_not_found()
            target = getattr(driver, request.action)
        elif isinstance(target, str):
            target = discovery.resolve(target)
        return target(*request.args, **request.kwargs)

    def _admit(self, action: str) -> bool:
        if action.startswith("_") or action in _HOOKS:
            return False
        # Looked up without running it, since it may be a property.
        found = inspect.getattr_static(type(self.driver), action, None)
        is_method = (
            (callable(found) and hasattr(type(found), "__get__"))
            or isinstance(found, (classmethod, partialmethod, singledispatchmethod))
            # What unittest.mock has put in a method's place.
            or (callable(found) and type(found).__module__ == "unittest.mock")
        )
        if is_method and any(action in vars(base) for base in type(self.driver).__mro__):
            self._methods.add(action)
        return action in self._methods

    def _stream(self, generator: Steps) -> Steps:
        try:
            yield None
            while True:
                try:
                    item = self.alarm.run(next, generator)
                except StopIteration as end:
                    return end.value
                yield item
        finally:
            self.alarm.run_anyway(generator.close)

    def _recover(self, error: InvokeError, wrapped: Exception | None) -> Any:
        try:
            return self.alarm.run_anyway(self.driver.on_exception, error)
        except InvokeError as raised:
            if raised is not error or wrapped is None:
                raise
            error.__traceback__ = None
        raise wrapped


def _wrap(error: Exception) -> InvokeError:
    wrapper = InvokeError(describe_error(error), status=Status.CALLBACK)
    wrapper.__cause__ = error
    return wrapper


def advance(steps: Steps) -> tuple[bool, Any]:
    """(True, an item), or (False, the reply)."""
    try:
        return True, next(steps)
    except StopIteration as end:
        return False, end.value
    except RuntimeError as error:
        # Python puts this in the place of a method's StopIteration, as it leaves `perform`.
        trace, cause = error.__traceback__, error.__cause__
        if not (isinstance(cause, StopIteration) and trace and trace.tb_next is None):
            raise
    raise cause


def timed_out(action: str, trace: TracebackType | None) -> InvokeTimeout:
    """With the traceback of where the call was when its time ran out."""
    error = InvokeTimeout(f"{action!r} ran past its deadline. It may have had its effect.")
    error.__suppress_context__ = True
    return error.with_traceback(trace)
