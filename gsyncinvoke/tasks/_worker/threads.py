"""The driver for a task with `threads`: it hands items to its threads, and collects outcomes."""

import contextlib
import math
import sys
import traceback
from _queue import Empty, SimpleQueue
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any

from ..._core.driver import Deadline, Driver, Request, Worker
from ..._os import native
from .._config import Options
from .._endings import Ending, TryError, format_frames
from .drivers import Report, TaskDriver

# A thread, what its work returned, and what it raised.
_Replies = SimpleQueue[tuple["_Thread", Any, BaseException | None]]


class _Thread:
    """A real thread, even where gevent has patched, that never delays the process's exit."""

    driver: TaskDriver

    def __init__(self) -> None:
        self._inbox: SimpleQueue[tuple[Callable[[], Any], _Replies]] = SimpleQueue()
        self.ident = native.start_new_thread(self._serve, ())

    def post(self, work: Callable[[], Any], replies: _Replies) -> None:
        self._inbox.put((work, replies))

    def _serve(self) -> None:
        while True:
            work, replies = self._inbox.get()
            try:
                replies.put((self, work(), None))
            except BaseException as error:
                replies.put((self, None, error))


def _in_each(threads: list[_Thread], work: Callable[[_Thread], Any]) -> list[Any]:
    """Wait for all, and then raise the first error."""
    replies: _Replies = SimpleQueue()
    for thread in threads:
        thread.post(partial(work, thread), replies)
    answers = [replies.get() for _ in threads]
    for _, _, error in answers:
        if error is not None:
            raise error
    return [value for _, value, _ in answers]


class ThreadedDriver(Driver):
    """Each thread builds, starts, uses and stops its own instance of the task."""

    def __init__(self, make_driver: Callable[[], TaskDriver], options: Options) -> None:
        self._make_driver = make_driver
        self._options = options
        self._idle = [_Thread() for _ in range(options.threads)]
        # For each busy thread, its item's number and deadline.
        self._busy: dict[_Thread, tuple[int, float]] = {}
        self._replies: _Replies = SimpleQueue()
        self._is_stuck = False

    def on_worker_start(self, worker: Worker) -> None:
        def start(thread: _Thread) -> None:
            thread.driver = self._make_driver()
            thread.driver.on_worker_start(worker)

        _in_each(self._idle, start)

    def on_worker_stop(self) -> None:
        _in_each(self._idle, lambda thread: thread.driver.on_worker_stop())

    def items(self, limit: int) -> Iterator[list[str] | TryError]:
        self._idle[-1].driver.request = self.request
        chunks = self._idle[-1].driver.items(limit)
        while True:
            # If the alarm ends this wait, the thread is still busy, and gets no stop hook.
            thread = self._idle.pop()
            (chunk,) = _in_each([thread], lambda _: next(chunks, None))
            self._idle.append(thread)
            if chunk is None:
                return
            yield chunk

    def ready(self) -> None:
        """Its answer shows that the worker has started."""

    def run(self, new: list[tuple[int, str]], until: float, *_: object) -> Report:
        """Start the new items, and wait until that time at most for any item to end."""
        for number, item in new:
            thread = self._idle.pop()
            # For the integrations. Nothing can interrupt a thread.
            (deadline := Deadline()).set(monotonic() + self._options.item_timeout)
            thread.driver.request = Request("do", (), {}, deadline)
            self._busy[thread] = number, deadline.at
            thread.post(partial(thread.driver.do, number, item), self._replies)
        first_deadline = min((due for _, due in self._busy.values()), default=math.inf)
        wait = max(0.0, min(until, first_deadline) - monotonic())
        ended: list[tuple[int, Ending]] = []
        with contextlib.suppress(Empty):
            while True:
                thread, ending, error = self._replies.get(timeout=0 if ended else wait)
                if thread in self._busy:
                    number = self._busy.pop(thread)[0]
                    ended.append((number, ending if error is None else TryError.of(error)))
                    self._idle.append(thread)
        for thread, (number, due) in list(self._busy.items()):
            if monotonic() > due:
                del self._busy[thread]
                frames = traceback.extract_stack(sys._current_frames()[thread.ident])
                ended.append((number, TryError.overran(self._options, format_frames(frames))))
                self._is_stuck = True
        return ended, [number for number, _ in self._busy.values()], self._is_stuck
