"""SyncInvoker: what the user's code holds."""

import weakref
from collections.abc import Callable
from time import monotonic
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    cast,
    overload,
)

from .._core import context, discovery
from .._core.driver import Driver
from .._core.errors import ConfigError
from .._core.settings import Settings, check_timeout
from .._protocol.report import WorkerInfo
from .offload import make_offloaded

if TYPE_CHECKING:
    import typing_extensions

    from .client import Client

    # With a default, a pool that has no driver needs no annotation.
    D = typing_extensions.TypeVar("D", bound=Driver, default=Driver)
else:
    D = TypeVar("D", bound=Driver)
P = ParamSpec("P")
R = TypeVar("R")

# Action, function (None: the driver's method of that name), arguments, keyword arguments.
Message = tuple[str, Any, tuple[Any, ...], dict[str, Any]]


class Transport(Protocol):
    def call(self, settings: Settings, message: Message, timeout: float, arrival: float) -> Any: ...
    def worker_info(self) -> list[WorkerInfo]: ...


_by_name: "weakref.WeakValueDictionary[str, SyncInvoker[Any]]" = weakref.WeakValueDictionary()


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
    ) -> None:
        is_class = isinstance(driver, type)
        if driver is not None and not (
            issubclass(driver, Driver) if isinstance(driver, type) else callable(driver)
        ):
            raise ConfigError(
                f"driver is {driver!r}. Pass a subclass of gsyncinvoke.Driver (the class, not an "
                "instance), or a function that returns an instance of one."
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
        )
        self._definition = discovery.PoolDefinition(self._settings, driver or Driver)
        self._transport: Transport | None = None
        _by_name[name] = self
        discovery.announce(self._definition)

    def invoke(self, timeout: float = 15.0) -> D:
        """A stand-in for the driver. Each call on it runs in a worker, within `timeout` seconds."""
        return cast(D, _Proxy((self, check_timeout(timeout))))

    @overload
    def offload(self, fn: Callable[P, R], *, timeout: float = 15.0) -> Callable[P, R]: ...
    @overload
    def offload(self, *, timeout: float = 15.0) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
    def offload(self, fn: Any = None, *, timeout: float = 15.0) -> Any:
        """Make a function run in a worker, within `timeout` seconds, whenever it is called."""
        budget = check_timeout(timeout)
        if fn is None:
            return lambda fn: self.offload(fn, timeout=budget)
        if not callable(fn):
            raise TypeError(
                f"offload takes a function, not {fn!r}. Write offload(fn), or offload(timeout=5)."
            )
        return make_offloaded(self, fn, budget)

    def worker_info(self) -> list[WorkerInfo]:
        """The pool's started workers, as they are now."""
        return (self._transport or self._client()).worker_info()

    def _call(self, message: Message, timeout: float) -> Any:
        arrival = monotonic()
        if (transport := self._transport) is None:
            transport = self._connect()
            # The first call's imports are part of its budget, but never the whole of it.
            arrival = max(arrival, monotonic() - timeout / 2)
        return transport.call(self._settings, message, timeout, arrival)

    def _connect(self) -> Transport:
        name = self._settings.name
        if context.worker_of == name:
            raise calls_own_pool(name)
        client = self._client()
        client.invokers.add(self)
        self._transport = client
        return client

    def _client(self) -> "Client":
        # Imported late, so that importing gsyncinvoke loads nothing that gevent patches.
        from .directory import client_for

        return client_for(self._settings)

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self._settings.name,)

    def __repr__(self) -> str:
        return f"<SyncInvoker {self._settings.name!r}>"


def calls_own_pool(name: str) -> ConfigError:
    return ConfigError(
        f"A worker of pool {name!r} called invoke() on its own pool, which could wait for itself. "
        "Call the method directly: self.method(...)."
    )


def _named(name: str) -> SyncInvoker[Any]:
    return _by_name[name]


class _Proxy:
    """Has no names of its own, so that none can hide one of the driver's."""

    __slots__ = ("__target",)

    def __init__(self, target: tuple[SyncInvoker[Any], float]) -> None:
        self.__target = target

    def __getattribute__(self, action: str) -> Any:
        if action[:2] == "__" == action[-2:]:
            return object.__getattribute__(self, action)
        invoker, timeout = object.__getattribute__(self, "_Proxy__target")
        return lambda *args, **kwargs: invoker._call((action, None, args, kwargs), timeout)
