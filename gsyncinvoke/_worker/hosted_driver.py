"""One driver, and a call's way through its integrations and hooks. Knows no sockets or tables."""

import contextlib
import inspect
from collections.abc import Callable, Generator
from contextvars import Context
from functools import partialmethod, singledispatchmethod
from time import monotonic
from types import CoroutineType, GeneratorType, TracebackType
from typing import Any

from .._core import discovery, integration
from .._core.batching import batched_methods
from .._core.driver import (
    Deadline,
    Driver,
    Request,
    RunningCall,
    Worker,
    close_request,
    current_call,
)
from .._core.errors import ConfigError, InvokeError, InvokeTimeout, Status, quote
from .._core.text import describe_error
from .._protocol.codec import SESSION, Message
from .._protocol.files import flush_received, writable_files
from .._protocol.frames import ABORT, CALL, FAILURE, ITEM, NEXT, STREAM, VALUE, Reply
from .alarm import DeadlineReached

_LAZY = frozenset((GeneratorType, CoroutineType))
_HOOKS = frozenset(name for name in vars(Driver) if not name.startswith("_")) | {"request"}


def is_method(member: object) -> bool:
    return (callable(member) and hasattr(type(member), "__get__")) or isinstance(
        member, (classmethod, partialmethod, singledispatchmethod)
    )


class HostedDriver:
    """Runs calls on one driver, in steps.

    `start` is a call's first step. A stream or a session then leaves `is_pinned` true, and takes
    further steps through `resume`. The closing hooks run in the step that ends the call.
    """

    def __init__(
        self,
        definition: discovery.PoolDefinition,
        worker: Worker,
        deadline: Deadline,
        context: Context,
        is_method: Callable[[object], bool] = is_method,
    ) -> None:
        """The driver lives in `context`, so that what it sets there ends with it."""
        self.is_pinned = False
        self.is_session = False
        # Whether the last step reached the method. If not, a caller may safely try again.
        self.has_started = False
        # Whether the last call's reply is what on_exception returned.
        self.has_recovered = False
        self.needs_rebuild = False
        self._name = definition.settings.name
        self._integrations = definition.integrations
        self._reset_on = definition.reset_on
        self._deadline = deadline
        self._is_method = is_method
        self._methods: set[str] = set()
        self._streams: dict[int, Generator[Any, None, Any]] = {}
        self._streams_opened = 0
        self._surroundings: integration.Surroundings | None = None
        self.driver: Driver = context.run(self._run_hook, _build_driver, definition.factory, worker)
        self.batching = batched_methods(type(self.driver))
        self._driver_context = self._call_context = context
        if self._integrations:
            self._template = _without(context, integration.carried_variables(self._integrations))

    def stop(self) -> None:
        self._driver_context.run(self._run_hook, self.driver.on_worker_stop)

    def _run_hook(self, hook: Callable[..., Any], *args: Any) -> Any:
        with integration.around_hooks(self._integrations):
            return hook(*args)

    def start(self, message: Message, waited: float) -> Reply:
        action, target, args, kwargs, carried = message
        self.has_started = self.has_recovered = False
        request = Request(action, args, kwargs, self._deadline)
        if self._integrations:
            self._call_context = self._template.copy()
            try:
                self._call_context.run(self._surround, request, carried, waited)
            except Exception as error:
                close_request(request)
                self._call_context = self._driver_context
                with contextlib.suppress(DeadlineReached):
                    self._deadline.check()
                return FAILURE, error
        self._request = self.driver.request = request
        self._action = action
        return self._call_context.run(self._step, self._call, target)

    def resume(self, kind: int, value: Any) -> Reply:
        """`kind` is that of the caller's frame."""
        self.is_pinned, self._action = self.is_session, self._request.action
        try:
            if kind == NEXT:
                return self._call_context.run(self._step, self._next_item, value)
            if kind == CALL and self.is_session:
                return self._call_context.run(self._step, self._call_in_session, value)
            return self._call_context.run(self._step, self._end, kind == ABORT)
        finally:
            if self.is_pinned:
                self.driver.request = self._request

    def carried_by_batch(self, carried: list[tuple[Any, ...]]) -> tuple[Any, ...]:
        return integration.combine(self._integrations, carried)

    def note_error(self, error: object) -> None:
        self.needs_rebuild |= isinstance(error, self._reset_on)

    def _surround(self, request: Request, carried: tuple[Any, ...], waited: float) -> None:
        current_call.set(RunningCall(self._name, request, waited))
        if carried and len(carried) != len(self._integrations):
            raise ConfigError(
                f"The caller and the workers of pool {self._name!r} have different integrations. "
                "Reload the server, so that both run the same code."
            )
        surroundings = integration.Surroundings(self._integrations, carried)
        surroundings.__enter__()
        self._surroundings = surroundings

    def _step(self, work: Callable[[Any], Reply], argument: Any) -> Reply:
        """Run `work` under the alarm, and then the closing hooks if it has ended the call."""
        # An error kept in a local would keep this frame, and so the arguments, in a cycle.
        try:
            try:
                try:
                    reply: Reply = self._deadline.run(work, argument)
                except (DeadlineReached, Exception) as error:
                    reply = self._answer_failure(error, is_item=work == self._next_item)
            except BaseException as error:
                self.is_pinned = self.is_session and isinstance(error, Exception)
                if not self.is_pinned:
                    self._finish(error)
                raise
            if not self.is_pinned:
                self._finish(None)
            return reply
        except DeadlineReached as reached:
            return FAILURE, timed_out(self._action, reached.__traceback__)
        except SystemExit:
            raise
        except BaseException as error:
            self.note_error(error)
            return FAILURE, error
        finally:
            if writable_files:
                flush_received()

    def _answer_failure(self, error: DeadlineReached | Exception, *, is_item: bool) -> Reply:
        """Raises, unless on_exception answers in the method's place."""
        if isinstance(error, DeadlineReached):
            was_session, self.is_pinned, self.is_session = self.is_session, False, False
            self._close_streams()
            if was_session:
                raise self._abort(timed_out(self._action, error.__traceback__)) from None
            value = self._recover(timed_out(self._action, error.__traceback__), None)
        elif isinstance(error, _Aborted):
            raise self._abort(InvokeError(*error.args)) from None
        else:
            self.note_error(error)
            if isinstance(error, InvokeError):
                value = self._recover(error, None)
            else:
                value = self._recover(_wrap(error), error)
        self.has_recovered = True
        return (ITEM if is_item and value is not None else VALUE), value

    def _call_in_session(self, message: Message) -> Reply:
        self._action, target, args, kwargs, _ = message
        self.has_started = False
        request = self.driver.request = Request(self._action, args, kwargs, self._deadline)
        try:
            return self._call(target, request)
        finally:
            close_request(request)

    def _call(self, target: Any, request: Request | None = None) -> Reply:
        """With no `request`, this is the call's first step."""
        driver = self.driver
        if request is None:
            request = self._request
            driver.on_request()
            if self._action == SESSION and target is None:
                self.is_pinned = self.is_session = True
                return VALUE, None
        if target is None:
            if request.action not in self._methods and not self._admit(request.action):
                self.has_started = type(driver).action_not_found is not Driver.action_not_found
                return self._reply_with(driver.action_not_found())
            target = getattr(driver, request.action)
        elif isinstance(target, str):
            target = discovery.resolve(target)
        self.has_started = True
        value = target(*request.args, **request.kwargs)
        return self._reply_with(value) if type(value) in _LAZY else (VALUE, value)

    def _reply_with(self, value: Any) -> Reply:
        if type(value) is GeneratorType:
            self._streams_opened += 1
            self._streams[self._streams_opened] = value
            self.is_pinned = True
            return STREAM, self._streams_opened
        if type(value) is CoroutineType:
            value.close()
            raise ConfigError(f"{self._action!r} is async, so it never ran. Use a plain def.")
        return VALUE, value

    def _admit(self, action: str) -> bool:
        if self._is_method(_public_member(type(self.driver), action)):
            self._methods.add(action)
        return action in self._methods

    def _next_item(self, stream: int) -> Reply:
        self.has_started = True
        try:
            item = next(self._streams[stream])
        except StopIteration as end:
            del self._streams[stream]
            return VALUE, end.value
        self.is_pinned = True
        return ITEM, item

    def _end(self, is_aborted: bool) -> Reply:
        was_session, self.is_pinned, self.is_session = self.is_session, False, False
        self.has_started = True
        if was_session and is_aborted:
            raise _Aborted("The session was left by an exception, or has lost its caller.")
        return VALUE, None

    def _abort(self, error: InvokeError) -> InvokeError:
        """Tell on_exception, which may roll back. It cannot turn the failure into a reply."""
        self.needs_rebuild = True
        self.driver.request = self._request
        self._recover(error, None)
        return error

    def _recover(self, error: InvokeError, wrapped: Exception | None) -> Any:
        try:
            return self._deadline.run_anyway(self.driver.on_exception, error)
        except InvokeError as raised:
            if raised is not error or wrapped is None:
                raise
            error.with_traceback(None)
        raise wrapped

    def _finish(self, error: BaseException | None) -> None:
        """The alarm never interrupts after_request: a driver could not serve on after that."""
        driver = self.driver
        if self.is_session:
            self.needs_rebuild, self.is_session = True, False
        try:
            try:
                if self._streams:
                    self._close_streams()
            finally:
                driver.request = self._request
                driver.after_request()
        except BaseException as raised:
            self._leave_integrations(raised)
            raise
        else:
            if self._surroundings is not None:
                self._leave_integrations(error)
        finally:
            # The arguments may be large, and the worker may now idle for hours.
            close_request(self._request)
            driver.__dict__.pop("request", None)
            del self._request
            if monotonic() >= self._deadline.at and not self._deadline.timed_out:
                self._deadline.check()

    def _leave_integrations(self, error: BaseException | None) -> None:
        surroundings, self._surroundings = self._surroundings, None
        self._call_context = self._driver_context
        if surroundings is not None:
            surroundings.leave(error)

    def _close_streams(self) -> None:
        while self._streams:
            self._deadline.run_anyway(self._streams.popitem()[1].close)


class _Aborted(Exception):
    """A session ends without the caller's consent."""


def _build_driver(factory: Callable[[], Any], worker: Worker) -> Driver:
    driver = factory()
    if not isinstance(driver, Driver):
        raise ConfigError(
            f"{quote(factory)} returned a {type(driver).__name__}. "
            "Make it return an instance of a subclass of gsyncinvoke.Driver."
        )
    if hasattr(type(driver), "request"):
        raise ConfigError(
            f"{type(driver).__name__}.request would hide the current call, which is "
            "self.request. Give it another name."
        )
    driver.on_worker_start(worker)
    return driver


def _public_member(kind: type, action: str) -> object:
    """Looked up without running it, since it may be a property."""
    if action.startswith("_") or action in _HOOKS:
        return None
    # Not a name of the metaclass, such as `mro`.
    is_own = any(action in vars(base) for base in kind.__mro__)
    return inspect.getattr_static(kind, action) if is_own else None


def _without(context: Context, variables: set[Any]) -> Context:
    copy = Context()
    for variable, value in context.items():
        if variable not in variables:
            copy.run(variable.set, value)
    return copy


def _wrap(error: Exception) -> InvokeError:
    wrapper = InvokeError(describe_error(error), status=Status.CALLBACK)
    wrapper.__cause__ = error
    return wrapper


def timed_out(action: str, trace: TracebackType | None) -> InvokeTimeout:
    """With the traceback of where the call was when its time ran out."""
    error = InvokeTimeout(f"{action!r} ran past its deadline. It may have had its effect.")
    error.__suppress_context__ = True
    return error.with_traceback(trace)
