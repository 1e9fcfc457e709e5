"""Calls that run in the caller's own process: in a test, or as a pool's fallback."""

import contextlib
import math
import os
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextvars import Context, ContextVar
from dataclasses import replace
from typing import Any

from .._core import integration
from .._core.batching import batched_methods
from .._core.discovery import PoolDefinition, resolve
from .._core.driver import Deadline, Driver, Worker
from .._core.errors import calls_own_pool
from .._core.worker_info import WorkerInfo
from .._os import native
from .._os.log import log
from .._protocol import codec, remote_errors
from .._protocol.codec import Payload
from .._protocol.frames import ABORT, FAILURE, VALUE, Reply
from .._worker.batches import BatchRun
from .._worker.hosted_driver import HostedDriver, is_method
from .batches import read_answer
from .call import ANSWERED, HELD, Call
from .waiters import Steps

# The pools whose drivers the running code is inside.
_inside: ContextVar[tuple["Inline", ...]] = ContextVar("gsyncinvoke_inline", default=())


class _InlineWorker:
    """A driver that stands in for a worker process."""

    def __init__(
        self, definition: PoolDefinition, index: int, inside: tuple["Inline", ...]
    ) -> None:
        self.is_busy = False
        self.deadline = Deadline()
        self._arguments = definition, Worker(index, os.getpid()), self.deadline
        self._inside = inside
        self.build()

    def build(self) -> None:
        # As in a real worker, none of the caller's context variables, such as flask.request.
        context = Context()
        context.run(_inside.set, self._inside)
        integration.prepare(self._arguments[0].integrations, inline=True)
        self.hosted = HostedDriver(*self._arguments, context, _is_method_or_mock)

    def stop(self) -> None:
        """Logs an error of the stop hook, since there is no caller to raise it to."""
        try:
            self.hosted.stop()
        except Exception:
            log.exception("on_worker_stop raised")


class Inline:
    """The transport of `inline`. Calls that overlap each get a driver of their own."""

    def __init__(self, definition: PoolDefinition, driver: Driver | None) -> None:
        self.is_closed = False
        self._definition = definition
        self._limit = definition.settings.max_message_size
        self._driver = driver
        self._workers: list[_InlineWorker] = []
        self._is_retired = False
        self._held: dict[Call, _InlineWorker] = {}
        self._add_worker()

    def perform(self, call: Call) -> Steps[Reply]:
        yield from ()
        message = self._load(call.payload, call.action, is_result=False)
        if self in _inside.get():
            _, target, args, kwargs, _ = message
            if target is None:
                raise calls_own_pool(call.pool)
            function = resolve(target) if isinstance(target, str) else target
            return VALUE, function(*args, **kwargs)
        idle = (each for each in self._workers if not each.is_busy)
        worker = next(idle, None) if call.slot is None else self._workers[call.slot]
        worker = worker or self._add_worker()
        worker.is_busy = True
        worker.deadline.set(call.deadline)
        call.deadline = math.inf
        self._held[call] = worker
        if call.is_method and call.action in batched_methods(type(worker.hosted.driver)):
            batch = BatchRun(call.action, self._limit)
            batch.load([codec.pack(call.payload)])
            (answer,) = self._run(call, batch.run, worker.hosted, 0.0)
            return read_answer(call.action, *answer)
        return self._step(call, worker.hosted.start, message, 0.0)

    def perform_everywhere(self, call: Call) -> Steps[list[Reply]]:
        replies = []
        idle: list[int | None] = [n for n, each in enumerate(self._workers) if not each.is_busy]
        for slot in idle or [None]:
            copy = call.copy_for(slot)
            replies.append((yield from self.perform(copy)))
            self.abandon(copy)
        return replies

    def resume(self, call: Call, kind: int, action: str, payload: Payload) -> Steps[Reply]:
        yield from ()
        call.action = action
        value = self._load(payload, action, is_result=False)
        return self._step(call, self._held[call].hosted.resume, kind, value)

    def abandon(self, call: Call) -> None:
        if call in self._held:
            self._step(call, self._held[call].hosted.resume, ABORT, None)
        call.close()

    def worker_info(self) -> list[WorkerInfo]:
        idle = WorkerInfo(0, os.getpid(), True, "idle", None, None, 0, 0, 0, 0, 0)
        busy = replace(idle, is_available=False, state="busy")
        return [
            replace(busy if worker.is_busy else idle, index=index)
            for index, worker in enumerate(self._workers)
        ]

    def close(self) -> None:
        self.is_closed = True
        for call in list(self._held):
            self.abandon(call)
        while self._workers:
            self._workers.pop().hosted.stop()

    def retire(self, pid: int) -> None:
        """Stop each driver when it is idle. A fork must leave its parent's connections alone."""
        self._is_retired = True
        for worker in self._workers:
            if pid == os.getpid() and not worker.is_busy:
                worker.stop()

    def _add_worker(self) -> _InlineWorker:
        definition = self._definition
        if (driver := self._driver) is not None:
            definition = replace(definition, factory=lambda: driver)
        worker = _InlineWorker(definition, len(self._workers), (*_inside.get(), self))
        self._workers.append(worker)
        return worker

    def _run(self, call: Call, step: Any, *args: Any) -> Any:
        worker = self._held[call]
        hosted = worker.hosted
        try:
            with _no_event_loop():
                return step(*args)
        finally:
            call.stage = HELD if hosted.is_pinned else ANSWERED
            if not hosted.is_pinned:
                del self._held[call]
                if self._is_retired:
                    worker.stop()
                elif hosted.needs_rebuild:
                    hosted.stop()
                    worker.build()
                worker.is_busy = False

    def _step(self, call: Call, step: Any, *args: Any) -> Reply:
        hosted = self._held[call].hosted
        kind, value = self._run(call, step, *args)
        if kind != FAILURE:
            payload = codec.encode(value, self._limit, call.action)
            return kind, self._load(payload, call.action, is_result=True)
        if not isinstance(value, Exception):
            raise value  # Such as pytest's own, or Ctrl-C at a breakpoint.
        payload = remote_errors.encode(value, self._limit, may_have_run=hosted.has_started)
        return kind, remote_errors.decode(self._load(payload, call.action, is_result=True))

    def _load(self, payload: Payload, action: str, *, is_result: bool) -> Any:
        data, files = codec.pack(payload)
        if files:
            # A call's files are closed by being dropped. A real worker shows no warning for that.
            warnings.filterwarnings("ignore", "", ResourceWarning, r"gsyncinvoke\.|tempfile")
        try:
            return codec.unpack(data, files)
        except codec.PICKLE_ERRORS as error:
            raise codec.unreadable(action, error, is_result=is_result) from error


class _Fallbacks(dict[tuple[int, int], Inline]):
    """One thread's transports, by process and pool."""


_this_thread = native._original("_thread", "_local")()


def fallback_for(definition: PoolDefinition) -> Inline:
    """Each thread has drivers of its own until it ends, as a connection may be tied to a thread."""
    fallbacks = vars(_this_thread).setdefault("fallbacks", _Fallbacks())
    if (transport := fallbacks.get(key := (os.getpid(), id(definition)))) is None:
        transport = fallbacks[key] = Inline(definition, None)
        weakref.finalize(fallbacks, transport.retire, os.getpid())
    return transport  # type: ignore[no-any-return]


@contextlib.contextmanager
def _no_event_loop() -> Iterator[None]:
    """A real worker has no running loop, so a method may start one, or use Django's ORM."""
    with contextlib.ExitStack() as stack:
        asyncio = sys.modules.get("asyncio")
        if asyncio is not None and (loop := asyncio._get_running_loop()) is not None:
            # From Python 3.14, a thread has one current task, whichever loop that belongs to.
            if (task := asyncio.current_task()) is not None:
                asyncio._leave_task(loop, task)
                stack.callback(asyncio._enter_task, loop, task)
            asyncio._set_running_loop(None)
            stack.callback(asyncio._set_running_loop, loop)
        yield


def _is_method_or_mock(member: object) -> bool:
    return is_method(member) or (callable(member) and type(member).__module__ == "unittest.mock")
