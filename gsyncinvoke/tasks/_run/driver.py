"""The driver that runs a task's code in a worker. It answers in plain strings, since the task's
own process imports none of the user's code."""

import inspect
import json
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

from ..._core import discovery
from ..._core.driver import Driver, Worker
from ..._core.errors import ConfigError, InvokeTimeout, PoolBusy, WorkerLost
from ..._core.text import describe_error
from ..._protocol.runtime import Runtime
from .._queue import TaskQueue
from .._task import Task
from .._values import LARGEST_VALUE, parse_json, to_json

_CHUNK = 5000
_LONGEST_ERROR = 2**16


class ItemError(NamedTuple):
    error: str
    where: str = ""  # the line of the user's method, for the log
    in_doubt: bool = False


def task_spec_path(runtime: Runtime) -> str:
    return f"{runtime.path}/task"


def make_factory(place: tuple[Runtime, list[str]]) -> Callable[[], Driver]:
    runtime, modules = place
    with open(task_spec_path(runtime), encoding="utf-8") as file:
        task_spec = json.load(file)
    for found in discovery.discover(modules):
        if isinstance(found, discovery.ServiceDefinition) and found.identity == task_spec["url"]:
            kind = cast(TaskQueue, found.source)._classes.get(task_spec["name"])
            if kind is not None:
                return partial(TaskDriver, kind, task_spec)
    raise ConfigError(f"Importing {', '.join(modules)} no longer registers {task_spec['name']}.")


class TaskDriver(Driver):
    def __init__(self, kind: type[Task], task_spec: dict[str, Any]) -> None:
        # In this order, so that a subclass's own __init__ sees the parameters.
        self._task = kind.__new__(kind)
        Task.__init__(
            self._task,
            parse_json(task_spec["params"]),
            owner=task_spec["owner"],
            id=task_spec["id"],
        )
        kind.__init__(self._task)

    def on_worker_start(self, worker: Worker) -> None:
        self._task.on_worker_start(worker)

    def on_worker_stop(self) -> None:
        self._task.on_worker_stop()

    def items(self) -> Iterator[list[str] | ItemError]:
        """Lists of items as JSON, and then a item_error if there is one."""
        chunk: list[str] = []
        size = 0
        try:
            found = self._task.items()
            if found is None or isinstance(found, (str, bytes)):
                raise ConfigError(f"It returned {type(found).__name__}. Return or yield the items.")
            for item in found:
                chunk.append(to_json(item, "An item"))
                size += len(chunk[-1])
                if len(chunk) == _CHUNK or size >= LARGEST_VALUE:
                    yield chunk
                    chunk, size = [], 0
        except Exception as error:
            yield _item_error(error)
        else:
            yield chunk

    def do(self, item: str) -> ItemError | None:
        try:
            result = self._task.do(parse_json(item))
        except Exception as error:
            return _item_error(error)
        if result is None:
            return None
        if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
            return ItemError("do() did not run. Write it with no `async` and no `yield`.")
        return ItemError("do() returned False") if result is False else None


def _item_error(error: Exception) -> ItemError:
    frames = traceback.extract_tb(error.__traceback__, limit=2)[1:]
    places = [f" (at {each.filename}:{each.lineno})" for each in frames if each.name != "to_json"]
    # A call to a pool that was cut off leaves the item as uncertain as a crash does.
    in_doubt = isinstance(error, (InvokeTimeout, WorkerLost)) and not isinstance(error, PoolBusy)
    return ItemError(describe_error(error)[:_LONGEST_ERROR], "".join(places), in_doubt)
