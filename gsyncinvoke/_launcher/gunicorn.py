"""gunicorn's hooks. No other module knows gunicorn."""

import os
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._core import context
from .._core.discovery import check_modules
from .._core.errors import ConfigError

if TYPE_CHECKING:
    from .generation import Generation

_MARK = "_gsyncinvoke_hook"

# The configuration file runs again on each HUP, and this module does not.
_generation: "Generation | None" = None
_served_configuration: object = None


def attach(
    config: MutableMapping[str, Any],
    *modules: str,
    temp_dir: str | os.PathLike[str] | None = None,
    run_tasks: bool = True,
) -> None:
    """Install gunicorn's hooks in `config`, the ``globals()`` of its configuration file.

    Every SyncInvoker and TaskQueue that importing `modules` makes is served. With no module,
    gunicorn's application module is imported.
    """
    if not isinstance(config, MutableMapping):
        raise ConfigError(
            f"attach() got {config!r} first. Write gsyncinvoke.attach(globals(), 'drivers')."
        )
    attachment = _Attachment(check_modules(modules), temp_dir, run_tasks)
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
    modules: list[str]
    temp_dir: str | os.PathLike[str] | None
    run_tasks: bool

    def hooks(self) -> dict[str, Callable[[Hook], Hook]]:
        """For each hook, what wraps the user's own. gunicorn checks the number of arguments."""
        return {
            "on_starting": self._then_serve,
            "on_reload": self._then_serve,
            "pre_fork": self._pre_fork,
            "post_fork": _post_fork,
            "worker_int": _worker_int,
            "on_exit": _on_exit,
        }

    def _then_serve(self, theirs: Hook) -> Hook:
        def hook(server: Any) -> None:
            theirs(server)
            self._serve(server)

        return hook

    def _pre_fork(self, theirs: Hook) -> Hook:
        def hook(server: Any, worker: Any) -> None:
            # In case an on_starting or on_reload below attach() has replaced ours.
            self._serve(server)
            theirs(server, worker)

        return hook

    def _serve(self, server: Any) -> None:
        """Start a generation for the configuration that gunicorn has just loaded."""
        global _generation, _served_configuration
        if server.cfg is _served_configuration:
            return
        _served_configuration = server.cfg
        for name, wrap in self.hooks().items():
            if not hasattr(hook := getattr(server.cfg, name), _MARK):
                server.cfg.set(name, _marked(wrap(hook)))
        try:
            started = self._start(server)
        except KeyboardInterrupt:
            raise SystemExit(0) from None
        except (ConfigError, OSError) as error:
            message = f"gsyncinvoke.{ConfigError.__name__}: {error}"
            if _generation is not None:
                server.log.error("%s\nThe old pools stay in service.", message)
                return
            if _log_path(server) is not None and not server.cfg.capture_output:
                server.log.error("%s", message)
            # gunicorn prints this kind without a traceback of its own, and exits with 1.
            raise RuntimeError(message) from None
        if _generation is not None:
            _generation.release()
        _generation = started

    def _start(self, server: Any) -> "Generation":
        from .._os.log import LogTarget
        from .._supervisor.spec import Spec
        from .generation import Generation

        cfg = server.cfg
        application = getattr(server.app, "app_uri", None)
        if not self.modules and not application:
            raise ConfigError("Name the modules that make the pools: attach(config, 'drivers').")
        spec = Spec(
            self.modules or check_modules((application,)),
            run_tasks=self.run_tasks,
            watch=cfg.reload,
            log=LogTarget(
                _log_path(server), server.log.error_log.getEffectiveLevel(), cfg.capture_output
            ),
            uid=cfg.uid,
            gid=cfg.gid,
            initgroups=cfg.initgroups,
        )
        generation = Generation(spec, self.temp_dir)
        generation.start()
        return generation


def _log_path(server: Any) -> str | None:
    logger = server.log.error_log
    handlers = [*logger.handlers, *(logger.root.handlers if logger.propagate else ())]
    paths = (getattr(handler, "baseFilename", None) for handler in handlers)
    return next(filter(None, paths), None)


def _post_fork(theirs: Hook) -> Hook:
    def hook(server: Any, worker: Any) -> None:
        if _generation is not None and _generation.binding not in context.bindings():
            context.bind(_generation.binding)
        theirs(server, worker)

    return hook


def _worker_int(theirs: Hook) -> Hook:
    """Ctrl-C, which no hook in the master can tell from TERM."""

    def hook(worker: Any) -> None:
        if _generation is not None:
            _generation.hurry()
        theirs(worker)

    return hook


def _on_exit(theirs: Hook) -> Hook:
    def hook(server: Any) -> None:
        try:
            theirs(server)
        finally:
            if _generation is not None:
                _generation.stop(server.cfg.graceful_timeout)

    return hook
