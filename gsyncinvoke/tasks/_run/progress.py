"""Which items have run, are running and are to come, and keeping the database told."""

from collections import deque
from time import monotonic
from typing import Any

from gevent.lock import RLock

from .._db.lease import Lease
from .._db.schema import read_numbers, write_numbers

Item = tuple[int, str]


class TaskProgress:
    def __init__(self, claim: Lease, row: Any) -> None:
        self._claim = claim
        self.total: int = row.total
        self.success: int = row.success
        self.fail: int = row.fail
        self.crashes: int = row.crashes
        self._next: int = row.next_item
        self.started = claim.read_items(read_numbers(row.started_items))
        self._returned = claim.read_items(read_numbers(row.returned_items))
        self._page: deque[Item] = deque()
        self._failed: list[dict[str, Any]] = []
        self.unsaved = False
        # When the last write that succeeded was begun. The lease runs from no earlier than this.
        self.saved_at = monotonic()
        # One user of the claim at a time: under monkey-patching, a database driver can yield.
        self.lock = RLock()

    def take(self) -> Item | None:
        """Mark the next item as started."""
        if not (self._returned or self._page):
            with self.lock:
                if not self._page:
                    self._page.extend(self._claim.read_page(self._next))
        if self._returned:
            number = min(self._returned)
            item = self._returned.pop(number)
        elif self._page:
            number, item = self._page.popleft()
            self._next = number + 1
        else:
            return None
        self.started[number] = item
        self.unsaved = True
        return number, item

    def give_back(self, number: int) -> None:
        self._returned[number] = self.started.pop(number)
        self.unsaved = True

    def record(self, number: int, error: str | None, *, in_doubt: bool = False) -> None:
        item = self.started.pop(number)
        if error is None:
            self.success += 1
        else:
            self.fail += 1
            self._failed.append(
                {"number": number, "item": item, "error": error, "in_doubt": in_doubt}
            )
        self.unsaved = True

    def save(self, *, always: bool = False) -> None:
        """When this returns, all that was marked or recorded before it is in the database."""
        with self.lock:
            if not (self.unsaved or always):
                return
            began, failed = monotonic(), self._failed[:]
            state = {
                "success": self.success,
                "fail": self.fail,
                "crashes": self.crashes,
                "next_item": self._next,
                "started_items": write_numbers(self.started),
                "returned_items": write_numbers(self._returned),
            }
            self.unsaved = False
            try:
                self._claim.save(state, failed)
            except BaseException:
                self.unsaved = True
                raise
            del self._failed[: len(failed)]
            self.saved_at = began
