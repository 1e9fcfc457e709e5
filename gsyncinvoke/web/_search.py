"""The list of tasks and the groups of failures: finding many tasks, and changing them together."""

import difflib
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from sqlalchemy import Connection
from werkzeug import Response
from werkzeug.exceptions import BadRequest, ServiceUnavailable

from .._core.errors import ConfigError
from ..tasks import TaskStatus
from ..tasks._admin import Admin, simplify
from ..tasks._config import QueueConfig
from ..tasks._db import dispatchers, queries, reports
from ..tasks._model import FINISHED, Filter
from ..tasks._values import check_label, check_status
from ._page import PageRequest
from ._tasks import UNCERTAIN, database_errors, read, to_milliseconds

_PAGE = 25
_GROUPS = 20
_RECENT = 8
_FEW = 500
# Counting stops here, so that a page costs the same with any number of tasks.
_MOST_COUNTED = 1000
_MOST_CONFIRMED = 5000
# So many of the newest tasks lend their owners and keys to a search that finds nothing.
_MOST_COMPARED = 1000
# The fields that a person types into.
_TYPED = ("name", "owner", "key")
_WITH_FAILURES = {"done, with failures": {TaskStatus.DONE}, "with failures": None}


class Finder:
    """One request's searches. The queue's counts spare it those that can find nothing."""

    def __init__(self, connection: Connection, config: QueueConfig) -> None:
        self._connection = connection
        self.counts = [each for each in queries.counts(connection) if each.tasks]
        self.names = sorted({*config.options, *(each.name for each in self.counts)})
        self.queues = sorted({*config.job_workers, *(each.queue for each in self.counts)})

    def tasks(
        self, wanted: Filter, limit: int, before: int | None = None, after: int | None = None
    ) -> list[reports.TaskRow]:
        """The newest first. Pages go by id, so a late one costs no more than the first."""
        return reports.describe(self._connection, self.ids(wanted, limit, before, after))

    def ids_to_retry(self, wanted: Filter, limit: int) -> list[int]:
        done = replace(wanted, statuses=["done"], has_failures=True)
        searches = {"done": done, "failed": replace(wanted, statuses=["failed"])}
        chosen = [
            each for status, each in searches.items() if status in (wanted.statuses or searches)
        ]
        return [task_id for each in chosen for task_id in self.ids(each, limit)]

    def has_task(self, task_id: int) -> bool:
        return bool(reports.describe(self._connection, [task_id]))

    def count(self, wanted: Filter, most: int) -> dict[TaskStatus, int | None]:
        """By status. None is more than `most`, where the tasks have to be counted one by one."""
        known = self._candidates(wanted)
        if (wanted.owner, wanted.key, wanted.group) == (None,) * 3 and not wanted.has_failures:
            return {status: known[status] for status in TaskStatus}
        counts: dict[TaskStatus, int | None] = dict.fromkeys(TaskStatus, 0)
        for status in filter(known.get, TaskStatus):
            found = len(self.ids(replace(wanted, statuses=[status]), most + 1))
            counts[status] = found if found <= most else None
        return counts

    def spellings(self, column: str, typed: str) -> list[str]:
        """The stored names, owners or keys that a person may mean by this text."""
        if column == "name":
            alike = [name for name in self.names if simplify(name) == simplify(typed)]
            return [typed] if typed in alike else alike
        text = typed.strip()
        for exact in dict.fromkeys((typed, text)):
            if self._is_stored(column, exact):
                return [exact]
        cases = {text.lower(), text.upper(), text.capitalize()} - {text}
        found = {each for each in self._recent[column] if each.strip().lower() == text.lower()}
        return sorted(found | {each for each in cases if self._is_stored(column, each)})

    def suggestions(self, column: str, typed: str) -> list[str]:
        known, text = self.names if column == "name" else self._recent[column], typed.strip()
        containing = sorted(each for each in known if text.lower() in each.lower())
        # A comparison takes the square of the length.
        short = [each for each in known if len(each) <= 40]
        return containing[:3] or difflib.get_close_matches(text, short, cutoff=0.8)

    @cached_property
    def _recent(self) -> dict[str, set[str]]:
        return reports.recent_labels(self._connection, _MOST_COMPARED)

    def _is_stored(self, column: str, text: str) -> bool:
        return bool(self.ids(Filter(owner=text) if column == "owner" else Filter(key=text), 1))

    def _candidates(self, wanted: Filter) -> Counter[str]:
        """By status, how many have a name and a queue that can match."""
        names = None if wanted.group is None else reports.names_in(self._connection, wanted.group)
        sums = Counter[str]()
        for each in self.counts:
            is_named = wanted.name in (None, each.name) and wanted.queue in (None, each.queue)
            has_failed = each.fail and (names is None or each.name in names)
            if is_named and (has_failed or not (wanted.has_failures or names is not None)):
                sums[each.status] += each.tasks
        return sums

    def ids(
        self, wanted: Filter, limit: int, before: int | None = None, after: int | None = None
    ) -> list[int]:
        # For these, a search may read all tasks of a status before it finds that none matches.
        if wanted.group is not None or wanted.queue is not None or wanted.has_failures:
            possible, everything = self._candidates(wanted), self._candidates(Filter())
            statuses = [s for s in TaskStatus if wanted.statuses is None or s in wanted.statuses]
            if not any(possible[s] for s in statuses):
                return []
            kept = [s for s in statuses if possible[s] or everything[s] < _FEW]
            wanted = replace(wanted, statuses=kept)
            # No index has both an owner and a queue, so start from the queue if it is small.
            if wanted.owner and wanted.queue and sum(map(possible.__getitem__, kept)) < _FEW:
                ids = self.ids(replace(wanted, owner=None), _FEW, before, after)
                rows = reports.describe(self._connection, ids)
                owned = sorted(row.id for row in rows if row.owner == wanted.owner)
                return (owned[::-1] if after is None else owned)[:limit]
        return queries.find_ids(self._connection, wanted, limit, before, after)


@dataclass(frozen=True)
class Search:
    """What an address asks for. `given` has each field that is set."""

    given: dict[str, Any]
    #: For each field that no task has, the names that it may have meant.
    unknown: dict[str, list[str]] = field(default_factory=dict)
    #: The task whose id was typed.
    task_id: int | None = None

    @classmethod
    def parse(cls, request: PageRequest) -> "Search":
        arguments = request.http.args
        given: dict[str, Any] = {name: arguments.get(name) for name in (*_TYPED, "queue")}
        status = arguments.get("status", "").strip().lower()
        try:
            for name, text in given.items():
                check_label(name, text)
            if status:
                given["status"] = status if status in _WITH_FAILURES else str(check_status(status))
        except ConfigError as error:
            raise BadRequest(str(error)) from None
        given["group"] = request.number("group")
        return cls({name: value for name, value in given.items() if value not in (None, "")})

    def as_meant(self, finder: Finder) -> "Search":
        """Forgives letter case, stray spaces, and a key or an id that is in the wrong field."""
        given, unknown = dict(self.given), {}
        for name in [name for name in _TYPED if name in given]:
            text = given.pop(name)
            for column in (name, *(each for each in _TYPED if each not in self.given | given)):
                if len(found := finder.spellings(column, text)) == 1:
                    given[column] = found[0]
                    break
            else:
                number = re.fullmatch(r"\s*(?:task|job)?\s*#?([0-9]{1,18})\s*", text, re.IGNORECASE)
                if number and finder.has_task(int(number[1])):
                    return replace(self, task_id=int(number[1]))
                if text.strip():
                    given[name], unknown[name] = text, finder.suggestions(name, text)
        return Search(given, unknown)

    @property
    def filter(self) -> Filter:
        fields = dict(self.given)
        if (status := fields.pop("status", None)) in _WITH_FAILURES:
            return Filter(**fields, statuses=_WITH_FAILURES[status], has_failures=True)
        return Filter(**fields, statuses=status and {TaskStatus(status)})

    def without_status(self) -> "Search":
        return Search({name: value for name, value in self.given.items() if name != "status"})


class SearchPages:
    """The views of many tasks at once."""

    def __init__(self, admin: Admin) -> None:
        self._admin = admin

    def summary(self) -> dict[str, Any]:
        """The overview's part. An outage is only a line there, because the pools still show."""
        config = self._admin.config

        def gather(connection: Connection) -> dict[str, Any]:
            finder = Finder(connection, config)
            rows = finder.tasks(Filter(statuses=["running"]), _RECENT)
            rows += finder.tasks(Filter(), _RECENT)
            # A task can fail with no failed item, and is then in no group.
            names = {c.name for c in finder.counts if c.status == "failed" and not c.is_job}
            last_failed = (finder.tasks(Filter(name, statuses=["failed"]), 1) for name in names)
            return {
                "tasks": list({row.id: row for row in rows}.values())[:_RECENT],
                "stats": reports.totals(connection)[0],
                "groups": reports.groups(connection, _GROUPS),
                "retrying": reports.retrying(connection),
                "stranded": dict(dispatchers.stranded(connection)),
                "broken": [row for found in last_failed for row in found if row.ended_at],
                "schedules": reports.schedules(connection, config.schedules),
                "now": reports.now(connection),
            }

        try:
            return read(self._admin, gather)
        except ServiceUnavailable as error:
            return {"problem": error.description}

    def tasks(self, request: PageRequest) -> Response:
        config, typed = self._admin.config, Search.parse(request)
        before, after = request.number("before"), request.number("after")

        def gather(connection: Connection) -> tuple[Search, list[Any], dict[str, Any]]:
            finder = Finder(connection, config)
            search = typed.as_meant(finder)
            others = search.without_status()
            counts = {} if "group" in search.given else finder.count(others.filter, _MOST_COUNTED)
            values = {"names": finder.names, "queues": finder.queues, "counts": counts}
            # One more than a page, to learn whether there is another.
            rows = [] if search.unknown else finder.tasks(search.filter, _PAGE + 1, before, after)
            return search, rows, {**values, "others": others.given, "now": reports.now(connection)}

        search, rows, values = read(self._admin, gather)
        if search.task_id is not None:
            return request.redirect("task", task_id=search.task_id)
        has_more = len(rows) > _PAGE
        if after is None:
            rows, has_newer, has_older = rows[:_PAGE], before is not None, has_more
        else:
            rows, has_newer, has_older = rows[-_PAGE:], has_more, True
        link = partial(request.url, "tasks", **search.given)
        return request.page(
            "tasks",
            "tasks",
            refresh=None if search.unknown else 2,
            search=search,
            statuses=[*TaskStatus, *_WITH_FAILURES],
            tasks=rows,
            **values,
            links={
                "Newest": (has_newer or after is not None) and link(),
                "Newer": rows and has_newer and link(after=rows[0].id),
                "Older": rows and has_older and link(before=rows[-1].id),
            },
        )

    def failures(self, request: PageRequest) -> Response:
        skip = request.number("skip") or 0

        def gather(connection: Connection) -> tuple[list[Any], dict[str, Any]]:
            groups = reports.groups(connection, _GROUPS + 1, skip)
            find = partial(reports.last_traceback, connection)
            return groups, {
                "tracebacks": {each.id: find(each.traceback_id) for each in groups},
                "ungrouped": find(None) is not None,
                "now": reports.now(connection),
            }

        groups, values = read(self._admin, gather)
        link = partial(request.url, "failures")
        links = {"First": skip and link(), "Next": groups[_GROUPS:] and link(skip=skip + _GROUPS)}
        values.update(groups=groups[:_GROUPS], links=links)
        return request.page("failures", "failures", refresh=2, **values)

    def confirm_all(self, request: PageRequest, verb: str) -> Response:
        """The form names this moment, so the change leaves out whatever comes to match later."""
        config, search = self._admin.config, _search_to_change(request, verb)

        def gather(connection: Connection) -> dict[str, Any]:
            """A count of None is too many to count."""
            last_id = max(queries.find_ids(connection, Filter(), 1), default=0)
            fence = {"last_id": last_id, "ended_by": to_milliseconds(reports.now(connection))}
            wanted = _fenced(search, verb, **fence)
            finder = Finder(connection, config)
            counted: tuple[int | None, int | None, bool] = None, None, True
            if verb == "retry":
                ids = finder.ids_to_retry(wanted, _MOST_CONFIRMED + 1)
                if len(ids) <= _MOST_CONFIRMED:
                    counted = reports.count_retries(connection, ids, wanted)
            else:
                unfinished = set(wanted.statuses or TaskStatus) - set(FINISHED)
                by_status = finder.count(wanted, _MOST_CONFIRMED)
                counts = [by_status[TaskStatus(status)] for status in unfinished]
                total = None if None in counts else sum(filter(None, counts))
                counted = total, total, False
            return {"fence": fence, "counted": counted}

        values = {"verb": verb, "search": search, "most": _MOST_CONFIRMED}
        values.update(read(self._admin, gather))
        return request.page("confirm_all", "tasks", refresh=None, **values)

    def change_all(self, request: PageRequest, verb: str) -> Response:
        search = _search_to_change(request, verb)
        last_id, ended_by = request.number("last_id"), request.number("ended_by")
        if last_id is None or ended_by is None:
            raise BadRequest("Nothing was changed. Use the button on the page that has the count.")
        wanted, in_doubt = _fenced(search, verb, last_id, ended_by), request.number("in_doubt")
        with database_errors(UNCERTAIN):
            count = self._admin.change_all(verb, wanted, bool(in_doubt))
        notice = {"notice": f"{verb}-all", "count": count} if count else {"notice": "none-left"}
        if "group" in search.given:
            return request.redirect("failures", **notice)
        return request.redirect("tasks", **search.given, **notice)


def _search_to_change(request: PageRequest, verb: str) -> Search:
    """Taken exactly as it is spelled, so that no guess is ever acted on."""
    search = Search.parse(request)
    if verb == "cancel" and not search.given:
        raise BadRequest("Search for a name, an owner or a status first, and cancel those.")
    return search


def _fenced(search: Search, verb: str, last_id: int, ended_by: int) -> Filter:
    return replace(search.filter, last_id=last_id, ended_by=ended_by if verb == "retry" else None)
