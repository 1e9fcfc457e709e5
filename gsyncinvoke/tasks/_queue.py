"""TaskQueue: what the user's code holds."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from .._core import discovery, integration
from .._core.errors import ConfigError, quote
from .._core.settings import MAX_WORKERS, check_count, check_seconds
from .._integrations import adding
from .._os.log import log
from . import _values as values
from ._access import Access
from ._config import DEFAULT_QUEUE, LARGEST_INTEGER, Options, QueueConfig
from ._job import Job
from ._model import FINISHED, Filter, ItemFailure, TaskInfo, TaskStats, TaskStatus
from ._registry import Registry
from ._schedule import Schedule
from ._task import Task

if TYPE_CHECKING:
    import sqlalchemy

    from ._store.store import Store

T = TypeVar("T", bound=type[Task])
P = ParamSpec("P")
R = TypeVar("R")
Exceptions = type[BaseException] | Sequence[type[BaseException]]

_LONGEST_LEASE = 86400
# `wait` pauses for a tenth of the time that it has waited, within these.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25
_BARE: Any = object()


class TaskQueue:
    """Tasks and jobs, kept in the database at `url`, and there in `schema` if that is set.

    A dispatcher runs up to `processes` tasks at once, and `job_workers` jobs: a number, or one for
    each named queue. A process that is silent for `lease` seconds loses its task to another.
    `integrations` surround ``items()``, each item and each job. Dispatchers prune what ended longer
    ago than `keep`, which may differ for each finished status.
    """

    def __init__(
        self,
        url: "str | sqlalchemy.URL" = "sqlite:///tasks.db",
        *,
        processes: int = 4,
        lease: float = 30.0,
        job_workers: int | Mapping[str, int] = 2,
        schema: str | None = None,
        integrations: Iterable[integration.Entry] = (),
        keep: timedelta | Mapping[str, timedelta] | Mapping[TaskStatus, timedelta] | None = None,
    ) -> None:
        url = _check_url(url)
        check_count("processes", processes, 1, MAX_WORKERS)
        check_seconds("lease", lease)
        values.check_label("schema", schema)
        if schema is not None and (not schema or url.startswith("sqlite")):
            raise ConfigError(
                f"schema is {quote(schema)}. Name a schema of PostgreSQL or a database of MySQL. "
                "With SQLite, leave it out."
            )
        lease = min(lease, _LONGEST_LEASE)
        self._config = QueueConfig(
            url,
            os.getcwd(),
            processes,
            lease,
            _check_workers(job_workers),
            schema,
            keep=_check_keep(keep),
        )
        is_in_django = url.startswith("django:")
        self._registry = Registry(
            self._config, adding(integrations, "django") if is_in_django else integrations
        )
        check = partial(integration.check_queue, self._registry.integrations, url)
        if is_in_django:
            from ._django import DjangoAccess, find_in_task_modules

            self._registry.find_late = find_in_task_modules
        self._access = (DjangoAccess if is_in_django else Access)(self._config, check)

        def configure() -> dict[str, Any]:
            check()
            return asdict(self._access.config())

        discovery.announce(
            discovery.ServiceDefinition(
                name="dispatcher",
                identity=self._config.identity,
                entry="gsyncinvoke.tasks._run.dispatcher:dispatch",
                configure=configure,
                source=self,
            )
        )

    @overload
    def register(self, kind: T) -> T: ...
    @overload
    def register(
        self,
        *,
        name: str | None = ...,
        concurrency: int | None = ...,
        item_timeout: float | None = ...,
        idempotent: bool | None = ...,
        threads: int = ...,
        rate: float | None = ...,
        retries: int = ...,
        retry_delay: float | Sequence[float] = ...,
        retry_on: Exceptions = ...,
        pause_after: int | None = ...,
        version: int = ...,
        spread: bool = ...,
        on_end: Job[[int], Any] | None = ...,
        start_timeout: float = ...,
        max_items: int = ...,
    ) -> Callable[[T], T]: ...
    def register(
        self,
        kind: Any = _BARE,
        *,
        name: str | None = None,
        concurrency: int | None = None,
        item_timeout: float | None = None,
        idempotent: bool | None = None,
        threads: int = Options.threads,
        rate: float | None = None,
        retries: int = Options.retries,
        retry_delay: float | Sequence[float] = 1.0,
        retry_on: Exceptions = (Exception,),
        pause_after: int | None = None,
        version: int = Options.version,
        spread: bool = False,
        on_end: Job[[int], Any] | None = None,
        start_timeout: float = Options.start_timeout,
        max_items: int = Options.max_items,
    ) -> Any:
        """A class decorator, bare or with options. Without `name`, it has the class's name."""
        given = _options_in(locals())

        def add(kind: T) -> T:
            self._registry.add_task(kind, name, given)
            return kind

        return add if kind is _BARE else add(kind)

    @overload
    def job(self, function: Callable[P, R]) -> Job[P, R]: ...
    @overload
    def job(
        self,
        *,
        name: str | None = ...,
        retries: int = ...,
        retry_delay: float | Sequence[float] = ...,
        retry_on: Exceptions = ...,
        rate: float | None = ...,
        version: int = ...,
        item_timeout: float = ...,
        idempotent: bool = ...,
        queue: str = ...,
        result: bool = ...,
    ) -> Callable[[Callable[P, R]], Job[P, R]]: ...
    def job(
        self,
        function: Any = _BARE,
        *,
        name: str | None = None,
        retries: int = Options.retries,
        retry_delay: float | Sequence[float] = 1.0,
        retry_on: Exceptions = (Exception,),
        rate: float | None = None,
        version: int = Options.version,
        item_timeout: float = Options.item_timeout,
        idempotent: bool = False,
        queue: str = DEFAULT_QUEUE,
        result: bool = True,
    ) -> Any:
        """A function decorator, bare or with options. Without `name`, it has the function's."""
        given = _options_in(locals())

        def add(function: Callable[P, R]) -> Job[P, R]:
            own = getattr(function, "__name__", "")
            if isinstance(function, type) or not (callable(function) and own.isidentifier()):
                raise ConfigError(
                    f"{quote(function)} is not a function with a name. Put @tasks.job above a "
                    "def, and give options by keyword."
                )
            submit = partial(self._submit, is_checked=True)
            job = Job(function, own if name is None else name, submit, self._config.check_queue)
            self._registry.add_job(job, given)
            return job

        return add if function is _BARE else add(function)

    def schedule(
        self,
        task_or_job: type[Task] | Job[..., Any] | str,
        cron: str | timedelta,
        params: Any = None,
        *,
        tz: str = "UTC",
        name: str | None = None,
        owner: str | None = None,
    ) -> None:
        """Have the dispatchers submit a task or job at each tick of `cron`. Call it at import.

        A timedelta ticks at its multiples since 1970. `name` tells apart several schedules of one
        task.
        """
        values.check_label("name", name)
        values.check_label("owner", owner)
        row = {**self._registry.make_row(task_or_job, params), "owner": owner}
        schedule = Schedule.of(cron, str(tz), row)
        if self._config.schedules.setdefault(name or schedule.task, schedule) != schedule:
            raise ConfigError(
                f"Two schedules are named {name or schedule.task!r}. Give each its own name=..."
            )

    def submit(
        self,
        task: type[Task] | Job[..., Any] | str,
        params: Any = None,
        *,
        owner: str | None = None,
        key: str | None = None,
        run_at: datetime | timedelta | None = None,
        priority: int = 0,
        connection: object = None,
        lock: str | None = None,
    ) -> int:
        """Store a task or job and return its id. A higher `priority` starts sooner.

        While a task with the same `key` is unfinished, nothing is stored and its id is returned.
        Tasks with the same `lock` run one at a time, oldest first. With `connection`, the task is
        stored in that connection's transaction.
        """
        return self._submit(task, params, owner, key, run_at, priority, connection, lock)

    def get(self, task_id: int) -> TaskInfo:
        """The task as it is now. Raises TaskNotFound, as every method that takes an id does."""
        task_id = values.check_id(task_id)
        return self._access.run("read", lambda store: store.get(task_id))

    def wait(self, task_id: int, timeout: float) -> TaskInfo:
        """The task once it is done, failed or cancelled. Raises TimeoutError after `timeout` s."""
        task_id, began = values.check_id(task_id), monotonic()
        check_seconds("timeout", timeout, zero=True)
        while (info := self._access.run("wait", lambda s: s.get(task_id))).status not in FINISHED:
            if (waited := monotonic() - began) >= timeout:
                raise TimeoutError(
                    f"Task {task_id} is still {info.status} after {timeout:g} s. "
                    f"`gsyncinvoke tasks show {task_id}` says what it waits for."
                )
            pause = min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self._access.sleep(min(pause, timeout - waited))
        return info

    def search(
        self,
        *,
        owner: str | None = None,
        status: TaskStatus | str | Iterable[TaskStatus | str] | None = None,
        offset: int = 0,
        limit: int = 10,
        name: type[Task] | Job[..., Any] | str | None = None,
        has_failures: bool = False,
    ) -> list[TaskInfo]:
        """Tasks and jobs, the newest first. `status` is one status or several.

        With `has_failures`, only those with a failed item, whatever their status.
        """
        _check_page(offset, limit)
        several = (
            status if isinstance(status, Iterable) and not isinstance(status, str) else [status]
        )
        statuses = None if status is None else set(map(values.check_status, several))
        wanted = replace(self._filter(name, owner), statuses=statuses, has_failures=has_failures)
        return self._access.run("read", lambda store: store.search(wanted, offset, limit))

    def failures(self, task_id: int, *, offset: int = 0, limit: int = 100) -> list[ItemFailure]:
        """The task's failed items, in the order of ``items()``."""
        _check_page(offset, limit)
        task_id = values.check_id(task_id)
        return self._access.run("read", lambda store: store.failed_items(task_id, offset, limit))

    def stats(self) -> TaskStats:
        """Counts for the whole queue. The cost does not grow with the finished tasks."""

        def read(store: "Store") -> TaskStats:
            from ._db import reports

            return store.database.run(reports.totals)[0]

        return self._access.run("read", read)

    def pause(self, task_id: int) -> bool:
        """Start no more items; running ones finish. False: it was not pending or running."""
        return self._change(task_id, "pause")

    def resume(self, task_id: int) -> bool:
        """Go on at the next item. False: it was not paused."""
        return self._change(task_id, "resume")

    def cancel(self, task_id: int) -> bool:
        """End the task permanently; running items finish. False: it had already finished."""
        return self._change(task_id, "cancel")

    def retry(self, task_id: int, *, in_doubt: bool = False) -> int:
        """Run the failed items of a done or failed task again, and return their number.

        Items in doubt are left out unless `in_doubt`. A failed task also goes on with its rest.
        """
        task_id = values.check_id(task_id)
        return self._access.run("write", lambda store: store.retry(task_id, in_doubt))

    def retry_all(
        self,
        *,
        name: type[Task] | Job[..., Any] | str | None = None,
        owner: str | None = None,
        in_doubt: bool = False,
    ) -> int:
        """Retry all that match, and return the number of tasks and jobs that run again."""
        wanted = self._filter(name, owner)
        return self._access.run("write", lambda store: store.change_all("retry", wanted, in_doubt))

    def cancel_all(
        self, *, name: type[Task] | Job[..., Any] | str | None = None, owner: str | None = None
    ) -> int:
        """Cancel all unfinished tasks and jobs that match, and return their number."""
        if name is None and owner is None:
            raise ConfigError("cancel_all() would cancel everything. Give a name or an owner.")
        wanted = self._filter(name, owner)
        return self._access.run("write", lambda store: store.change_all("cancel", wanted))

    def prune(self, older_than: timedelta) -> int:
        """Delete the tasks and jobs that ended at least that long ago, and return their number."""
        seconds = values.check_age("older_than", older_than)
        return self._access.run("write", lambda store: store.prune(seconds))

    def _submit(
        self,
        task: object,
        params: Any,
        owner: str | None = None,
        key: str | None = None,
        run_at: datetime | timedelta | None = None,
        priority: int = 0,
        connection: object = None,
        lock: str | None = None,
        queue: str | None = None,
        is_checked: bool = False,
    ) -> int:
        row = self._registry.make_row(task, params, is_checked=is_checked)
        for name, label in (("owner", owner), ("key", key), ("lock", lock)):
            values.check_label(name, label)
        check_count("priority", priority, -LARGEST_INTEGER, LARGEST_INTEGER)
        row.update(values.start_time(run_at), priority=priority)
        row.update(owner=owner, task_key=key, lock_name=lock)
        if queue is not None:
            row["queue"] = queue
        task_id = self._access.submit(row, connection)
        if key is not None and task_id == self._registry.running_id:
            log.warning(
                "Task %d submitted %s under its own key %r while it runs, so nothing was stored. "
                "Submit it from an on_end job, or use lock= or tasks.schedule().",
                *(task_id, row["name"], key),
            )
        return task_id

    def _filter(self, task: object, owner: str | None) -> Filter:
        name = self._registry.find_name(task)
        values.check_label("name", name)
        values.check_label("owner", owner)
        return Filter(name, owner)

    def _change(self, task_id: int, verb: str) -> bool:
        task_id = values.check_id(task_id)
        return self._access.run("write", lambda store: store.change(task_id, verb))


def include_name(name: str | None, type_: str, parent_names: object = None) -> bool:
    """Pass it to Alembic's ``context.configure``, so that autogenerate ignores the task tables."""
    return not (type_ == "table" and name is not None and name.startswith("gsyncinvoke_"))


def _options_in(arguments: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in arguments.items() if hasattr(Options, k) or k == "retry_on"}


def _check_workers(job_workers: Any) -> dict[str, int]:
    if not isinstance(job_workers, Mapping):
        check_count("job_workers", job_workers, 1, MAX_WORKERS)
        return {DEFAULT_QUEUE: job_workers}
    if not job_workers:
        raise ConfigError("job_workers is empty. Give a number, or a dict such as {'default': 2}.")
    for name, count in job_workers.items():
        values.check_name("A queue's name", name)
        check_count(f"job_workers[{name!r}]", count, 1, MAX_WORKERS)
    return dict(job_workers)


def _check_keep(keep: Any) -> dict[str, float]:
    ages = (
        keep if isinstance(keep, Mapping) else {} if keep is None else dict.fromkeys(FINISHED, keep)
    )
    for status in map(values.check_status, ages):
        if status not in FINISHED:
            raise ConfigError(f"keep names {status}. Only {', '.join(FINISHED)} tasks are pruned.")
    return {values.check_status(k).value: values.check_age("keep", age) for k, age in ages.items()}


def _check_url(url: object) -> str:
    if hasattr(url, "render_as_string"):
        url = url.render_as_string(hide_password=False)
    if not isinstance(url, str) or "://" not in url:
        raise ConfigError(
            "The TaskQueue's first argument is not a URL. Write it as sqlite:///tasks.db or "
            "postgresql+psycopg2://user:password@host/database."
        )
    return url.strip()


def _check_page(offset: int, limit: int) -> None:
    check_count("offset", offset, 0, LARGEST_INTEGER)
    check_count("limit", limit, 0, LARGEST_INTEGER)
