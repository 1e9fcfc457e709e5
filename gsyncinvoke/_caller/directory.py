"""Finding a pool among the generations that this process is bound to."""

import contextlib
import os
from functools import partial

from .._core import context
from .._core.errors import ConfigError, PoolUnavailable
from .._core.settings import Settings
from .._os import native
from .._protocol.runtime import Runtime
from .client import Client
from .connections import unreachable
from .following import FollowingClient

# One for each pool: a second would drop the first's locks on closing their files.
_clients: dict[tuple[context.Binding, str], Client | FollowingClient] = {}
_mutex = native.RLock()


def client_for(settings: Settings) -> Client:
    transport = transport_for(settings)
    return transport if isinstance(transport, Client) else transport.current()


def transport_for(settings: Settings) -> Client | FollowingClient:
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
        "import. Outside gunicorn, choose one of these:\n"
        "- SyncInvoker(..., fallback='inline') runs calls in any process that has no pool;\n"
        "- `with gsyncinvoke.connect():` calls the pools of a running server;\n"
        "- `with gsyncinvoke.serving(MODULE):` or `gsyncinvoke run -A MODULE -- COMMAND` starts "
        "the pools;\n"
        "- `with gsyncinvoke.testing.inline(pool):` runs calls in a test's own process."
    )


def _open(
    binding: context.Binding, name: str, served: list[str]
) -> Client | FollowingClient | None:
    newest = (binding.successor and binding.successor()) or binding
    pools = Runtime(newest.directory).read_manifest()["pools"]
    served.extend(pools)
    if name not in pools:
        return None
    if binding.successor is not None:
        _check_unambiguous(name)
    client = Client(newest, name, pools[name]["number"], pools[name]["driver"])
    _clients[binding, name] = (
        FollowingClient(newest, client, partial(_reopen, name)) if binding.successor else client
    )
    binding.on_unbind.append(lambda: _close(binding, name))
    return _clients[binding, name]


def _check_unambiguous(name: str) -> None:
    """`connect` binds every server that it finds."""
    pids = []
    for each in context.bindings():
        if each.successor is not None:
            with contextlib.suppress(FileNotFoundError):
                manifest = Runtime((each.successor() or each).directory).read_manifest()
                pids += [str(manifest["server_pid"])] * (name in manifest["pools"])
    if len(pids) > 1:
        raise ConfigError(
            f"Several servers have a pool {name!r}. Choose one with connect(temp_dir=...) or "
            f"connect(server_pid=...): {', '.join(reversed(pids))}."
        )


def _reopen(name: str, binding: context.Binding) -> Client:
    try:
        pool = Runtime(binding.directory).read_manifest()["pools"][name]
        return Client(binding, name, pool["number"], pool["driver"])
    except KeyError:
        raise PoolUnavailable(f"The server has no pool {name!r} since its reload.") from None
    except OSError as error:
        raise unreachable(name, binding.directory, error) from error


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
