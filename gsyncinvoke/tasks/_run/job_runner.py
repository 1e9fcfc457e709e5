"""The job runner: it keeps a queue's job workers warm, and gives them jobs as they come."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

import gevent
import sqlalchemy as sa
from gevent.event import Event

from ..._core.errors import InvokeError, InvokeTimeout
from ..._core.settings import Settings, check_timeout
from ..._os.log import log
from .._config import Options
from .._db import jobs, polling
from .._db.jobs import Failure
from .._db.rows import CUT_OFF
from .._db.wakeup import Channel, Listener
from .._outcome import capture, unwrap
from .holder import TICK_INTERVAL, Holder
from .item_error import ItemError
from .rate import RateLimiter
from .runner import MAX_CRASHES
from .workers import Launcher, WorkersFailed

# While it is busy, the runner looks this often for jobs of other names.
_SCAN_INTERVAL = 0.01
_QUICK_JOB = 0.002
# Hardly at all, because another job may take the free worker meanwhile.
_RESERVED_AHEAD = 0.02
# A job that ignores its timeout is killed within this time.
_KILL_TIME = Settings.kill_after + 0.25
# When jobs come in quick succession, a few are left to gather, so that they share their commits.
_GATHER_TIME = 0.004


class _NothingToSave(Exception):
    """The runner is stopping and holds no job, so it does not wait for the database."""


class JobRunner(Holder):
    """Takes a job only when a worker is free, so that a crash leaves only running jobs in doubt."""

    def __init__(self, launcher: Launcher, holder: str, on_tick: Callable[[], None]) -> None:
        super().__init__(launcher, "The job runner", on_tick)
        self._holder = holder
        self._options = {name: each for name, each in self._config.options.items() if each.is_job}
        self._limiters = {
            name: RateLimiter(self._database, name, options.rate, _RESERVED_AHEAD)
            for name, options in self._options.items()
            if options.rate
        }
        self._running: dict[int, tuple[Any, gevent.Greenlet[..., None]]] = {}
        self._ended: list[tuple[Any, str | Failure]] = []
        # For each name that may have ready jobs, the first one's place in the order.
        self._first: dict[str, tuple[int, int]] = {}
        self._scanned_at = self._renewed_at = self._taken_at = 0.0
        self._is_uncertain = self._took_nothing = False
        self._failure: Exception | None = None
        self._woken = Event()
        self._signalled = gevent.get_hub().loop.async_()
        self._signalled.start(self._woken.set)

    def drain(self) -> None:
        super().drain()
        self._signalled.send()

    def serve(self, on_ready: Callable[[], None], parent: int) -> None:
        """Run jobs until told to stop. `on_tick` is called at once if `parent` is readable."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._connection.close)
            if not self._start_workers(stack, self._config.job_workers["default"]):
                return
            listener = Listener(self._connection, Channel.JOBS)
            stack.callback(listener.close)
            on_ready()
            with contextlib.suppress(_NothingToSave):
                while not self._is_draining:
                    wait = self._step(listener)
                    if wait > 0 and not self._is_draining:
                        self._wait(wait, listener, parent)
                    self._on_tick()
            listener.close()
            self._finish()

    def run_one(self, job_id: int, name: str) -> None:
        """Give one job one try, if it is ready."""
        with contextlib.suppress(_NothingToSave), contextlib.ExitStack() as stack:
            stack.callback(self._connection.close)
            if self._start_workers(stack, 1):
                limiter = self._limiters.get(name)
                while limiter and not self._is_draining and (delay := limiter.delay()):
                    gevent.sleep(min(delay, TICK_INTERVAL))
                    self._on_tick()
                if not self._is_draining:
                    self._exchange(partial(jobs.take_one, job_id=job_id))
                self._finish()

    def _start_workers(self, stack: contextlib.ExitStack, count: int) -> bool:
        """Returns False if it was told to stop meanwhile."""
        starting = gevent.spawn(capture, stack.enter_context, self._launcher.job_workers(count))
        while not gevent.wait([starting], TICK_INTERVAL):
            self._on_tick()
            if self._is_draining:
                starting.kill()
                return False
        self._workers = unwrap(starting.get())
        return True

    def _finish(self) -> None:
        while self._running or self._ended:
            self._woken.clear()
            if monotonic() > self._cut_off_at:
                for job, greenlet in self._running.values():
                    greenlet.kill(block=False)
                    self._ended.append((job, cut_off(self._options[job.name], job.crashes)))
                self._running.clear()
            self._exchange(None)
            self._on_tick()
            if self._running and not self._ended:
                self._woken.wait(TICK_INTERVAL)
        if self._failure is not None:
            raise self._failure

    def _step(self, listener: Listener) -> float:
        """Save outcomes and take jobs. Returns how long there is nothing more to do."""
        self._woken.clear()
        if not (free := self._config.job_workers["default"] - len(self._running)):
            self._exchange(None)
            return math.inf
        # A name that gave no job would be found again, and would always come before the others.
        is_old = monotonic() - self._scanned_at > _SCAN_INTERVAL and not self._took_nothing
        if is_old or not self._first:
            listener.clear()
            self._scanned_at = monotonic()
            found = self._database.run(polling.first_of_each_name)
            self._first = {name: _place(found[name]) for name in found.keys() & self._options}
        shortest = math.inf
        for name in sorted(self._first, key=self._first.__getitem__):
            if not (delay := self._limiters[name].delay() if name in self._limiters else 0.0):
                return self._take(name, free)
            shortest = min(shortest, delay)
        self._exchange(None)
        return shortest

    def _take(self, name: str, free: int) -> float:
        count = free if len(self._first) == 1 and name not in self._limiters else 1
        version = self._options[name].version
        is_stream = monotonic() - self._taken_at < 2 * _GATHER_TIME
        taken = self._exchange(partial(jobs.take, name=name, version=version, count=count))
        self._took_nothing = not taken
        if taken and name in self._limiters:
            self._limiters[name].use()
        if len(taken) < count:
            del self._first[name]
            if taken and is_stream and not self._first:
                gevent.sleep(_GATHER_TIME)
        else:
            self._first[name] = _place(taken[-1])
        return 0.0 if self._first and len(taken) < free else math.inf

    def _wait(self, seconds: float, listener: Listener, parent: int) -> None:
        def on_readable() -> None:
            self._scanned_at = 0.0
            self._woken.set()

        descriptors, self._took_nothing = [parent], False
        if len(self._running) < self._config.job_workers["default"]:
            descriptors += listener.descriptors()
            if (longest := listener.longest_wait()) < seconds:
                seconds, self._scanned_at = longest, 0.0
        loop = gevent.get_hub().loop
        with contextlib.ExitStack() as stack:
            for fd in descriptors:
                stack.callback((watcher := loop.io(fd, 1)).close)
                watcher.start(on_readable)
            self._woken.wait(min(seconds, self._renewal_interval) if self._running else seconds)
        # Jobs that finish together share one commit, which takes longer than a quick job.
        while (
            self._ended and self._running and (left := self._taken_at - monotonic()) > -_QUICK_JOB
        ):
            self._woken.clear()
            self._woken.wait(left + _QUICK_JOB)

    def _exchange(self, take: Callable[..., list[Any]] | None) -> list[Any]:
        """In one transaction: save the outcomes, renew the leases if it is time, and take jobs."""
        ended, running = self._ended[:], list(self._running)
        renews = bool(running) and monotonic() - self._renewed_at >= self._renewal_interval
        if not (ended or renews or take):
            return []

        def exchange(connection: sa.Connection) -> list[Any]:
            was_uncertain, self._is_uncertain = self._is_uncertain, True
            jobs.finish(connection, self._holder, ended)
            if was_uncertain:
                jobs.give_back_others(connection, self._holder, running)
            if renews:
                jobs.renew(connection, self._holder, self._lease_ms, running)
            if take is None or self._is_draining:
                return []
            return take(connection, self._holder, self._lease_ms)

        began = monotonic()
        taken = self._database.write(exchange)
        self._is_uncertain = False
        del self._ended[: len(ended)]
        if renews or not running:
            self._renewed_at = began
        for job in taken:
            self._running[job.id] = job, gevent.spawn(self._run, job)
        if taken:
            gevent.sleep(0)
            self._taken_at = monotonic()
        return taken

    def _gives_up(self, waited: float) -> bool:
        """A lock on one job's row holds up the whole exchange, but must cost no job its lease."""
        ids = [*self._running, *(job.id for job, _ in self._ended)]
        if self._is_draining and not (ids or self._is_uncertain):
            raise _NothingToSave
        if ids and not self._connection.is_sqlite:
            with contextlib.suppress(sa.exc.DBAPIError):
                self._connection.write(
                    lambda c: jobs.renew(c, self._holder, self._lease_ms, ids), 0
                )
        return super()._gives_up(waited)

    def _run(self, job: Any) -> None:
        assert self._workers is not None
        options = self._options[job.name]
        timeout = check_timeout(options.item_timeout)
        outcome: str | ItemError | Failure
        try:
            outcome = self._workers.call("run", (job.name, job.id, job.params), timeout)
        except InvokeError as error:
            outcome = ItemError.of_call(error, timeout)
            if isinstance(error, InvokeTimeout) and (job.lock_name or options.idempotent):
                # It may still be running. Neither its lock's next job nor its retry may overlap.
                gevent.sleep(_KILL_TIME)
        except Exception as error:
            has_not_run = isinstance(error, WorkersFailed)
            outcome = Failure(delay=0) if has_not_run else cut_off(options, job.crashes)
            self._failure = error
            self.drain()
        if self._running.pop(job.id, None):
            if isinstance(outcome, ItemError):
                outcome = _judge(job, options, outcome)
            self._ended.append((job, outcome))
        self._woken.set()


def cut_off(options: Options, crashes: int) -> Failure:
    """What becomes of a job whose runner stopped while it ran, after so many earlier crashes."""
    if options.idempotent and crashes + 1 < MAX_CRASHES:
        return Failure(delay=0, crashes=1)
    return Failure(CUT_OFF, in_doubt=not options.idempotent)


def _judge(job: Any, options: Options, error: ItemError) -> Failure:
    if error.slow_down is not None:
        return Failure(delay=error.slow_down, reason="it raised SlowDown")
    if error.is_free_to_repeat(options, job.crashes + 1):
        return Failure(delay=0, crashes=1)
    delay = error.retry_delay(options, job.failed_tries + 1)
    log.warning("Job %s %d %s", job.name, job.id, error.for_log(options, delay))
    in_doubt = error.is_in_doubt(options)
    return Failure(error.error, in_doubt, delay, "it waits for its next try", tries=1)


def _place(row: Any) -> tuple[int, int]:
    return -row.priority, row.id
