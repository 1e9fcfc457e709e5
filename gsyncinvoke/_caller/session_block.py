"""What `session` and `asession` return."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from .._core.errors import ConfigError
from .._core.message import Invocation
from .caller import Caller
from .proxies import AsyncCall, Proxy
from .session import Session
from .streams import unwrap, unwrap_async
from .transport import Reply
from .waiters import Steps, Waiter, make_waiter

T = TypeVar("T")


class SessionBlock(Generic[T]):
    """The context manager of a session, for `with` or for `async with`."""

    def __init__(self, connect: Callable[[float], tuple[Caller, float]], timeout: float) -> None:
        """`connect` returns the caller, and the time at which the session counts as arrived."""
        self._connect = connect
        self._timeout = timeout
        self._session: Session | None = None

    def __enter__(self) -> T:
        waiter = make_waiter()
        session = self._session = unwrap(*waiter.run(self._open(waiter)))
        return cast(T, Proxy((_call_in_session, session)))

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        unwrap(*make_waiter().run(self._close(error)))

    async def __aenter__(self) -> Any:
        from .async_waiter import AsyncWaiter

        waiter = AsyncWaiter()
        session = self._session = unwrap(*await waiter.run(self._open(waiter)))
        return Proxy((lambda *call: AsyncCall(_call_in_async_session(*call)), session))

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        from .async_waiter import AsyncWaiter

        unwrap(*await AsyncWaiter().run(self._close(error)))

    def _open(self, waiter: Waiter) -> Steps[Reply]:
        if self._session is not None:
            raise ConfigError("This session has been entered already. Call session() again.")
        caller, arrival = self._connect(self._timeout)
        return caller.open_session(waiter, self._timeout, arrival)

    def _close(self, error: BaseException | None) -> Steps[Reply]:
        assert self._session is not None
        return self._session.close(error)


def _call_in_session(invocation: Invocation, session: Session) -> Any:
    return unwrap(*make_waiter().run(session.call((*invocation, ()))))


async def _call_in_async_session(invocation: Invocation, session: Session) -> Any:
    from .async_waiter import AsyncWaiter

    return unwrap_async(*await AsyncWaiter().run(session.call((*invocation, ()))))
