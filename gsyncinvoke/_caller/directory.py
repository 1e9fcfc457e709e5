"""Finding a pool among the generations that this process is bound to."""

import os

from .._core import context
from .._core.errors import PoolUnavailable
from .._core.settings import Settings
from .._os import native
from .._protocol.runtime import Runtime
from .client import Client
from .connections import unreachable

# One for each pool: a second would drop the first's locks on closing their files.
_clients: dict[tuple[context.Binding, str], Client] = {}
_mutex = native.RLock()


def client_for(settings: Settings) -> Client:
    name = settings.name
    served: list[str] = []
    with _mutex:
        for binding in context.bindings():
            try:
                client = _clients.get((binding, name)) or _open(binding, name, served)
            except OSError as error:
                if context.supervised and os.path.isdir(binding.directory):
                    raise PoolUnavailable(
                        f"Pool {name!r} was called while its module was being imported, before "
                        "it runs. Make the call in a function instead."
                    ) from None
                raise unreachable(name, binding.directory, error) from error
            if client is not None:
                _check_driver(settings, client.driver)
                return client
    if served:
        raise PoolUnavailable(
            f"Pool {name!r} is not running; this server has {', '.join(map(repr, served))}. Make "
            "the SyncInvoker at the top level of a module, and name that module in attach(), "
            "serving() or -A."
        )
    raise PoolUnavailable(
        f"Pool {name!r} is not running. Start gunicorn with -c python:gsyncinvoke.conf, or with a "
        "configuration file that calls gsyncinvoke.attach(); under --preload, make no call at "
        "import. Without gunicorn, use `with gsyncinvoke.serving(MODULE):` or "
        "`gsyncinvoke run -A MODULE -- COMMAND`."
    )


def _open(binding: context.Binding, name: str, served: list[str]) -> Client | None:
    pools = Runtime(binding.directory).read_manifest()["pools"]
    served.extend(pools)
    if name not in pools:
        return None
    client = _clients[binding, name] = Client(binding, name, **pools[name])
    binding.on_unbind.append(lambda: _close(binding, name))
    return client


def _close(binding: context.Binding, name: str) -> None:
    with _mutex:
        client = _clients.pop((binding, name), None)
    if client is not None:
        client.close()


def _check_driver(settings: Settings, served: str | None) -> None:
    wanted = settings.driver
    if wanted and served and wanted != served and not wanted.startswith("__main__:"):
        raise PoolUnavailable(
            f"The running pool {settings.name!r} has the driver {served}, not {wanted}. Give this "
            "SyncInvoker a name of its own, and name its module in attach(), serving() or -A."
        )


def _forget_parent() -> None:
    global _mutex
    _mutex = native.RLock()
    while _clients:
        _clients.popitem()[1].disown()


os.register_at_fork(after_in_child=_forget_parent)
