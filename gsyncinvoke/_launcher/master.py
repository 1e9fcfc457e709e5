"""What we do in gunicorn's master: start, replace and stop generations."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._core import context
from .._core.errors import ConfigError
from .._os.log import LogTarget, find_json_template
from .._protocol.runtime import TEMP_DIR_REMEDY
from .._supervisor.spec import Spec
from .generation import Generations, TempDir

_STOP_SIGNALS = {signal.SIGTERM: "term", signal.SIGINT: "int", signal.SIGQUIT: "quit"}
_PRELOAD_WARNING = (
    "With --preload, HUP gives the pools the new code but leaves the old code in the web workers. "
    "To deploy new code, use USR2 or a restart."
)


class _StartInterrupted(Exception):
    """The master was told to stop while it waited for the pools."""


class Master:
    """Our state in gunicorn's master. `server` is gunicorn's arbiter."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self.generations = Generations()
        # gunicorn forgets it when that master has stopped.
        self._old_master_pid = server.master_pid or None
        # The gunicorn worker that is being forked, or that this process is.
        self.web_worker: Any = None
        self._stop_signal: str | None = None
        os.register_at_fork(after_in_parent=self._after_fork, after_in_child=self._in_child)
        # gunicorn sets its handlers only after on_starting. Until then USR1 or HUP would kill the
        # master, and as process 1 it would never see TERM.
        self._queue_signal, server.signal = server.signal, self._on_signal
        server.init_signals()

    def start_generation(
        self, make_spec: Callable[[Any], Spec], temp_dir: TempDir, *, may_fork: bool
    ) -> None:
        """For the configuration that gunicorn has just loaded."""
        server, is_first = self._server, self.generations.current is None
        web_workers = min(len(server.WORKERS), server.num_workers)

        def meanwhile() -> None:
            if self._stop_signal is not None:
                raise _StartInterrupted
            if may_fork and not is_first:
                # gunicorn's loop waits for this hook. The reload replaces these web workers too.
                server.reap_workers()
                server.murder_workers()
                for _ in range(web_workers - len(server.WORKERS)):
                    server.spawn_worker()

        if server.cfg.preload_app and not is_first:
            server.log.warning(_PRELOAD_WARNING)
        try:
            spec = replace(
                make_spec(server),
                addresses=_find_addresses(server),
                old_master_pid=self._old_master_pid,
            )
            self.generations.start_next(spec, temp_dir, meanwhile=meanwhile)
        except _StartInterrupted:
            if is_first:
                raise SystemExit(0) from None
            server.log.info("Handling signal: %s", self._stop_signal)
            getattr(server, f"handle_{self._stop_signal}")()
        except (ConfigError, OSError) as error:
            message = f"gsyncinvoke.{ConfigError.__name__}: {error}"
            if not is_first:
                server.log.error("%s\nThe old pools stay in service.", message)
                return
            if find_log_target(server).path is not None and not server.cfg.capture_output:
                server.log.error("%s", message)
            # gunicorn prints this kind without a traceback of its own, and exits with 1.
            raise RuntimeError(message) from None

    def bind_web_worker(self) -> None:
        current = self.generations.current
        if current is not None and current.binding not in context.bindings():
            context.bind(current.binding)

    def monitor_web_worker(self) -> None:
        """In a web worker that has loaded the application."""
        current = self.generations.current
        if current is None or not (threshold := current.spec.report_blocking):
            return
        worker_module = sys.modules.get("gunicorn.workers.ggevent")
        if worker_module is None or not isinstance(self.web_worker, worker_module.GeventWorker):
            self._server.log.warning("Blocking is reported only by gevent workers: use -k gevent.")
            return
        from .hub_monitor import HubMonitor

        application = (current.spec.application or "").partition(":")[0]
        try:
            HubMonitor(current.runtime, threshold, [*current.spec.modules, application]).start()
        except OSError as error:
            self._server.log.error("Blocking cannot be reported: %s. %s", error, TEMP_DIR_REMEDY)

    def _on_signal(self, number: signal.Signals, frame: object) -> None:
        if number in _STOP_SIGNALS and os.getpid() == self._server.pid:
            self._stop_signal = _STOP_SIGNALS[number]
            if number != signal.SIGTERM:
                self.generations.stop_now()
        elif number in _STOP_SIGNALS and self.web_worker is not None:
            # This new web worker has no signal handlers yet, and would miss the signal.
            self.web_worker.alive = False
        self._queue_signal(number, frame)

    def _after_fork(self) -> None:
        if os.getpid() == self._server.pid:
            self.web_worker = None

    def _in_child(self) -> None:
        """Any other fork, such as a helper from when_ready, outlives a HUP."""
        if self.web_worker is None:
            self.generations.close()


def _find_addresses(server: Any) -> list[str]:
    """Two servers can name the same descriptor, port 0, or an address that systemd overrides."""
    if server.systemd or "LISTEN_FDS" in os.environ:
        return []
    addresses = []
    for each in server.cfg.address:
        if isinstance(each, str):
            addresses.append(os.path.abspath(each))
        elif isinstance(each, tuple) and each[1]:
            addresses.append(f"{each[0]}:{each[1]}")
    return addresses


def find_log_target(server: Any) -> LogTarget:
    """The first file that gunicorn's error log goes to, or else the first stream."""
    logger = server.log.error_log
    handlers = [*logger.handlers, *(logger.root.handlers if logger.propagate else ())]
    files = [each for each in handlers if isinstance(each, logging.FileHandler)]
    streams = [each for each in handlers if isinstance(each, logging.StreamHandler)]
    handler = next(iter(files + streams), None)
    return LogTarget(
        path=files[0].baseFilename if files else None,
        level=logger.getEffectiveLevel(),
        capture_output=server.cfg.capture_output,
        stream=1 if handler and handler.stream is sys.stdout else 2,
        json_template=handler and handler.formatter and find_json_template(handler.formatter),
    )
