"""The drivers that run the user's tasks and jobs, one at a time."""

import contextlib
import contextvars
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..._core import integration
from ..._core.driver import Driver, RunningCall, Worker, current_call
from ..._core.errors import ConfigError
from ..._core.text import describe_error
from .._endings import NULL, Ending, NoResult, TryError
from .._job import Job
from .._registry import Registry
from .._task import SlowDown, Task
from .._values import LARGEST_VALUE, parse_json, to_json
from . import board
from .board import CurrentJob, JobLink

T = TypeVar("T")

_CHUNK = 5000
# Towards max_items, an item counts once for each so many bytes or part of that.
_BYTES_OF_ONE = 1024
# The alarm raises a SystemExit.
_ENDS_THE_CALL = (SystemExit, KeyboardInterrupt)


#: A worker's answer to `run`, as a plain tuple, which is the quickest to pickle:
#: - the number and the ending of each item that has ended;
#: - the items that go on in threads. A new item that is in neither list has not started;
#: - whether a thread has overrun. It cannot be stopped, so the worker must be replaced.
Report = tuple[list[tuple[int, Ending]], list[int], bool]


class ItemDriver(Driver):
    """What the drivers of tasks and of jobs share."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._integrations = registry.integrations
        #: Gets each exception that the user's code raises.
        self.on_error: Callable[[BaseException], None] = lambda _: None

    def ready(self) -> None:
        """Its answer shows that the worker has started."""

    def run(self, new: list[tuple[int, Any]], until: float, path: str, slot: int) -> Report:
        """Run the first item, and more while each succeeds and the time `until` has not come.

        The board shows how far it has come, even if this process hangs or dies.
        """
        link, ended, pid = board.open_board(path, slot), [], os.getpid()
        remaining = self.request.remaining
        for position in range(len(new)):
            if (chosen := link.begin(position, until)) is None:
                break
            number, message = new[chosen]
            ended.append((number, ending := self.do(number, message, link)))
            if os.getpid() != pid:
                break  # The item has forked, and its child has returned.
            if remaining() <= 0:
                break  # It has caught its timeout, so the board must not show it as done.
            if not (isinstance(ending, str) and link.add_result(ending)) or link.progress():
                break
        return ended, [], False

    def do(self, number: int, message: Any, link: JobLink) -> Ending:
        raise NotImplementedError

    def _try(self, name: str, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> T | TryError:
        try:
            if not self._integrations:
                return work(*args, **kwargs)
            # In a copy, so that nothing that one item sets reaches the next.
            return contextvars.copy_context().run(self._surround, name, work, args, kwargs)
        except _ENDS_THE_CALL:
            raise
        except BaseException as error:
            return self._describe(name, error)

    def _surround(self, name: str, work: Callable[..., T], args: Any, kwargs: Any) -> T:
        current_call.set(RunningCall(name, self.request, 0.0))
        with integration.Surroundings(self._integrations):
            return work(*args, **kwargs)

    def _describe(self, name: str, error: BaseException) -> TryError:
        self.on_error(error)
        return TryError.of(error, self._registry.retry_on.get(name, (Exception,)))


class TaskDriver(ItemDriver):
    """One instance of the user's task."""

    def __init__(self, registry: Registry, task: dict[str, Any]) -> None:
        super().__init__(registry)
        kind = registry.work[task["name"]]
        assert isinstance(kind, type)
        self._name = task["name"]
        self._slow_start: TryError | None = None
        # In this order, so that a subclass's own __init__ sees the parameters.
        self._task = kind.__new__(kind)
        Task.__init__(self._task, parse_json(task["params"]), owner=task["owner"], id=task["id"])
        with integration.around_hooks(self._integrations):
            kind.__init__(self._task)

    def on_worker_start(self, worker: Worker) -> None:
        try:
            with integration.around_hooks(self._integrations):
                self._task.on_worker_start(worker)
        except SlowDown as error:
            self._slow_start = TryError.of(error)._replace(is_from_start=True)

    def on_worker_stop(self) -> None:
        if self._slow_start is None:
            with integration.around_hooks(self._integrations):
                self._task.on_worker_stop()

    def items(self, limit: int) -> Iterator[list[str] | TryError]:
        """Lists of items as JSON, and then an error if there is one."""
        if self._slow_start is not None:
            yield self._slow_start
            return
        chunks = self._list(limit)
        step = contextvars.copy_context().run if self._integrations else _call
        with contextlib.ExitStack() as stack:
            stack.callback(step, chunks.close)
            try:
                while (chunk := step(next, chunks, None)) is not None:
                    yield chunk
            except (*_ENDS_THE_CALL, GeneratorExit):
                raise
            except BaseException as error:
                yield self._describe(self._name, error)

    def _list(self, limit: int) -> Any:
        chunk: list[str] = []
        size, room = 0, limit
        if self._integrations:
            current_call.set(RunningCall(self._name, self.request, 0.0))
        with integration.Surroundings(self._integrations):
            found = self._task.items()
            if found is None or isinstance(found, (str, bytes)):
                raise ConfigError(f"It returned {type(found).__name__}. Return or yield the items.")
            if isinstance(found, (range, list, tuple)) and found[limit : limit + 1]:
                raise _too_many(limit)
            for place, item in enumerate(found, 1):
                chunk.append(text := to_json(item, f"Item number {place}"))
                size += len(text)
                if (room := room - 1 - (len(text) - 1) // _BYTES_OF_ONE) < 0:
                    raise _too_many(limit)
                if len(chunk) == _CHUNK or size >= LARGEST_VALUE:
                    yield chunk
                    chunk, size = [], 0
        yield chunk

    def do(self, number: int, message: str, link: JobLink | None = None) -> Ending:
        if self._slow_start is not None:
            return self._slow_start
        result = self._try(self._name, self._do, message)
        if result is None:
            return NULL
        if result is False:
            return TryError.final("do() returned False")
        return result if isinstance(result, TryError) else _check_has_run(result, "do()") or NULL

    def _do(self, text: str) -> object:
        return self._task.do(parse_json(text))


class JobDriver(ItemDriver):
    """Runs any of a queue's jobs."""

    def do(self, number: int, message: Any, link: JobLink) -> Ending:
        name, params, owner, tries, is_last_try, keeps_result = message
        registry = self._registry
        if name not in registry.work and registry.find_late is not None:
            error = self._try(name, registry.find_late, name)
            if error is not None:
                return error._replace(is_final=True)
        job = registry.work[name]
        assert isinstance(job, Job)
        try:
            args, kwargs = job._to_arguments(parse_json(params))
        except (TypeError, ValueError) as error:
            return TryError.final(f"Its stored parameters are damaged ({error}).")
        registry.running_id = number
        board.running.append(CurrentJob(number, name, owner, tries + 1, is_last_try, link))
        try:
            result = self._try(name, job, *args, **kwargs)
        finally:
            board.running.pop()
        if isinstance(result, TryError):
            return result
        if result is None or not keeps_result:
            return NULL
        try:
            return _check_has_run(result, name) or to_json(result, "its result")
        except ConfigError as error:
            return NoResult.because(error)
        except Exception as error:
            return NoResult.because(f"reading its result raised {describe_error(error)}")


def _call(work: Callable[..., T], *args: Any) -> T:
    return work(*args)


def _check_has_run(result: object, name: str) -> TryError | None:
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        return TryError.final(f"{name} did not run. Write it with no `async` and no `yield`.")
    return None


def _too_many(limit: int) -> ConfigError:
    return ConfigError(
        f"There are more than {limit:,} items, where an item counts once for each KiB that it "
        "takes. If items() is not endless, raise the limit: @tasks.register(max_items=...)."
    )
