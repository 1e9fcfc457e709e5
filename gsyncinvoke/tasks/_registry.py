"""The task classes and jobs of a queue, and the checks on them."""

import contextlib
import difflib
import inspect
import json
import sys
import weakref
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MethodType
from typing import Any

from .._core import integration
from .._core.errors import ConfigError, InvokeTimeout, WorkerLost, quote
from .._integrations import load_integrations
from .._os.log import log
from ._config import DEFAULT_QUEUE, Options, QueueConfig
from ._job import Job
from ._task import Task
from ._values import check_name, to_json

Registered = type[Task] | Job[..., Any]

_ATTRIBUTES = ("concurrency", "item_timeout", "idempotent")
# What other queues call the same options.
_OTHER_NAMES = {
    "max_retries": "retries",
    "max_attempts": "retries",
    "retry_backoff": "retry_delay",
    "default_retry_delay": "retry_delay",
    "rate_limit": "rate",
    "time_limit": "item_timeout",
    "max_workers": "concurrency",
}
_CLASS_PARTS = ("__dict__", "__weakref__", "__annotations__", "__static_attributes__")
_NEVER_RUN = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)

# Here a worker finds its queue, after it has imported the user's modules.
by_identity: "weakref.WeakValueDictionary[str, Registry]" = weakref.WeakValueDictionary()


class Registry:
    """Holds the user's code by name, and keeps the queue's configuration in step with it."""

    def __init__(self, config: QueueConfig, integrations: Iterable[integration.Entry]) -> None:
        self.config = config
        self.integrations = load_integrations(integrations)
        self.work: dict[str, Registered] = {}
        self.retry_on: dict[str, tuple[type[BaseException], ...]] = {}
        # For each name, the module that was running when it was registered, and that run's code.
        self._origins: dict[str, tuple[str, CodeType]] = {}
        #: Imports the module that registers a job of this name, or raises ConfigError.
        self.find_late: Callable[[str], None] | None = None
        #: In a worker, the task or job that it is running.
        self.running_id: int | None = None
        by_identity[config.identity] = self

    def add_task(self, kind: type[Task], name: str | None, given: dict[str, Any]) -> None:
        if not (isinstance(kind, type) and issubclass(kind, Task)):
            raise ConfigError(
                f"{quote(kind)} is not a task. Subclass gsyncinvoke.tasks.Task, or use "
                "@tasks.job for a function. Give options by keyword."
            )
        name = kind.__name__ if name is None else name
        if kind.items is Task.items or kind.do is Task.do:
            raise ConfigError(f"{name} is incomplete. Define both items(self) and do(self, item).")
        _check_runs(f"{name}.do", kind.do)
        inherited = {each: getattr(kind, each) for each in _ATTRIBUTES if given[each] is None}
        on_end = self._describe_on_end(name, given["on_end"])
        self._add(name, kind, {**given, **inherited, "on_end": on_end})
        _warn_of_attributes(kind, given)

    def add_job(self, job: Job[..., Any], given: dict[str, Any]) -> None:
        _check_runs(job._name, job._function)
        self.config.check_queue(given["queue"])
        self._add(job._name, job, {**given, "is_job": True})

    def name_of(self, task: object) -> str:
        """The stored name of a class, a job or a name, which must be registered."""
        name = self.find_name(task)
        if isinstance(name, str) and name not in self.work and self.find_late is not None:
            with contextlib.suppress(ConfigError):
                self.find_late(name)
        if not isinstance(name, str) or name not in self.work:
            raise ConfigError(
                f"No task named {quote(name)} is registered; this queue has "
                f"{', '.join(self.work) or 'none'}. Pass a class that is decorated with "
                "@tasks.register, a function that is decorated with @tasks.job, or its name."
            )
        found = self.work[name]
        if isinstance(task, (type, Job)) and task is not found and not _same_path(task, found):
            raise ConfigError(
                f"{_path(task)} is not registered with this queue, where {name} is "
                f"{_path(found)}. Register it, with a name=... of its own."
            )
        return name

    def find_name(self, task: object) -> Any:
        """What is neither a class nor a job comes back as it is."""
        if isinstance(task, Job):
            return task._name
        if not isinstance(task, type):
            return task
        if task.__name__ in self.work and self.work[task.__name__] is task:
            return task.__name__
        # After a reload, the application may still hold the class from before.
        exact = (name for name, each in self.work.items() if each is task)
        alike = (name for name, each in self.work.items() if _same_path(each, task))
        return next(exact, None) or next(alike, task.__name__)

    def version_of(self, name: str) -> int:
        """0 if nothing of that name is registered."""
        return self.config.options[name].version if name in self.work else 0

    def make_row(self, task: object, params: Any, *, is_checked: bool = False) -> dict[str, Any]:
        """The columns of a new task that follow from its code and its parameters."""
        name, params = self.name_of(task), {} if params is None else params
        text, options = to_json(params, "params"), self.config.options[name]
        if not is_checked and isinstance(job := self.work[name], Job):
            try:
                job._check_params(params)
            except TypeError as error:
                raise ConfigError(
                    f"params do not fit {name}{job._takes}: {error}. Pass a dict of its arguments "
                    "by name."
                ) from None
        row = self._code_of(name)
        row.update(params=text, is_job=int(options.is_job), on_end=options.on_end)
        return row

    def _add(self, name: str, work: Registered, given: dict[str, Any]) -> None:
        check_name("name", name)
        options, retry_on = make_options(name, given)
        origin = _running_module()
        if name in self.work and not _is_again(self.work[name], self._origins[name], work, origin):
            raise ConfigError(
                f"Both {_place(self.work[name])} and {_place(work)} are registered as {name}, so "
                "one would run in place of the other. Give each a name=... of its own."
            )
        self.work[name], self._origins[name], self.retry_on[name] = work, origin, retry_on
        self.config.options[name] = options

    def _describe_on_end(self, name: str, job: object) -> str | None:
        if job is None:
            return None
        if not isinstance(job, Job) or self.work.get(job._name) is not job:
            raise ConfigError(
                f"{name}.on_end is {quote(job)}. Pass a function that is decorated with this "
                "queue's @tasks.job."
            )
        try:
            params = job._to_params((0,), {})
            # Under a decorator that supplies arguments, the first name stands for the first place.
            argument = next(iter(params if isinstance(params, dict) else job._signature.parameters))
            is_fit = job._to_arguments({argument: 0}) == ([0], {})
        except (StopIteration, TypeError):
            is_fit = False
        if not is_fit:
            raise ConfigError(
                f"{name}.on_end is given only the task's id. Define it as {job.__name__}(task_id)."
            )
        return json.dumps({**self._code_of(job._name), "argument": argument})

    def _code_of(self, name: str) -> dict[str, Any]:
        options = self.config.options[name]
        queue = {} if options.queue == DEFAULT_QUEUE else {"queue": options.queue}
        return {"name": name, "version": options.version, **queue}


def make_options(
    name: str, given: dict[str, Any]
) -> tuple[Options, tuple[type[BaseException], ...]]:
    """Also returns `retry_on`, which only a worker can use."""
    retry_on = _check_retry_on(name, given.pop("retry_on", Exception))
    cut_offs = [e.__name__ for e in (InvokeTimeout, WorkerLost) if issubclass(e, retry_on)]
    options = Options(**given, retried_cut_offs=cut_offs)
    options.check(name)
    return options, retry_on


def _check_retry_on(name: str, given: Any) -> tuple[type[BaseException], ...]:
    kinds = tuple(given) if isinstance(given, (list, set, tuple)) else (given,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in kinds):
        raise ConfigError(
            f"{name}.retry_on is {quote(given)}. Give classes of exceptions, such as (OSError,)."
        )
    return kinds


def _running_module() -> tuple[str, CodeType]:
    frame = sys._getframe()
    while frame.f_code.co_name != "<module>" and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_globals.get("__name__", ""), frame.f_code


def _is_again(
    old: Registered, was_in: tuple[str, CodeType], new: Registered, is_in: tuple[str, CodeType]
) -> bool:
    """Whether `new` may take the place of `old`: it is the same, or its module has run again."""
    if was_in[1] is not is_in[1] and was_in[0] == is_in[0]:
        return old.__module__ == new.__module__
    if old.__module__ != new.__module__:
        return _same_path(old, new)
    return _parts(old) == _parts(new)


def _parts(value: object, depth: int = 3) -> object:
    """Equal for what one definition has made twice from the same values, as a factory does."""
    if isinstance(value, Job):
        return _parts(value._function, depth)
    parts: list[object] = []
    if isinstance(value, type) and depth == 3:
        parts = [*value.__bases__, *(v for k, v in vars(value).items() if k not in _CLASS_PARTS)]
    elif isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, FunctionType) and depth:
        parts = [
            value.__code__,
            *(value.__defaults__ or ()),
            *(value.__kwdefaults__ or {}).values(),
        ]
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                parts += [] if name == "__class__" else [cell.cell_contents]
    return [_parts(each, depth - 1) for each in parts] or id(value)


def _same_path(one: Registered, other: Registered) -> bool:
    """A script is imported again under its own name when another module asks for it."""
    modules = {one.__module__, other.__module__} - {"__main__", "__mp_main__"}
    return one.__qualname__ == other.__qualname__ and len(modules) <= 1


def _path(work: Registered) -> str:
    return f"{work.__module__}.{work.__qualname__}"


def _place(work: Registered) -> str:
    code = getattr(inspect.unwrap(work), "__code__", None)
    return _path(work) + (f" (line {code.co_firstlineno})" if code else "")


def _check_runs(name: str, function: object) -> None:
    if any(check(function) for check in _NEVER_RUN):
        raise ConfigError(f"{name} would never run. Write it with no `async` and no `yield`.")


def _warn_of_attributes(kind: type[Task], given: dict[str, Any]) -> None:
    """Never an error, because the attribute may be the user's own."""
    for attribute in dir(kind):
        value = inspect.getattr_static(kind, attribute, None)
        if attribute.startswith("_") or attribute in _ATTRIBUTES:
            continue
        if not isinstance(value, (int, float, str, Job)):
            continue
        close = difflib.get_close_matches(attribute, given, 1, 0.82)
        option = _OTHER_NAMES.get(attribute) or next(iter(close), None)
        if option is not None and given[option] in (None, getattr(Options, option, None)):
            log.warning(
                "%s.%s is not a setting, and gsyncinvoke ignores it. Did you mean "
                "@tasks.register(%s=%r)?",
                *(kind.__name__, attribute, option, value),
            )
