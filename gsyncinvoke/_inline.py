"""Calls that run in the caller's own process, for tests."""

import os
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from ._caller.invoker import Message, calls_own_pool
from ._caller.stream import open_stream
from ._core.discovery import PoolDefinition, resolve
from ._core.driver import Worker
from ._core.settings import Settings
from ._protocol import codec, remote_errors
from ._protocol.report import WorkerInfo
from ._worker.alarm import NoAlarm
from ._worker.call_runner import CallRunner, Steps, advance

T = TypeVar("T")

_running: ContextVar[tuple["Inline", ...]] = ContextVar("gsyncinvoke_inline", default=())


class Inline:
    """A driver serves one call at a time here too, so overlapping calls each get their own."""

    def __init__(self, definition: PoolDefinition) -> None:
        self._definition = definition
        self._limit = definition.settings.max_message_size
        self._engines: list[CallRunner] = []
        self._idle = [self._start()]

    def call(self, settings: Settings, message: Message, timeout: float, arrival: float) -> Any:
        action, target, args, kwargs = message
        if self in _running.get():
            if target is None:
                raise calls_own_pool(settings.name)
            return (resolve(target) if isinstance(target, str) else target)(*args, **kwargs)
        message = _copy(codec.encode_call(message, self._limit), "An argument of the call")
        engine = self._idle.pop() if self._idle else self._start()
        engine.alarm.set(arrival + timeout)
        run = _Run(self, engine, action, engine.perform(*message))
        is_stream = False
        try:
            is_stream, value = run.step()
            return open_stream(run) if is_stream else value
        finally:
            if not is_stream:
                run.close()

    def worker_info(self) -> list[WorkerInfo]:
        return [
            WorkerInfo(
                index, os.getpid(), idle, "idle" if idle else "busy", None, None, 0, 0, 0, 0, 0
            )
            for index, idle in enumerate(engine in self._idle for engine in self._engines)
        ]

    def close(self) -> None:
        while self._engines:
            self._engines.pop().driver.on_worker_stop()

    def _start(self) -> CallRunner:
        worker = Worker(len(self._engines), os.getpid())
        self._engines.append(engine := CallRunner(self._definition.factory, worker, NoAlarm()))
        return engine

    def inside(self, fn: Callable[..., T], *args: Any) -> T:
        token = _running.set((*_running.get(), self))
        try:
            return fn(*args)
        finally:
            _running.reset(token)


class _Run:
    def __init__(self, inline: Inline, engine: CallRunner, action: str, steps: Steps) -> None:
        self._inline = inline
        self._engine = engine
        self._action = action
        self._steps = steps

    def step(self) -> tuple[bool, Any]:
        limit, failure = self._inline._limit, None
        try:
            more, value = self._inline.inside(advance, self._steps)
        except Exception as error:
            failure = remote_errors.pack(error, limit)
        if failure is not None:
            raise remote_errors.unpack(failure)
        payload = codec.encode_result(value, limit, self._action)
        return more, _copy(payload, f"The result of {self._action!r}")

    def close(self) -> None:
        try:
            self._inline.inside(self._steps.close)
        finally:
            self._inline._idle.append(self._engine)


def _copy(payload: codec.Payload, what: str) -> Any:
    try:
        return pickle.loads(b"".join(payload[0]))
    except Exception as error:
        raise codec.unreadable(what, error) from error
