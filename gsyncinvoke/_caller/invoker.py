"""SyncInvoker: what the user's code holds."""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator
from time import monotonic
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, TypeVar, overload

from .._core import context, discovery, integration
from .._core.driver import Driver
from .._core.errors import ConfigError, calls_own_pool, quote
from .._core.late_imports import import_lock
from .._core.settings import Settings, check_timeout
from .._core.worker_info import WorkerInfo
from .._integrations import load_integrations
from .proxies import AsyncCall, Invocation, Proxy, make_async_offloaded, make_offloaded

# The rest is imported late, so that importing gsyncinvoke loads nothing that gevent patches.
if TYPE_CHECKING:
    import typing_extensions

    from .call import Transport
    from .caller import Caller
    from .client import Client

    # With a default, a pool that has no driver needs no annotation.
    D = typing_extensions.TypeVar("D", bound=Driver, default=Driver)
else:
    D = TypeVar("D", bound=Driver)
P = ParamSpec("P")
R = TypeVar("R")
Errors = type[BaseException] | Iterable[type[BaseException]]

_by_name: "weakref.WeakValueDictionary[str, SyncInvoker[Any]]" = weakref.WeakValueDictionary()


class _NeedsParentheses(functools.partial[Any]):
    """A method that says what is wrong with ``pool.invoke.echo(1)``."""

    def __get__(self, instance: object, _: object = None) -> Any:
        return self.func if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return self.func if name == "__wrapped__" else getattr(self.func, name)
        method = self.func.__name__
        raise AttributeError(
            f"{method} is a method that takes the timeout. Write pool.{method}().{name:.100}(...)."
        )


class SyncInvoker(Generic[D]):
    """A pool of worker processes, each with its own instance of `driver`.

    Make it at the top level of a module that ``attach`` or ``serving`` names.
    """

    def __init__(
        self,
        driver: Callable[[], D] | None = None,
        *,
        name: str | None = None,
        workers: int = Settings.workers,
        kill_after: float = Settings.kill_after,
        after_timeout: Literal["reset", "restart", "keep"] = "reset",
        start_timeout: float = Settings.start_timeout,
        max_message_size: int = Settings.max_message_size,
        max_waiting: int | None = None,
        max_calls: int | None = None,
        max_memory: int | None = None,
        integrations: Iterable[integration.Entry] = (),
        reset_on: Errors = (),
        cancel_abandoned: bool = False,
        preload: bool = False,
        max_workers: int | None = None,
        idle_timeout: float = Settings.idle_timeout,
        fallback: Literal["inline"] | None = None,
    ) -> None:
        if fallback not in (None, "inline"):
            raise ConfigError(f"fallback is {quote(fallback)}. Set it to 'inline' or None.")
        is_class = isinstance(driver, type)
        if driver is not None and not (
            issubclass(driver, Driver) if isinstance(driver, type) else callable(driver)
        ):
            raise ConfigError(
                f"driver is {quote(driver)}. Pass a subclass of gsyncinvoke.Driver (the class, "
                "not an instance), or a function that returns an instance of one."
            )
        if name is None:
            name = driver.__name__ if driver is not None and is_class else "default"
        self._settings = Settings(
            name=name,
            driver=f"{driver.__module__}:{driver.__name__}" if driver and is_class else None,
            workers=workers,
            kill_after=kill_after,
            after_timeout=after_timeout,
            start_timeout=start_timeout,
            max_message_size=max_message_size,
            max_waiting=max_waiting,
            max_calls=max_calls,
            max_memory=max_memory,
            cancel_abandoned=cancel_abandoned,
            preload=preload,
            max_workers=max_workers,
            idle_timeout=idle_timeout,
        )
        self._definition = discovery.PoolDefinition(
            self._settings,
            driver or Driver,
            load_integrations(integrations),
            _check_errors(reset_on),
        )
        self._fallback = fallback
        self._caller: Caller | None = None
        self._last_proxy: tuple[object, Any] = (object(), None)
        _by_name[name] = self
        integration.register_variables(name, self._definition.integrations)
        discovery.announce(self._definition)

    def invoke(self, timeout: float = 15.0) -> D:
        """A stand-in for the driver. Each call on it runs in a worker, within `timeout` seconds."""
        last_timeout, proxy = self._last_proxy
        # A view mostly passes one constant, and so the same object each time.
        if timeout is not last_timeout:
            self._last_proxy = timeout, (proxy := Proxy((self._call, check_timeout(timeout))))
        return proxy  # type: ignore[no-any-return]

    def ainvoke(self, timeout: float = 15.0) -> Any:
        """``invoke`` for asyncio. Use ``await`` on each call, or ``async for`` on a generator."""
        return Proxy((lambda *call: AsyncCall(self._call_async(*call)), check_timeout(timeout)))

    def broadcast(self, timeout: float = 15.0) -> Any:
        """Each call on it runs once on every started worker, and returns a list of the results.

        If any fails, the first error is raised after all have ended.
        """
        return Proxy((self._broadcast, check_timeout(timeout)))

    def session(self, timeout: float = 15.0) -> contextlib.AbstractContextManager[D]:
        """One worker for all the calls in a ``with`` block. `timeout` covers the whole block."""
        return self._session(check_timeout(timeout))  # type: ignore[no-any-return]

    def asession(self, timeout: float = 15.0) -> contextlib.AbstractAsyncContextManager[Any]:
        """``session`` for ``async with``."""
        return self._session(check_timeout(timeout))  # type: ignore[no-any-return]

    @overload
    def offload(self, fn: Callable[P, R], *, timeout: float = 15.0) -> Callable[P, R]: ...
    @overload
    def offload(self, *, timeout: float = 15.0) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
    def offload(self, fn: Any = None, *, timeout: float = 15.0) -> Any:
        """Make a function run in a worker, within `timeout` seconds, whenever it is called."""
        return _offload(make_offloaded, self._call, fn, timeout)

    @overload
    def aoffload(
        self, fn: Callable[P, R], *, timeout: float = 15.0
    ) -> Callable[P, Coroutine[Any, Any, R]]: ...
    @overload
    def aoffload(
        self, *, timeout: float = 15.0
    ) -> Callable[[Callable[P, R]], Callable[P, Coroutine[Any, Any, R]]]: ...
    def aoffload(self, fn: Any = None, *, timeout: float = 15.0) -> Any:
        """``offload`` for asyncio. It takes a plain function, and returns one to ``await``."""
        return _offload(make_async_offloaded, self._call_async, fn, timeout)

    def worker_info(self) -> list[WorkerInfo]:
        """The pool's started workers, as they are now."""
        return self._current_caller().transport.worker_info()

    def _call(self, invocation: Invocation, timeout: float) -> Any:
        if (caller := self._caller) is not None and not caller.transport.is_closed:
            return caller.call(invocation, timeout, monotonic())
        caller, arrival = self._connect(timeout)
        return caller.call(invocation, timeout, arrival)

    async def _call_async(self, invocation: Invocation, timeout: float) -> Any:
        caller, arrival = self._connect(timeout)
        return await caller.call_async(invocation, timeout, arrival)

    def _broadcast(self, invocation: Invocation, timeout: float) -> Any:
        caller, arrival = self._connect(timeout)
        return caller.broadcast(invocation, timeout, arrival)

    def _session(self, timeout: float) -> Any:
        def open_session(waiter: Any) -> Any:
            caller, arrival = self._connect(timeout)
            return caller.open_session(waiter, timeout, arrival)

        with import_lock:
            from .sessions import SessionBlock

        return SessionBlock(open_session)

    def _connect(self, timeout: float) -> "tuple[Caller, float]":
        """The caller, and the time at which a call made now counts as arrived."""
        arrival = monotonic()
        if (caller := self._caller) is not None and not caller.transport.is_closed:
            return caller, arrival
        if context.worker_of == self._settings.name:
            raise calls_own_pool(self._settings.name)
        caller = self._current_caller()
        # The first call's imports are part of its budget, but never the whole of it.
        return caller, max(arrival, monotonic() - timeout / 2)

    def _current_caller(self) -> "Caller":
        if (caller := self._caller) is not None and not caller.transport.is_closed:
            return caller
        if self._falls_back():
            with import_lock:
                from .inline import fallback_for

            return self._make_caller(fallback_for(self._definition))
        with import_lock:
            from .directory import transport_for

        caller = self._make_caller(transport_for(self._settings))
        # A worker may read its own pool's table, but its calls must still be refused.
        if context.worker_of != self._settings.name:
            self._caller = caller
        return caller

    def _falls_back(self) -> bool:
        """Never in a gunicorn worker, where an inline call would block every request."""
        server = os.environ.get("SERVER_SOFTWARE", "")
        is_gunicorn = "gunicorn.arbiter" in sys.modules and server.startswith("gunicorn")
        return self._fallback is not None and not context.bindings() and not is_gunicorn

    def _make_caller(self, transport: "Transport") -> "Caller":
        with import_lock:
            from .caller import Caller

        return Caller(transport, self._settings, self._definition.integrations)

    if not TYPE_CHECKING:
        invoke, ainvoke, broadcast = map(_NeedsParentheses, (invoke, ainvoke, broadcast))

        def __getattr__(self, name: str) -> Any:
            hint = f" To call the driver's method, write pool.invoke().{name:.100}(...)."
            raise AttributeError(
                f"SyncInvoker has no attribute {quote(name)}.{hint * (name[:1] != '_')}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self._settings.name,)

    def __repr__(self) -> str:
        return f"<SyncInvoker {self._settings.name!r}>"


def _named(name: str) -> SyncInvoker[Any]:
    return _by_name[name]


def definition_of(invoker: SyncInvoker[Any]) -> discovery.PoolDefinition:
    return invoker._definition


def client_of(invoker: SyncInvoker[Any]) -> "Client":
    """Raises PoolUnavailable if the pool is not running."""
    with import_lock:
        from .directory import client_for

    return client_for(invoker._settings)


@contextlib.contextmanager
def redirected(invoker: SyncInvoker[Any], transport: "Transport") -> Iterator[None]:
    """Send the pool's calls through `transport` while the block runs."""
    outer, invoker._caller = invoker._caller, invoker._make_caller(transport)
    try:
        yield
    finally:
        invoker._caller = outer


def _offload(make: Callable[..., Any], call: Callable[..., Any], fn: Any, timeout: float) -> Any:
    budget = check_timeout(timeout)
    if fn is None:
        return lambda fn: _offload(make, call, fn, budget)
    if not callable(fn):
        raise TypeError(
            f"offload takes a function, not {quote(fn)}. Write offload(fn), or offload(timeout=5)."
        )
    return make(call, fn, budget)


def _check_errors(reset_on: Any) -> tuple[type[BaseException], ...]:
    is_several = isinstance(reset_on, Iterable) and not isinstance(reset_on, str)
    kinds = tuple(reset_on) if is_several else (reset_on,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise ConfigError(
            f"reset_on is {quote(reset_on)}. Pass exception classes, such as (OperationalError,)."
        )
    return kinds
