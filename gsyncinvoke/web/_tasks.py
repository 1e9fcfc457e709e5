"""The pages of tasks, schedules and dispatchers."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from time import monotonic
from typing import Any, TypeVar

from werkzeug import Response
from werkzeug.exceptions import BadRequest, Conflict, NotFound, ServiceUnavailable

from .._core.errors import ConfigError
from .._core.throughput import Throughput
from ..tasks import TaskNotFound, TaskQueue, TaskStatus
from ..tasks._admin import OUTAGES, Admin
from ..tasks._db.errors import describe
from ..tasks._db.states import changes_open_to
from ..tasks._stats import TaskReport, TaskStats
from ..tasks._values import check_label, check_status, display_json
from ._export import failures_as_csv
from ._page import PageRequest

T = TypeVar("T")

_UNCERTAIN = "The change may or may not have been made. Check before you repeat it. "
_PAGE = 25
_RECENT = 8
_SLOW_STATS = 0.2
_LONGEST_CELL = 1000
_LONGEST_VALUE = 20_000


class TaskPages:
    """The views that need the tasks' database."""

    def __init__(self, queue: TaskQueue) -> None:
        self._admin = Admin(queue)
        self._throughput: Callable[[int], Throughput] = lru_cache(100)(lambda _: Throughput())
        self._kept_stats: tuple[float, TaskStats] | None = None

    def views(self) -> dict[str, Callable[..., Response]]:
        views: list[Callable[..., Response]] = [self.tasks, self.task, self.export, self.confirm]
        views += [self.change, self.schedules, self.run_schedule, self.dispatchers]
        return {view.__name__: view for view in views}

    def summary(self) -> dict[str, Any]:
        """The overview's part. An outage is only a line there, because the pools still show."""
        admin = self._admin

        def read() -> dict[str, Any]:
            rows = admin.find(_RECENT, status="running") + admin.find(_RECENT)
            tasks = list({row.id: row for row in rows}.values())[:_RECENT]
            return {"tasks": tasks, "stats": self._stats(), "now": admin.now()}

        try:
            return self._read(read)
        except ServiceUnavailable as error:
            return {"problem": error.description}

    def tasks(self, request: PageRequest) -> Response:
        admin, filters = self._admin, self._filters(request)
        before, after = request.number("before"), request.number("after")
        # One more than a page, to learn whether there is another.
        find = partial(admin.find, _PAGE + 1, before=before, after=after, **filters)
        rows, stats, now = self._read(lambda: (find(), self._stats(), admin.now()))
        has_more = len(rows) > _PAGE
        if after is None:
            rows, has_newer, has_older = rows[:_PAGE], before is not None, has_more
        else:
            rows, has_newer, has_older = rows[-_PAGE:], has_more, True
        link = partial(request.url, "tasks", **filters)
        links = {
            "Newest": (has_newer or after is not None) and link(),
            "Newer": rows and has_newer and link(after=rows[0].id),
            "Older": rows and has_older and link(before=rows[-1].id),
        }
        values = {"tasks": rows, "stats": stats, "now": now, "names": admin.names}
        return request.page("tasks", "tasks", refresh=2, filters=filters, links=links, **values)

    def _filters(self, request: PageRequest) -> dict[str, Any]:
        given = request.http.args
        # An owner is kept as it is: a space may be part of it.
        name, owner, status = given.get("name", "").strip(), given.get("owner"), given.get("status")
        try:
            check_label("name", name)
            check_label("owner", owner)
            status = check_status(status).value if status else None
            name = self._admin.match_name(name)
        except ConfigError as error:
            raise BadRequest(str(error)) from None
        return {"name": name or None, "owner": owner or None, "status": status}

    def task(self, request: PageRequest, task_id: int) -> Response:
        admin, after = self._admin, request.number("after")
        start = -1 if after is None else after
        report, rows = self._read(
            lambda: (
                admin.report(task_id),
                admin.failures(task_id, start, _PAGE + 1, _LONGEST_CELL),
            )
        )
        task, rate = report.task, self._rate(report)
        link = partial(request.url, "task", task_id=task_id)
        return request.page(
            "task",
            "tasks",
            refresh=1,
            report=report,
            task=task,
            verbs=_verbs(report),
            rate=rate,
            seconds_left=(task.total - task.success - task.fail) / rate if rate else None,
            params=_shown(task.params, indent=2),
            result=None if task.result is None else _shown(task.result, indent=2),
            failures=[replace(row, item=_shown(row.item)) for row in rows[:_PAGE]],
            links={
                "First": after is not None and f"{link()}#failures",
                "Next": len(rows) > _PAGE and f"{link(after=rows[_PAGE - 1].number)}#failures",
            },
        )

    def _rate(self, report: TaskReport) -> float | None:
        """The recent rate if this process has seen the task move, and else its average."""
        task = report.task
        ended = task.success + task.fail
        if task.status == TaskStatus.RUNNING and not report.waits_for:
            if rate := self._throughput(task.id).measure(ended):
                return rate
        elif task.ended_at is None:
            return None
        seconds = ((task.ended_at or report.now) - (task.started_at or report.now)).total_seconds()
        return ended / seconds if seconds > 0 else None

    def export(self, request: PageRequest, task_id: int) -> Response:
        self._read(lambda: self._admin.queue.get(task_id))
        # An error in mid-stream breaks the connection, so a short file never passes for whole.
        chunks = failures_as_csv(partial(self._admin.failures, task_id))
        name = f'attachment; filename="task-{task_id}-failures.csv"'
        return Response(chunks, mimetype="text/csv", headers={"Content-Disposition": name})

    def confirm(self, request: PageRequest, task_id: int, verb: str) -> Response:
        report = self._read(lambda: self._admin.report(task_id))
        if verb not in _verbs(report):
            return request.redirect("task", task_id=task_id)
        return request.page("confirm", "tasks", refresh=None, task=report.task, verb=verb)

    def change(self, request: PageRequest, task_id: int, verb: str) -> Response:
        queue = self._admin.queue
        with _database_errors(_UNCERTAIN):
            before = queue.get(task_id)
            if verb.startswith("retry"):
                try:
                    count = queue.retry(task_id, in_doubt=verb == "retry-in-doubt")
                except ConfigError as error:
                    raise Conflict(str(error)) from None
                if not count and queue.get(task_id) == before:
                    raise Conflict(f"Task {task_id} has no failed item that is safe to retry.")
            elif not getattr(queue, verb)(task_id):
                raise Conflict(f"Cannot {verb} task {task_id}: it is {queue.get(task_id).status}.")
        return request.redirect("task", task_id=task_id, notice=verb)

    def schedules(self, request: PageRequest) -> Response:
        found, now = self._read(lambda: (self._admin.schedules(), self._admin.now()))
        return request.page("schedules", "schedules", refresh=2, schedules=found, now=now)

    def run_schedule(self, request: PageRequest) -> Response:
        if (name := request.http.form.get("name", "")) not in self._admin.config.schedules:
            raise NotFound("There is no such schedule.")
        with _database_errors(_UNCERTAIN):
            task_id, is_new = self._admin.run_schedule(name)
        return request.redirect(
            "task", task_id=task_id, notice="submitted" if is_new else "unfinished"
        )

    def dispatchers(self, request: PageRequest) -> Response:
        found, now = self._read(lambda: (self._admin.dispatchers(), self._admin.now()))
        return request.page("dispatchers", "dispatchers", refresh=2, dispatchers=found, now=now)

    def _stats(self) -> TaskStats:
        """Counting a huge backlog is slow. Open pages may then take a tenth of the time for it."""
        began = monotonic()
        if self._kept_stats and began < self._kept_stats[0]:
            return self._kept_stats[1]
        stats = self._admin.queue.stats()
        if (took := monotonic() - began) > _SLOW_STATS:
            self._kept_stats = began + 10 * took, stats
        return stats

    def _read(self, read: Callable[[], T]) -> T:
        with _database_errors():
            return self._admin.with_timeout(read)


@contextlib.contextmanager
def _database_errors(first: str = "") -> Iterator[None]:
    try:
        yield
    except TaskNotFound:
        raise NotFound("There is no such task. It may have been pruned.") from None
    except OUTAGES as error:
        raise ServiceUnavailable(f"{first}The tasks' database failed: {describe(error)}") from None


def _verbs(report: TaskReport) -> set[str]:
    """What can be done to the task now."""
    task = report.task
    verbs = changes_open_to(task.status)
    if "retry" in verbs and report.may_have_in_doubt:
        verbs.add("retry-in-doubt")
    # A failed task also goes on with the items that it had not reached.
    has_rest = task.status == TaskStatus.FAILED and not 0 < task.total == task.success + task.fail
    if not (has_rest or report.may_have_certain):
        verbs.discard("retry")
    return verbs


def _shown(value: object, indent: int | None = None) -> str:
    text = display_json(value, ensure_ascii=False)
    if len(text) > _LONGEST_VALUE:
        return f"{text[:_LONGEST_VALUE]}…"
    return display_json(value, ensure_ascii=False, indent=indent) if indent else text
