"""attach(), and the hooks that it adds to gunicorn's configuration."""

import contextlib
import math
import os
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._core.discovery import check_modules
from .._core.errors import ConfigError, quote

if TYPE_CHECKING:
    from .._supervisor.spec import Spec
    from .master import Master

_MARK = "_gsyncinvoke_hook"
_THRESHOLD_VARIABLE = "GSYNCINVOKE_REPORT_BLOCKING"
_SMALLEST_THRESHOLD = 0.001

# The configuration file runs again on each HUP, and this module does not.
_master: "Master | None" = None
_served_configuration: object = None


def attach(
    config: MutableMapping[str, Any],
    *modules: str,
    temp_dir: str | os.PathLike[str] | None = None,
    run_tasks: bool = True,
    report_blocking: float | None = None,
) -> None:
    """Install gunicorn's hooks in `config`, the ``globals()`` of its configuration file.

    Every SyncInvoker and TaskQueue that importing `modules` makes is served. With no module,
    gunicorn's application module is imported.

    With `report_blocking`, each line that holds a gevent web worker for more than that many
    seconds is logged and counted. The default is $GSYNCINVOKE_REPORT_BLOCKING.
    """
    if not isinstance(config, MutableMapping):
        raise ConfigError(
            f"attach() got {config!r} first. Write gsyncinvoke.attach(globals(), 'drivers')."
        )
    if report_blocking is not None:
        _check_threshold("report_blocking", report_blocking)
    attachment = _Attachment(check_modules(modules), temp_dir, run_tasks, report_blocking)
    if any(hasattr(config.get(name), _MARK) for name in attachment.hooks()):
        raise ConfigError(
            "attach() was called twice. Call it once, with every module: "
            "attach(globals(), 'drivers', 'jobs')."
        )
    for name, wrap in attachment.hooks().items():
        config[name] = _marked(wrap(config.get(name) or _nothing))


def _nothing(*_: object) -> None:
    pass


def _marked(hook: Callable[..., None]) -> Callable[..., None]:
    setattr(hook, _MARK, True)
    return hook


Hook = Callable[..., None]


@dataclass(frozen=True)
class _Attachment:
    """The arguments of one attach() call."""

    modules: list[str]
    temp_dir: str | os.PathLike[str] | None
    run_tasks: bool
    report_blocking: float | None

    def hooks(self) -> dict[str, Callable[[Hook], Hook]]:
        """For each hook, what wraps the user's own. gunicorn checks the number of arguments."""
        return {
            "on_starting": self._then_serve,
            "on_reload": self._then_serve,
            "pre_fork": self._pre_fork,
            "post_fork": _post_fork,
            "post_worker_init": _post_worker_init,
            "nworkers_changed": _nworkers_changed,
            "on_exit": _on_exit,
        }

    def _then_serve(self, theirs: Hook) -> Hook:
        def hook(server: Any) -> None:
            theirs(server)
            self._serve(server, may_fork=True)

        return hook

    def _pre_fork(self, theirs: Hook) -> Hook:
        def hook(server: Any, worker: Any) -> None:
            # In case an on_starting or on_reload below attach() has replaced ours.
            master = self._serve(server, may_fork=False)
            theirs(server, worker)
            master.web_worker = worker

        return hook

    def _serve(self, server: Any, *, may_fork: bool) -> "Master":
        """Start a generation, once for each configuration that gunicorn loads."""
        global _master, _served_configuration
        if _master is None:
            # Imported late, so that importing gsyncinvoke loads nothing that gevent patches.
            from .master import Master

            _master = Master(server)
        if server.cfg is not _served_configuration:
            _served_configuration = server.cfg
            for name, wrap in self.hooks().items():
                if not hasattr(hook := getattr(server.cfg, name), _MARK):
                    server.cfg.set(name, _marked(wrap(hook)))
            _master.start_generation(self._make_spec, self.temp_dir, may_fork=may_fork)
        return _master

    def _make_spec(self, server: Any) -> "Spec":
        from .._supervisor.spec import Spec
        from .master import find_log_target

        cfg, application = server.cfg, getattr(server.app, "app_uri", None)
        if not self.modules and not application:
            raise ConfigError("Name the modules that make the pools: attach(config, 'drivers').")
        return Spec(
            self.modules or check_modules((application,)),
            application=None if cfg.paste else application,
            run_tasks=self.run_tasks,
            watch=cfg.reload,
            # Read only now, when gunicorn has applied --env.
            report_blocking=self.report_blocking or _read_threshold(),
            log=find_log_target(server),
            uid=cfg.uid,
            gid=cfg.gid,
            initgroups=cfg.initgroups,
        )


def _read_threshold() -> float | None:
    if not (text := os.environ.get(_THRESHOLD_VARIABLE, "").strip()):
        return None
    value: object = text
    with contextlib.suppress(ValueError):
        value = float(text)
    return _check_threshold(_THRESHOLD_VARIABLE, value)


def _check_threshold(name: str, value: Any) -> float:
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    if not (is_number and _SMALLEST_THRESHOLD <= value < math.inf):
        raise ConfigError(
            f"{name} is {quote(value)}. Set it to a number of seconds from "
            f"{_SMALLEST_THRESHOLD:g} up, such as 0.1, or leave it out."
        )
    return float(value)


def _post_fork(theirs: Hook) -> Hook:
    def hook(server: Any, worker: Any) -> None:
        if _master is not None:
            _master.bind_web_worker()
        theirs(server, worker)

    return hook


def _post_worker_init(theirs: Hook) -> Hook:
    def hook(worker: Any) -> None:
        theirs(worker)
        if _master is not None:
            _master.monitor_web_worker()

    return hook


def _nworkers_changed(theirs: Hook) -> Hook:
    """After USR2, WINCH leaves the old master with no web worker, and so with no work to do."""

    def hook(server: Any, new: int, old: int | None) -> None:
        if _master is not None:
            _master.generations.set_retired(new == 0 and server.reexec_pid != 0)
        theirs(server, new, old)

    return hook


def _on_exit(theirs: Hook) -> Hook:
    def hook(server: Any) -> None:
        try:
            theirs(server)
        finally:
            if _master is not None:
                _master.generations.stop(server.cfg.graceful_timeout)

    return hook
