"""Finding the ready tasks or jobs that this code can run, in the order in which they start.

The index has one run of rows, in that order, for each name and version. A scan finds the runs by
skipping from one to the next, and reads only their first rows. So its cost does not grow with the
rows that wait, nor with the names and versions that this code lacks.
"""

import bisect
import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement

from .._config import DEFAULT_QUEUE, QueueConfig
from .schema import MYSQL, SortKey, by_index, tasks
from .statements import CompiledStatement, number

_PAGE = 8
_LONGEST_READ = 1024

Read = Callable[[Callable[[sa.Connection], list[Any]]], list[Any]]


_NAME = SortKey("name")


class _From(FunctionElement[bool]):
    """At or after a name and version. MySQL uses no index for a comparison of rows."""

    inherit_cache = True


@compiles(_From)
def _compile_from(element: _From, compiler: Any, **options: Any) -> Any:
    name, version = element.clauses
    condition: sa.ColumnElement[bool]
    if compiler.dialect.name in MYSQL:
        condition = (name < _NAME) | ((name == _NAME) & (tasks.c.version >= version))
    else:
        condition = sa.tuple_(_NAME, tasks.c.version) >= sa.tuple_(name, version)
    return f"({compiler.process(condition, **options)})"


_WANTED = sa.bindparam("wanted", type_=tasks.c.name.type)
_ORDER = tasks.c.priority.desc(), tasks.c.wake_at, tasks.c.id
_READY = (
    by_index(sa.select(*tasks.c["id", "name", "version", "priority", "wake_at"]), "backlog")
    .where(tasks.c.is_job == number("job"), tasks.c.queue == sa.bindparam("named_queue"))
    .limit(number("most"))
)
_SEEK = CompiledStatement(
    lambda _: _READY.where(_From(_WANTED, number("level"))).order_by(
        _NAME, tasks.c.version, *_ORDER
    )
)
_READ = CompiledStatement(
    lambda _: _READY.where(_NAME == _WANTED, tasks.c.version == number("level")).order_by(*_ORDER)
)


@dataclass(order=True, slots=True)
class _Lane:
    """The rows of one name and version. Lanes sort by their next row."""

    place: tuple[int, int, int]
    key: tuple[str, int] = field(compare=False)
    rows: deque[Any] = field(compare=False, default_factory=deque)
    has_more: bool = field(compare=False, default=False)


def _place(row: Any) -> tuple[int, int, int]:
    return -row.priority, row.wake_at, row.id


class Backlog:
    """What was ready at the last scan. It reserves nothing, so a row may be gone by its turn."""

    def __init__(self, run: Read, config: QueueConfig, queue: str | None) -> None:
        """`queue` is the named queue of the jobs, or None for tasks."""
        self._run = run
        self._config = config
        self._is_job = queue is not None
        self._where = {"job": int(self._is_job), "named_queue": queue or DEFAULT_QUEUE}
        self._names = sorted(n for n, each in config.options.items() if each.is_job == self._is_job)
        self._lanes: list[_Lane] = []
        # Those that `peek` has passed over, until `restore`.
        self._held_back: list[_Lane] = []
        self._read_length: dict[tuple[str, int], int] = {}
        self._seen: set[int] = set()

    def scan(self, but: set[int] | None = None) -> int:
        """Forget what was read, and look again. Returns the number of queries that it took."""
        lanes: dict[tuple[str, int], _Lane] = {}
        self._seen, self._held_back, queries = set(but or ()), [], 0
        start = self._next_start("", math.inf)
        while start is not None:
            page, queries = self._select(_SEEK, start, _PAGE), queries + 1
            for row in page:
                if row.version <= self._version_of(row.name):
                    key = row.name, row.version
                    self._add(lanes.setdefault(key, _Lane(_place(row), key)), row)
            if len(page) < _PAGE:
                break
            if (last := (page[-1].name, page[-1].version)) in lanes:
                lanes[last].has_more = True
            # `max` keeps it moving on, even if the server sorts some names in another way.
            start = self._next_start(*max(last, start))
        self._lanes = sorted(lanes.values())
        self._read_length = {key: n // 2 for key, n in self._read_length.items() if key in lanes}
        return queries

    def forget(self) -> None:
        """Offer nothing until the next scan."""
        self._lanes, self._held_back = [], []

    def offer_only(self, row: Any) -> None:
        self._lanes = [_Lane(_place(row), (row.name, row.version), deque([row]))]

    def peek(self, may_start: Callable[[str], bool] | None = None) -> Any:
        """The next row whose name may start now, or None."""
        lanes = self._lanes
        while lanes:
            lane = lanes[0]
            if may_start is not None and not may_start(lane.key[0]):
                self._held_back.append(heapq.heappop(lanes))
            elif lane.rows and (place := _place(lane.rows[0])) == lane.place:
                return lane.rows[0]
            elif lane.rows:
                lane.place = place
                heapq.heapreplace(lanes, lane)
            elif lane.has_more:
                self._read_more(lane)
            else:
                heapq.heappop(lanes)
        return None

    def pop(self) -> None:
        """Take away the row that `peek` has just returned."""
        self._lanes[0].rows.popleft()

    def restore(self) -> list[str]:
        """Bring back the names that `peek` has passed over, and return them."""
        lanes, self._held_back = self._held_back, []
        for lane in lanes:
            heapq.heappush(self._lanes, lane)
        return [lane.key[0] for lane in lanes]

    def _read_more(self, lane: _Lane) -> None:
        """From the lane's start, where the rows that have been taken are no longer."""
        before = self._read_length.get(lane.key, _PAGE)
        length = self._read_length[lane.key] = min(2 * max(before, _PAGE), _LONGEST_READ)
        found = self._select(_READ, lane.key, length)
        for row in found:
            self._add(lane, row)
        lane.has_more = len(found) == length and (bool(lane.rows) or length < _LONGEST_READ)

    def _add(self, lane: _Lane, row: Any) -> None:
        if row.id not in self._seen:
            self._seen.add(row.id)
            lane.rows.append(row)

    def _select(self, statement: CompiledStatement, key: tuple[str, int], most: int) -> list[Any]:
        values = {**self._where, "wanted": key[0], "level": key[1], "most": most}
        return self._run(lambda connection: statement.select(connection, values))

    def _version_of(self, name: str) -> int:
        options = self._config.options_of(name)
        return options.version if options and options.is_job == self._is_job else -1

    def _next_start(self, name: str, version: float) -> tuple[str, int] | None:
        """The first name and version after these that this code may have."""
        if version < self._version_of(name):
            return name, int(version) + 1
        if self._is_job and self._config.other_jobs:
            return name, 2**62
        at = bisect.bisect_right(self._names, name)
        return (self._names[at], 0) if at < len(self._names) else None
