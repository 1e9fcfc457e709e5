"""The pages of one task, of schedules and of dispatchers."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, TypeVar

from sqlalchemy import Connection
from werkzeug import Response
from werkzeug.exceptions import Conflict, NotFound, ServiceUnavailable

from .._core.errors import ConfigError
from .._core.throughput import Throughput
from ..tasks import TaskInfo, TaskNotFound, TaskStatus
from ..tasks._admin import OUTAGES, Admin
from ..tasks._db import queries, reports
from ..tasks._db.dispatchers import live
from ..tasks._db.errors import describe
from ..tasks._db.reports import ItemKind, ItemRow, TaskReport
from ..tasks._db.states import changes_open_to
from ..tasks._model import Filter
from ..tasks._values import check_id, display_json, from_milliseconds
from ._items import items_as_csv, preview
from ._page import PageRequest

T = TypeVar("T")

UNCERTAIN = "The change may or may not have been made. Check before you repeat it. "
_PAGE = 25
_LONGEST_CELL = 300
_LONGEST_VALUE = 20_000
# A character takes at most this many when it is stored.
_LONGEST_ESCAPE = 12
# The argument of the address that says where each list of items starts.
_STARTS: dict[ItemKind, str] = {"failures": "after", "retries": "retries", "unserved": "unserved"}
# The statuses in which a change has had its effect already.
_REACHED = {"pause": ["paused"], "resume": ["pending", "running"], "cancel": ["cancelled"]}
# The advice in the memo of a task that paused itself, which a cancel has made impossible.
_RESUME_IT = re.compile(r" Resume it [^.]*\.")


class TaskPages:
    """A form has `seen`, which names the state that its page showed. So a repeat does nothing."""

    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        # For each task and each change of its status, so that no rate includes a pause.
        self._throughput: Callable[[int, datetime], Throughput]
        self._throughput = lru_cache(100)(lambda *_: Throughput())

    def task(self, request: PageRequest, task_id: int) -> Response:
        starts = {kind: request.number(argument) for kind, argument in _STARTS.items()}

        def gather(connection: Connection) -> tuple[TaskReport, dict[ItemKind, list[Any]]]:
            report = reports.report(connection, check_id(task_id))
            has = {"failures": True, "retries": report.retrying, "unserved": report.unserved}
            find = partial(_items, connection, task_id, limit=_PAGE + 1, longest=_LONGEST_CELL)
            return report, {k: find(k, at) if has[k] else [] for k, at in starts.items()}

        report, items = read(self._admin, gather)
        task, rate = report.task, self._rate(report)
        link = partial(request.url, "task", task_id=task_id)
        links = {
            kind: {
                "First": starts[kind] is not None and f"{link()}#{kind}",
                "Next": rows[_PAGE:] and f"{link(**{_STARTS[kind]: rows[-2]['number']})}#{kind}",
            }
            for kind, rows in items.items()
        }
        return request.page(
            "task",
            "tasks",
            refresh=5 if task.ended_at and not task.hosts else 1,
            report=report,
            task=task,
            memo=_RESUME_IT.sub("", task.memo, 1) if task.ended_at else task.memo,
            verbs=_verbs(report),
            seen=_seen(task),
            rate=rate,
            seconds_left=(task.total - task.success - task.fail) / rate if rate else None,
            params=_shown(task.params),
            result=None if task.result is None else _shown(task.result),
            items={kind: rows[:_PAGE] for kind, rows in items.items()},
            links=links,
        )

    def _rate(self, report: TaskReport) -> float | None:
        """The recent rate if this process has seen the task move, or else a true average."""
        task = report.task
        ended = task.success + task.fail
        if task.ended_at is None:
            if task.status != TaskStatus.RUNNING or report.waits_for:
                return None
            recent = self._throughput(task.id, task.modified_at).measure(ended)
            if recent or task.tries > 1:
                return recent
        seconds = ((task.ended_at or report.now) - (task.started_at or report.now)).total_seconds()
        return ended / seconds if seconds > 0 else None

    def item(self, request: PageRequest, task_id: int, number: int) -> Response:
        def gather(connection: Connection) -> dict[str, Any]:
            for kind in ("failures", "retries"):
                found = _items(connection, check_id(task_id), kind, number - 1, 1, _LONGEST_VALUE)
                if found and found[0]["number"] == number:
                    traceback = reports.item_traceback(connection, task_id, number)
                    return {"task_id": task_id, "row": found[0], "traceback": traceback}
            return {}

        if not (values := read(self._admin, gather)):
            raise NotFound(f"This item of task {task_id} has no error. It may have been retried.")
        return request.page("item", "tasks", refresh=None, **values)

    def export(self, request: PageRequest, task_id: int, kind: ItemKind) -> Response:
        def some(after: int, limit: int) -> list[ItemRow]:
            return self._admin.read(reports.items, task_id, kind, after, limit)

        if not self._report(task_id).unserved and kind == "unserved":
            raise NotFound(f"Task {task_id} has not ended with items that were never served.")
        name = f'attachment; filename="task-{task_id}-{kind}.csv"'
        # An error in mid-stream breaks the connection, so a short file never passes for whole.
        chunks = items_as_csv(some)
        return Response(chunks, mimetype="text/csv", headers={"Content-Disposition": name})

    def _report(self, task_id: int) -> TaskReport:
        return read(self._admin, lambda connection: reports.report(connection, check_id(task_id)))

    def confirm(self, request: PageRequest, task_id: int, verb: str) -> Response:
        report = self._report(task_id)
        if verb not in _verbs(report):
            return request.redirect("task", task_id=task_id)
        values = {"task": report.task, "verb": verb, "seen": _seen(report.task)}
        return request.page("confirm", "tasks", refresh=None, **values)

    def change(self, request: PageRequest, task_id: int, verb: str) -> Response:
        queue, seen = self._admin.queue, request.number("seen")
        with database_errors(UNCERTAIN):
            if verb.startswith("retry"):
                self._retry(task_id, verb == "retry-in-doubt", seen)
            elif not getattr(queue, verb)(task_id):
                status = queue.get(task_id).status
                # The first of two clicks has resumed it, and it has run to its end since.
                has_run = verb == "resume" and seen is not None and status != TaskStatus.CANCELLED
                if status not in _REACHED[verb] and not has_run:
                    raise Conflict(f"Cannot {verb} task {task_id}: it is {status}.")
        return request.redirect("task", task_id=task_id, notice=verb)

    def _retry(self, task_id: int, in_doubt: bool, seen: int | None) -> None:
        get = self._admin.queue.get
        before = _seen(get(task_id)) if seen is None else seen
        try:
            if self._admin.retry(task_id, in_doubt, Filter(ended_by=seen)):
                return
            refusal = f"Task {task_id} has no failed item that is safe to retry."
        except ConfigError as error:
            refusal = str(error)
        # Only a retry, this one or an earlier click's, changes the time at which a task ended.
        if _seen(get(task_id)) == before:
            raise Conflict(refusal)

    def schedules(self, request: PageRequest) -> Response:
        defined = self._admin.config.schedules
        found, running, now = read(
            self._admin, lambda c: (reports.schedules(c, defined), live(c), reports.now(c))
        )
        values = {"schedules": found, "dispatchers": running, "now": now}
        return request.page("schedules", "schedules", refresh=2, **values)

    def run_schedule(self, request: PageRequest) -> Response:
        name, seen = request.http.form.get("name", ""), request.number("seen")
        if name not in self._admin.config.schedules:
            raise NotFound("There is no such schedule.")
        with database_errors(UNCERTAIN):
            task_id, is_new = self._admin.run_schedule(name, seen)
        notice = "submitted" if is_new else "unfinished" if seen in (None, task_id) else "repeated"
        return request.redirect("task", task_id=task_id, notice=notice)

    def dispatchers(self, request: PageRequest) -> Response:
        running, counts, now = read(
            self._admin, lambda c: (live(c), queries.counts(c), reports.now(c))
        )
        queues = defaultdict(
            Counter, {name: Counter[str]() for name in self._admin.config.job_workers}
        )
        for each in running:
            each["started_at"] = from_milliseconds(each["started_at"])
            for name, workers in each["queues"].items():
                queues[name]["workers"] += workers
        for count in counts:
            if count.is_job:
                queues[count.queue][count.status] += count.tasks
        values = {"dispatchers": running, "queues": queues, "now": now}
        return request.page("dispatchers", "dispatchers", refresh=2, **values)


def read(admin: Admin, work: Callable[[Connection], T]) -> T:
    """With a timeout, and an error page if the database fails."""
    with database_errors():
        return admin.with_timeout(lambda: admin.read(work))


@contextlib.contextmanager
def database_errors(first: str = "") -> Iterator[None]:
    try:
        yield
    except TaskNotFound:
        raise NotFound("There is no such task. It may have been pruned.") from None
    except OUTAGES as error:
        raise ServiceUnavailable(f"{first}The tasks' database failed: {describe(error)}") from None


def to_milliseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1000)


def _seen(task: TaskInfo) -> int:
    return to_milliseconds(task.ended_at) if task.ended_at else 0


def _items(
    connection: Connection,
    task_id: int,
    kind: ItemKind,
    after: int | None,
    limit: int,
    longest: int,
) -> list[dict[str, Any]]:
    first, stored = -1 if after is None else after, (longest + 1) * _LONGEST_ESCAPE
    return [
        row._asdict()
        | {"item": preview(row.item, longest), "error": preview(row.error, longest)}
        | {"due_at": from_milliseconds(row.due_at)}
        for row in reports.items(connection, task_id, kind, first, limit, stored)
    ]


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


def _shown(value: object) -> str:
    text = display_json(value, ensure_ascii=False)
    if len(text) > _LONGEST_VALUE:
        return f"{text[:_LONGEST_VALUE]}…"
    return display_json(value, ensure_ascii=False, indent=2)
