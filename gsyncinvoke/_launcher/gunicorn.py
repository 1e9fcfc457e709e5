"""attach(), and the hooks that it adds to gunicorn's configuration."""

import os
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._core.discovery import check_modules
from .._core.errors import ConfigError

if TYPE_CHECKING:
    from .master import Master

_MARK = "_gsyncinvoke_hook"

# The configuration file runs again on each HUP, and this module does not.
_master: "Master | None" = None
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
    """The arguments of one attach() call."""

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
            _master.start_generation(self.modules, self.temp_dir, self.run_tasks, may_fork=may_fork)
        return _master


def _post_fork(theirs: Hook) -> Hook:
    def hook(server: Any, worker: Any) -> None:
        if _master is not None:
            _master.bind_web_worker()
        theirs(server, worker)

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
