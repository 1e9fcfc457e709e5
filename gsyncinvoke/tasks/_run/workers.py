"""Starting the workers of one task, or those of one named queue's jobs."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Protocol, TypeVar

import gevent

from ..._core.errors import ConfigError, InvokeError, InvokeTimeout, WorkerLost
from ..._core.settings import Settings, check_timeout
from ..._launcher.private_pool import PrivatePool, start_pool
from ..._supervisor.spec import Spec
from .._config import DEFAULT_QUEUE, Options, QueueConfig
from .._endings import TryError
from .._outcome import capture, unwrap
from .feeder import Feeder, Source, WorkersFailed

T = TypeVar("T")

TICK_INTERVAL = 0.1
# A call waits for a worker that is being replaced, and for this much longer.
_SPARE_START_TIME = 30.0
_LONGEST_LISTING = 3600.0


class Workers(Protocol):
    """What runs the user's code for a runner."""

    def list_items(self, options: Options) -> Iterator[list[str] | TryError]: ...
    def feed(self, source: Source) -> None: ...
    def replace(self) -> None: ...
    def wake(self) -> None:
        """Have `feed` take a turn. Safe in a signal handler."""


class Starter(Protocol):
    """`meanwhile` is called several times a second during any wait but `feed`'s, and may raise."""

    def task_workers(
        self, task: dict[str, Any], options: Options, meanwhile: Callable[[], None]
    ) -> contextlib.AbstractContextManager[Workers]: ...
    def job_workers(
        self, queue: str, count: int, meanwhile: Callable[[], None]
    ) -> contextlib.AbstractContextManager[Workers]: ...


def _wait_for(work: Callable[[], T], meanwhile: Callable[[], None]) -> T:
    greenlet = gevent.spawn(capture, work)
    try:
        while not gevent.wait([greenlet], TICK_INTERVAL):
            meanwhile()
        return unwrap(greenlet.get())
    finally:
        greenlet.kill()


class _PoolWorkers:
    """The processes of a private pool."""

    def __init__(
        self, pool: PrivatePool, settings: Settings, threads: int, meanwhile: Callable[[], None]
    ) -> None:
        self._pool = pool
        self._meanwhile = meanwhile
        self._start_timeout = settings.start_timeout + _SPARE_START_TIME
        self._feeder = Feeder(pool, settings.workers, threads, self._start_timeout)
        self._signalled = gevent.get_hub().loop.async_(ref=False)
        self._signalled.start(self._feeder.wake)

    def list_items(self, options: Options) -> Iterator[list[str] | TryError]:
        budget = check_timeout(max(options.item_timeout, _LONGEST_LISTING))
        call = "items", (options.max_items,), budget, self._start_timeout
        try:
            chunks = _wait_for(lambda: self._pool.call(*call), self._meanwhile)
            while (chunk := _wait_for(lambda: next(chunks, None), self._meanwhile)) is not None:
                yield chunk
        except InvokeError as error:
            if isinstance(error, WorkerLost) or not error.may_have_run:
                raise WorkersFailed(f"items() was cut off: {error}") from None
            if isinstance(error, InvokeTimeout):
                error.args = (f"it did not finish in {budget:g} s. Raise item_timeout.",)
            yield TryError.of(error)

    def feed(self, source: Source) -> None:
        self._feeder.run(source)

    def replace(self) -> None:
        self._pool.renew()

    def wake(self) -> None:
        self._signalled.send()

    def close(self) -> None:
        self._signalled.stop()
        self._feeder.close()


@dataclass(frozen=True)
class Launcher:
    """All that is needed to start worker processes for a queue."""

    config: QueueConfig
    spec: Spec
    temp_dir: str | None
    # Gets the directory of each pool that has started.
    on_start: Callable[[str], None] = lambda _: None

    def task_workers(
        self, task: dict[str, Any], options: Options, meanwhile: Callable[[], None]
    ) -> contextlib.AbstractContextManager[Workers]:
        settings = Settings(
            f"{task['name']}#{task['id']}",
            workers=options.concurrency,
            start_timeout=options.start_timeout,
            # A new driver would not stop the old one's threads.
            after_timeout="reset" if options.threads == 1 else "restart",
        )
        needs = {task["name"]: task["version"]}
        argument = {"task": task, "options": asdict(options), "needs": needs}
        return self._start(settings, argument, options.threads, meanwhile)

    def job_workers(
        self, queue: str, count: int, meanwhile: Callable[[], None]
    ) -> contextlib.AbstractContextManager[Workers]:
        everything = self.config.options
        # Jobs have no start hook, and their workers import the same modules as any task's.
        timeout = max(each.start_timeout for each in [Options(), *everything.values()])
        needs = {name: options.version for name, options in everything.items() if options.is_job}
        name = "jobs" if queue == DEFAULT_QUEUE else f"jobs {queue!a}"
        settings = Settings(name, workers=count, start_timeout=timeout)
        return self._start(settings, {"needs": needs}, 1, meanwhile)

    @contextlib.contextmanager
    def _start(
        self, settings: Settings, argument: Any, threads: int, meanwhile: Callable[[], None]
    ) -> Iterator[Workers]:
        argument = {**argument, "queue": self.config.identity, "modules": self.spec.modules}
        factory = "gsyncinvoke.tasks._worker.factory:make_factory"
        starting = start_pool(settings, factory, argument, self.spec, self.temp_dir)
        with contextlib.ExitStack() as stack:
            try:
                pool = _wait_for(lambda: stack.enter_context(starting), meanwhile)
                workers = _PoolWorkers(pool, settings, threads, meanwhile)
            except (ConfigError, OSError) as error:
                raise WorkersFailed(str(error)) from None
            self.on_start(pool.directory)
            with contextlib.closing(workers):
                yield workers
            # The stop hooks may take longer than a lease.
            _wait_for(stack.pop_all().close, meanwhile)
