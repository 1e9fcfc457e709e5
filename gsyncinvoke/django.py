"""A backend for Django 6's ``django.tasks``. Each ``@task`` is a job."""

import contextlib
import inspect
import json
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import django
from django.conf import settings
from django.db import connections
from django.utils import timezone

from ._core import context
from ._core.errors import ConfigError, quote
from ._integrations import adding, django_project
from .tasks import ItemFailed, Job, SlowDown, TaskInfo, TaskNotFound, TaskQueue, TaskStatus
from .tasks._config import DEFAULT_QUEUE
from .tasks._endings import TryError
from .tasks._registry import make_options
from .tasks._worker.board import current_job

if django.VERSION < (6,):
    raise ConfigError(
        f"gsyncinvoke.django needs Django 6.0 or later, and this is Django {django.__version__}. "
        'Upgrade it, or use TaskQueue("django://") and @tasks.job.'
    )

from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus, signals
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import TaskError
from django.tasks.exceptions import TaskResultDoesNotExist
from django.utils.json import normalize_json

__all__ = ["Backend"]

_QUEUE_OPTIONS = {*inspect.signature(TaskQueue).parameters}
_JOB_OPTIONS = {*inspect.signature(TaskQueue.job).parameters} - {"self", "function"}
_DEFAULT_WORKERS = inspect.signature(TaskQueue).parameters["job_workers"].default
_STATUSES = {
    TaskStatus.PENDING: TaskResultStatus.READY,
    TaskStatus.PAUSED: TaskResultStatus.READY,
    TaskStatus.RUNNING: TaskResultStatus.RUNNING,
    TaskStatus.DONE: TaskResultStatus.SUCCESSFUL,
    TaskStatus.FAILED: TaskResultStatus.FAILED,
    TaskStatus.CANCELLED: TaskResultStatus.FAILED,
}
# Django counts a task's attempts by the names of their workers, which are not stored.
_WORKER = "gsyncinvoke"

# Django makes a backend for each thread and greenlet. They share a queue, and its tasks by name.
_shared: dict[str, tuple[TaskQueue, dict[str, Any]]] = {}


@dataclass(frozen=True, init=False)
class _Task(Task):  # type: ignore[misc]
    """Django's task, which also takes the options of `TaskQueue.job`."""

    job_options: dict[str, Any] = field(compare=False, default_factory=dict)

    def __init__(self, *, job_options: Mapping[str, Any] = {}, **arguments: Any) -> None:
        options = {name: arguments.pop(name) for name in _JOB_OPTIONS & arguments.keys()}
        if "queue" in options:
            arguments["queue_name"] = options.pop("queue")
        object.__setattr__(self, "job_options", {**job_options, **options})
        super().__init__(**arguments)


class Backend(BaseTaskBackend):  # type: ignore[misc]
    """Name it in ``TASKS``. ``OPTIONS`` has `TaskQueue`'s arguments, and defaults for `job`'s."""

    supports_async_task = supports_defer = supports_get_result = supports_priority = True
    task_class = _Task

    #: The queue that holds the jobs.
    tasks: TaskQueue

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        options = _read_options(alias, params)
        self._defaults = {name: options[name] for name in _JOB_OPTIONS & options.keys()}
        arguments = _queue_arguments(alias, params)
        if (key := repr(arguments)) not in _shared:
            _shared.setdefault(key, (self._make_queue(arguments), {}))
        self.tasks, self._declared = _shared[key]

    def _make_queue(self, arguments: dict[str, Any]) -> TaskQueue:
        tasks = TaskQueue(**arguments)
        others, _ = make_options(f"TASKS[{self.alias!r}]", {**self._defaults, "is_job": True})
        object.__setattr__(tasks._config, "other_jobs", others)
        tasks._registry.find_late = self._find
        django_project.has_task_modules = True
        return tasks

    def validate_task(self, task: Any) -> None:
        """Django calls this for each task that it makes, so this is where jobs are registered."""
        super().validate_task(task)
        self._job_of(task)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        run_at = task.run_after
        if run_at is not None and timezone.is_naive(run_at):
            run_at = timezone.make_aware(run_at, timezone.get_default_timezone())
        job = self._job_of(task).using(
            queue=self._queue_of(task), priority=int(task.priority), run_at=run_at
        )
        args, kwargs = _as_stored(args), _as_stored(kwargs)
        job_id, info = job.submit(*args, **kwargs), None
        try:
            info = self.tasks.get(job_id)
        except Exception:
            # The job is stored, and an error would make the caller enqueue it again. But a
            # transaction that this has broken must not roll back without a word.
            if any(each.needs_rollback for each in connections.all(initialized_only=True)):
                raise
        stored_at = timezone.now() if info is None else _as_django_has_it(info.created_at)
        result = self._make_result(task, job_id, args, kwargs, enqueued_at=stored_at)
        signals.task_enqueued.send(type(self), task_result=result)
        # Under `inline`, it has run.
        return self._describe(info) if info and info.ended_at else result

    def get_result(self, result_id: Any) -> Any:
        try:
            info = self.tasks.get(result_id)
            self._find(info.name)
        except (TaskNotFound, _NotDeclared) as error:
            raise TaskResultDoesNotExist(result_id) from error
        return self._describe(info)

    def _queue_of(self, task: Any) -> str:
        """An empty QUEUES allows any name."""
        workers = self.tasks._config.job_workers
        return str(task.queue_name) if task.queue_name in workers else DEFAULT_QUEUE

    def _job_of(self, task: Any) -> Job[..., Any]:
        own, registry = getattr(task, "job_options", {}), self.tasks._registry
        name = own.get("name") or task.module_path
        known = self._declared.get(name)
        if known is None or known.func is not task.func:
            if known is not None and known.module_path == task.module_path:
                del registry.work[name]  # Its module has been reloaded.
            options = {**self._defaults, **own, "name": name, "queue": self._queue_of(task)}
            self.tasks.job(**options)(self._make_function(task, name))
            self._declared[name] = task
        job = registry.work[name]
        assert isinstance(job, Job)
        return job

    def _find(self, name: str) -> None:
        """Register the task of that name, whose module this process may not have imported."""
        if name not in self._declared:
            django_project.import_task_modules()
        if name not in self._declared:
            module, _, function = name.rpartition(".")
            if module in sys.modules or _may_declare(module, function):
                task = getattr(import_module(module), function, None)
                # One that was declared for another backend, and enqueued with using(backend=...).
                if isinstance(task, Task) and task.module_path == name:
                    self._job_of(task)
        if name not in self._declared and name not in self.tasks._registry.work:
            raise _NotDeclared(f"{quote(name)} is not a function that @task has decorated.")

    def _make_function(self, task: Any, name: str) -> Callable[..., Any]:
        # The dispatcher gives a job that it has not heard of the options in TASKS.
        is_unheard_of = context.supervised and django_project.is_loaded
        would_lose_options = is_unheard_of and getattr(task, "job_options", None)

        def run(*args: Any, **kwargs: Any) -> Any:
            if would_lose_options:
                raise ItemFailed(
                    f"{name} has options of its own, so it must be known when the server starts. "
                    f"Import {task.func.__module__} in an installed application's tasks.py."
                )
            return self._run(task, list(args), kwargs)

        for attribute in ("__module__", "__name__", "__qualname__"):
            setattr(run, attribute, getattr(task.func, attribute))
        return run

    def _run(self, task: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        job = current_job()
        assert job is not None
        now, sender = timezone.now(), type(self)
        result = self._make_result(task, job.id, args, kwargs, started_at=now)
        # Each signal has one receiver of Django's, which logs and needs nothing from the database.
        receivers = len(signals.task_started.receivers) + len(signals.task_finished.receivers)
        if task.takes_context or receivers > 2:
            result = self._describe(self.tasks.get(job.id))
        attempts = [_WORKER] * job.try_number
        _update(result, status=TaskResultStatus.RUNNING, last_attempted_at=now, worker_ids=attempts)
        signals.task_started.send_robust(sender, task_result=result)
        try:
            first = [TaskContext(task_result=result)] if task.takes_context else []
            value = _check_result(task.call(*first, *args, **kwargs), job)
        except BaseException as error:
            if self._is_final(error, job):
                kind = f"{type(error).__module__}.{type(error).__qualname__}"
                text = "".join(traceback.format_exception(error))
                errors = [TaskError(exception_class_path=kind, traceback=text)]
                _update(result, status=TaskResultStatus.FAILED, errors=errors)
                _update(result, finished_at=timezone.now())
                signals.task_finished.send_robust(sender, task_result=result)
            raise
        _update(result, status=TaskResultStatus.SUCCESSFUL, _return_value=value)
        _update(result, finished_at=timezone.now())
        signals.task_finished.send_robust(sender, task_result=result)
        return value

    def _is_final(self, error: BaseException, job: Any) -> bool:
        if isinstance(error, SlowDown):
            return False
        retry_on = self.tasks._registry.retry_on[job.name]
        ending = TryError.of(error, retry_on)
        options = self.tasks._config.options[job.name]
        return job.is_last_try or ending.judge(options, 0, 0)[1].delay is None

    def _make_result(self, task: Any, job_id: int, args: Any, kwargs: Any, **times: Any) -> Any:
        unknown = dict.fromkeys(("enqueued_at", "started_at", "last_attempted_at", "finished_at"))
        return TaskResult(
            task=task,
            id=str(job_id),
            status=TaskResultStatus.READY,
            args=args,
            kwargs=kwargs,
            backend=self.alias,
            errors=[],
            worker_ids=[],
            **unknown | times,
        )

    def _describe(self, info: TaskInfo) -> Any:
        if (declared := self._declared.get(info.name)) is None:
            raise TaskResultDoesNotExist(str(info.id))
        args, kwargs = self._job_of(declared)._to_arguments(info.params)
        # Not with `using`, which refuses a queue that has since been taken out of QUEUES.
        task = object.__new__(type(declared))
        _update(task, **{each.name: getattr(declared, each.name) for each in fields(declared)})
        _update(task, backend=self.alias, priority=info.priority)
        _update(task, run_after=_as_django_has_it(info.run_at))
        if self._queue_of(declared) != info.queue:
            _update(task, queue_name=info.queue)
        result = self._make_result(
            task,
            info.id,
            args,
            kwargs,
            enqueued_at=_as_django_has_it(info.created_at),
            started_at=_as_django_has_it(info.started_at),
            last_attempted_at=_as_django_has_it(info.started_at),
            finished_at=_as_django_has_it(info.ended_at),
        )
        _update(result, status=_STATUSES[info.status], _return_value=info.result)
        _update(result, errors=_errors_of(info), worker_ids=[_WORKER] * info.tries)
        return result


class _NotDeclared(ConfigError):
    """A stored name that is no task of Django's."""


def _read_options(alias: str, params: Mapping[str, Any]) -> dict[str, Any]:
    options = {str(name).lower(): value for name, value in params.get("OPTIONS", {}).items()}
    known = _QUEUE_OPTIONS | _JOB_OPTIONS - {"name", "queue"}
    if unknown := options.keys() - known:
        raise ConfigError(
            f"TASKS[{alias!r}]['OPTIONS'] has {quote(min(unknown))}. It takes only "
            f"{', '.join(sorted(known))}."
        )
    return {"url": "django://", **options}


def _queue_arguments(alias: str, params: Mapping[str, Any]) -> dict[str, Any]:
    """One database has one TaskQueue, so the aliases in one database add their queues up."""
    own = _read_options(alias, params)
    entries = {**settings.TASKS, alias: params}
    arguments: dict[str, Any] = {}
    workers: dict[str, int] = {}
    for name, entry in entries.items():
        if entry.get("BACKEND") != params.get("BACKEND"):
            continue
        options = _read_options(name, entry)
        if (options["url"], options.get("schema")) != (own["url"], own.get("schema")):
            continue
        arguments |= {key: value for key, value in options.items() if key in _QUEUE_OPTIONS}
        if isinstance(queues := entry.get("QUEUES") or [DEFAULT_QUEUE], str):
            raise ConfigError(f"TASKS[{name!r}]['QUEUES'] is a string. Write [{queues!r}].")
        given = options.get("job_workers", _DEFAULT_WORKERS)
        if isinstance(given, Mapping):
            workers = dict.fromkeys(queues, _DEFAULT_WORKERS) | workers | dict(given)
        else:
            workers |= dict.fromkeys(queues, given)
    integrations = adding(arguments.get("integrations", ()), "django")
    return arguments | {"job_workers": workers, "integrations": integrations}


def _may_declare(module: str, function: str) -> bool:
    """Importing runs code, so a stored name must not import just any module."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        if (spec := find_spec(module)) is not None and spec.origin is not None:
            source = Path(spec.origin).read_text(errors="replace")
            definition = rf"^(async\s+)?def\s+{re.escape(function)}\b"
            return "task" in source and bool(re.search(definition, source, re.MULTILINE))
    return False


def _as_stored(value: Any) -> Any:
    """As Django's own backends have it: tuples become lists, and a dict's keys become strings."""
    return json.loads(json.dumps(normalize_json(value)))


def _check_result(value: Any, job: Any) -> Any:
    try:
        return _as_stored(value)
    except (TypeError, ValueError) as error:
        if job.is_last_try:
            raise
        # Django counts this as a failure. But the task has run, so it must not be tried again.
        raise ItemFailed(f"The task ran, but its result cannot be stored: {error}") from error


def _errors_of(info: TaskInfo) -> list[Any]:
    """Only the last one is stored."""
    if not info.traceback and _STATUSES[info.status] != TaskResultStatus.FAILED:
        return []
    # The memo begins with the class, unless it is an ItemFailed's or one of our own.
    kind = info.memo.partition(":")[0]
    if not re.search(rf"^[ |+]*([\w.]+\.)?{re.escape(kind)}(:|$)", info.traceback, re.MULTILINE):
        kind = "gsyncinvoke.tasks.ItemFailed"
    elif f"\ngsyncinvoke.{kind}:" in info.traceback:
        kind = f"gsyncinvoke.{kind}"
    path = kind if "." in kind else f"builtins.{kind}"
    return [TaskError(exception_class_path=path, traceback=info.traceback or info.memo)]


def _as_django_has_it(moment: datetime | None) -> Any:
    if moment is None or settings.USE_TZ:
        return moment
    return timezone.make_naive(moment, timezone.get_default_timezone())


def _update(frozen: Any, **values: Any) -> None:
    """Django's own backends change a TaskResult in this way too."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)
