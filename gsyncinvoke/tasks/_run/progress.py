"""Which items have run, are running and are to come, and keeping the database told."""

import math
from collections import deque
from time import monotonic
from typing import Any

from gevent.lock import RLock

from .._db import items
from .._db.items import Item, Outcomes
from .._db.lease import Lease, Wait
from .._db.schema import read_numbers, write_numbers
from .._db.shares import Share

_RETRIES_AT_ONCE = 32


class TaskProgress:
    """A task's items and counters in the memory of the process that holds it, or a share of it."""

    def __init__(self, lease: Lease | Share, lock: RLock) -> None:
        """Raises ValueError if the row is damaged."""
        row = lease.row
        self.lease = lease
        self.total: int = row.total
        self.success: int = row.success
        self.fail: int = row.fail
        self.crashes: int = row.crashes
        self.failed_tries: int = row.failed_tries
        self.started = self._read(row.started_items)
        #: When the next retry is due, as far as this process knows.
        self.retry_at = 0.0
        #: When the last write that succeeded was begun. The lease runs from no earlier than this.
        self.saved_at = monotonic()
        self._lock = lock
        self._next: int = row.next_item
        self._returned = self._read(row.returned_items)
        self._due: dict[int, Item] = {}
        self._page: deque[Item] = deque()
        self._has_more_pages = True
        self._outcomes = Outcomes()
        self._new_wait: Wait | None = None
        self._is_unsaved = False
        self._failure: BaseException | None = None

    @property
    def wait(self) -> Wait:
        return self._new_wait or self.lease.wait

    def peek(self) -> Item | None:
        """The item that is to start next, if one can start now."""
        if not (self._due or self._returned):
            if not self._page and self._has_more_pages:
                self._read_page()
            if monotonic() >= self.retry_at:
                self._read_retries()
        if waiting := self._returned or self._due:
            return next(iter(waiting.values()))
        return self._page[0] if self._page else None

    def start(self, item: Item) -> None:
        """Mark the item that `peek` has just returned."""
        number = item.number
        if not (self._returned.pop(number, None) or self._due.pop(number, None)):
            self._next = self._page.popleft().number + 1
        self.started[number] = item
        self._is_unsaved = True

    def give_back(self, item: Item) -> None:
        del self.started[item.number]
        (self._returned if item.tries is None else self._due)[item.number] = item
        self._is_unsaved = True

    def succeed(self, item: Item) -> None:
        self._end(item)
        self.success += 1
        self.failed_tries = 0

    def give_up(self, item: Item, error: str, in_doubt: bool) -> None:
        self._end(item)
        self.fail += 1
        self._outcomes.failed.append((item.number, error, in_doubt))

    def retry_later(self, item: Item, tries: int, delay: float) -> None:
        self._end(item)
        self._outcomes.to_retry.append((item.number, tries, delay))
        self.retry_at = min(self.retry_at, monotonic() + delay)

    def hold_back(self, wait: Wait) -> None:
        """Let no item start until then, here or in any other process."""
        if wait.until > self.wait.until:
            self._new_wait = wait
            self.save(always=True)

    def share_out(self, share: Share) -> None:
        """Go on under a share instead of the whole lease. No item may be running."""
        with self._lock:
            assert isinstance(self.lease, Lease)
            self.save(always=True)
            share.replace(self.lease, self._state())
            # What was read ahead now belongs to whichever share takes it.
            self._page.clear()
            self._due.clear()
            self.lease, self._has_more_pages, self.retry_at = share, True, 0.0

    def save(self, *, always: bool = False) -> None:
        """When this returns, all that was marked or recorded before it is in the database."""
        with self._lock:
            # A write that failed may have committed, and another could be mistaken for it.
            if self._failure is not None:
                raise self._failure
            if not (self._is_unsaved or always):
                return
            began, outcomes, wait = monotonic(), self._outcomes, self._new_wait
            self._outcomes, self._is_unsaved = Outcomes(), False
            try:
                self.lease.save(self._state(), outcomes, wait)
            except BaseException as error:
                self._failure = error
                raise
            self.saved_at = began
            if self._new_wait is wait:
                self._new_wait = None

    def _state(self) -> dict[str, Any]:
        return {
            "success": self.success,
            "fail": self.fail,
            "crashes": self.crashes,
            "failed_tries": self.failed_tries,
            "next_item": self._next,
            "started_items": write_numbers(self.started),
            "returned_items": write_numbers(self._returned),
        }

    def _end(self, item: Item) -> None:
        del self.started[item.number]
        if item.tries is not None:
            self._outcomes.retried.append(item.number)
        self._is_unsaved = True

    def _read(self, text: str | None) -> dict[int, Item]:
        numbers, task_id = read_numbers(text), self.lease.row.id
        found = (
            self.lease.database.run(lambda c: items.read(c, task_id, numbers)) if numbers else []
        )
        return {item.number: item for item in found}

    def _read_page(self) -> None:
        with self._lock:
            if self._page or not self._has_more_pages:
                return
            if isinstance(self.lease, Share):
                self.save()
            self._page.extend(self.lease.next_page(self._next))
            if self._page:
                self._next = self._page[0].number
            else:
                # Another share may have left items behind.
                self._has_more_pages, self.retry_at = False, 0.0

    def _read_retries(self) -> None:
        with self._lock:
            if self._due or monotonic() < self.retry_at:
                return
            # An item that has ended still has its row until this is saved.
            while self._outcomes:
                self.save()
            self.retry_at = math.inf
            running = [number for number, item in self.started.items() if item.tries is not None]
            due, wait = self.lease.due_retries(_RETRIES_AT_ONCE, running)
            self._due.update((item.number, item) for item in due)
            self.retry_at = min(self.retry_at, monotonic() + wait)
