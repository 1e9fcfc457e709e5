"""The task classes and jobs of a queue, and the checks on them."""

import difflib
import inspect
import json
import weakref
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from .._core import integration
from .._core.errors import ConfigError
from .._os.log import log
from ._config import Options, QueueConfig
from ._job import Job
from ._task import Task
from ._values import to_json

Work = type[Task] | Job[..., Any]

_ATTRIBUTES = ("concurrency", "item_timeout", "idempotent")
_OPTIONS = [each.name for each in fields(Options) if each.name != "is_job"]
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
_NEVER_RUN = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)

# Here a worker finds its queue, after it has imported the user's modules.
by_identity: "weakref.WeakValueDictionary[str, Registry]" = weakref.WeakValueDictionary()


class Registry:
    """Holds the user's code by name, and keeps the queue's configuration in step with it."""

    def __init__(self, config: QueueConfig, integrations: Iterable[integration.Entry]) -> None:
        self._config = config
        self.integrations = integration.load(integrations)
        self.work: dict[str, Work] = {}
        #: In a worker, the task or job that it is running.
        self.running_id: int | None = None
        by_identity[config.identity] = self

    def add_task(self, kind: type[Task], given: dict[str, Any]) -> None:
        if not (isinstance(kind, type) and issubclass(kind, Task)):
            raise ConfigError(
                f"{kind!r} is not a task. Subclass gsyncinvoke.tasks.Task, or use @tasks.job for "
                "a function. Give options by keyword."
            )
        name = kind.__name__
        if kind.items is Task.items or kind.do is Task.do:
            raise ConfigError(f"{name} is incomplete. Define both items(self) and do(self, item).")
        _check_runs(f"{name}.do", kind.do)
        inherited = {each: getattr(kind, each) for each in _ATTRIBUTES if given[each] is None}
        on_end = self._describe_on_end(name, given["on_end"])
        self._add(kind, Options(**{**given, **inherited, "on_end": on_end}))
        _warn_of_attributes(kind, given)

    def add_job(self, job: Job[..., Any], given: dict[str, Any]) -> None:
        _check_runs(job.__name__, job._function)
        self._add(job, Options(is_job=True, **given))

    def name_of(self, task: object) -> str:
        name = task.__name__ if isinstance(task, (type, Job)) else task
        if not isinstance(name, str) or name not in self.work:
            raise ConfigError(
                f"No task named {name!r} is registered; this queue has "
                f"{', '.join(self.work) or 'none'}. Pass a class that is decorated with "
                "@tasks.register, a function that is decorated with @tasks.job, or its name."
            )
        return name

    def version_of(self, name: str) -> int:
        """0 if nothing of that name is registered."""
        return self._config.options[name].version if name in self.work else 0

    def make_row(self, task: object, params: Any) -> dict[str, Any]:
        """The columns of a new task that follow from its code and its parameters."""
        name, params = self.name_of(task), {} if params is None else params
        text, options = to_json(params, "params"), self._config.options[name]
        if isinstance(job := self.work[name], Job):
            try:
                args, kwargs = job._to_arguments(params)
                job._to_params(tuple(args), kwargs)
            except TypeError as error:
                raise ConfigError(
                    f"params do not fit {name}{job._signature}: {error}. Pass a dict of its "
                    "arguments by name."
                ) from None
        return {
            "name": name,
            "params": text,
            "is_job": int(options.is_job),
            "version": options.version,
            "on_end": options.on_end,
        }

    def _add(self, work: Work, options: Options) -> None:
        name = work.__name__
        options.check(name)
        modules = self.work.get(name, work).__module__, work.__module__
        if modules[0] != modules[1] and "__main__" not in modules:
            raise ConfigError(
                f"Both {modules[0]} and {modules[1]} register a task named {name}. Rename one."
            )
        self.work[name] = work
        self._config.options[name] = options

    def _describe_on_end(self, name: str, job: object) -> str | None:
        if job is None:
            return None
        if not isinstance(job, Job) or self.work.get(job.__name__) is not job:
            raise ConfigError(
                f"{name}.on_end is {job!r}. Pass a function that is decorated with this queue's "
                "@tasks.job."
            )
        try:
            ((argument, value),) = job._to_params((0,), {}).items()
        except TypeError:
            value = None
        if value != 0:
            raise ConfigError(
                f"{name}.on_end is given only the task's id. Define it as {job.__name__}(task_id)."
            )
        version = self._config.options[job.__name__].version
        return json.dumps({"name": job.__name__, "version": version, "argument": argument})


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
        close = difflib.get_close_matches(attribute, _OPTIONS, 1, 0.82)
        option = _OTHER_NAMES.get(attribute) or next(iter(close), None)
        if option is not None and given[option] in (None, getattr(Options, option)):
            log.warning(
                "%s.%s is not a setting, and gsyncinvoke ignores it. Did you mean "
                "@tasks.register(%s=%r)?",
                *(kind.__name__, attribute, option, value),
            )
