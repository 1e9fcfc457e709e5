"""The drivers that run the user's tasks and jobs in a worker."""

import contextlib
import contextvars
import functools
import inspect
import mmap
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, TypeVar

from ..._core import integration
from ..._core.driver import Driver, RunningCall, Worker, current_call
from ..._core.errors import ConfigError
from .._job import Job
from .._registry import Registry
from .._task import SlowDown, Task
from .._values import LARGEST_VALUE, parse_json, to_json
from .item_error import ItemError

T = TypeVar("T")

_CHUNK = 5000
# Towards max_items, an item counts once for each so many bytes or part of that.
_BYTES_OF_ONE = 1024


class TaskDriver(Driver):
    """One instance of the user's task."""

    def __init__(self, registry: Registry, task: dict[str, Any]) -> None:
        kind = registry.work[task["name"]]
        assert isinstance(kind, type)
        self._name = task["name"]
        self._integrations = registry.integrations
        self._slow_start: ItemError | None = None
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
            self._slow_start = ItemError.of(error)._replace(is_from_start=True)

    def on_worker_stop(self) -> None:
        if self._slow_start is None:
            with integration.around_hooks(self._integrations):
                self._task.on_worker_stop()

    def items(self, limit: int) -> Iterator[list[str] | ItemError]:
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
            except Exception as error:
                yield ItemError.of(error)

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

    def do(self, item: str) -> ItemError | None:
        if self._slow_start is not None:
            return self._slow_start
        try:
            result = _surround(self, self._name, self._task.do, parse_json(item))
        except Exception as error:
            return ItemError.of(error)
        if result is None:
            return None
        if result is False:
            return ItemError("do() returned False", is_final=True)
        return _check_has_run(result, "do()")

    def do_several(
        self, items: list[str], until: float, path: str, cell: int
    ) -> tuple[int, ItemError | None]:
        """Run the first item, and more while each succeeds and the time `until` has not come.

        Returns how many succeeded, and the next one's error if it ran. That cell of the file shows
        the position, so that the runner knows it even if this process hangs or dies.
        """
        positions = map_positions(path)
        for position, item in enumerate(items):
            # Before the clock is read. So after `until`, no item past the one shown can start.
            positions[cell] = position
            if position and monotonic() > until:
                return position, None
            if (error := self.do(item)) is not None:
                return position, error
        return len(items), None


class JobDriver(Driver):
    """Runs any of a queue's jobs."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._integrations = registry.integrations

    def run(self, name: str, job_id: int, params: str) -> str | ItemError:
        """Returns the result as JSON."""
        job, self._registry.running_id = self._registry.work[name], job_id
        assert isinstance(job, Job)
        try:
            args, kwargs = job._to_arguments(parse_json(params))
        except (TypeError, ValueError) as error:
            return ItemError(f"Its stored parameters are damaged ({error}).", is_final=True)
        try:
            result = _surround(self, name, lambda: job(*args, **kwargs))
        except Exception as error:
            return ItemError.of(error)
        try:
            return _check_has_run(result, name) or to_json(result, "The job ran, but its result")
        except ConfigError as error:
            return ItemError(str(error), is_final=True)


def _open_positions(path: str) -> memoryview:
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("I")


map_positions = functools.lru_cache(maxsize=1)(_open_positions)


def _call(work: Callable[..., T], *args: Any) -> T:
    return work(*args)


def _surround(driver: TaskDriver | JobDriver, name: str, work: Callable[..., T], *args: Any) -> T:
    if not (integrations := driver._integrations):
        return work(*args)

    def surrounded() -> T:
        current_call.set(RunningCall(name, driver.request, 0.0))
        with integration.Surroundings(integrations):
            return work(*args)

    # In a copy, so that nothing that one item sets reaches the next.
    return contextvars.copy_context().run(surrounded)


def _check_has_run(result: object, name: str) -> ItemError | None:
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        text = f"{name} did not run. Write it with no `async` and no `yield`."
        return ItemError(text, is_final=True)
    return None


def _too_many(limit: int) -> ConfigError:
    return ConfigError(
        f"There are more than {limit:,} items, where an item counts once for each KiB that it "
        "takes. If items() is not endless, raise the limit: @tasks.register(max_items=...)."
    )
