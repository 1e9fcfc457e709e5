"""Finding a pool among this process's generations, and following it through reloads."""

import contextlib
import os
from collections.abc import Callable
from functools import partial

from .._core import context
from .._core.errors import ConfigError, PoolUnavailable
from .._core.settings import Settings
from .._core.worker_info import WorkerInfo
from .._os import native
from .._protocol.codec import Payload
from .._protocol.frames import FAILURE, Reply
from .._protocol.runtime import Runtime
from .call import HELD, Call
from .client import Client
from .connections import unreachable
from .waiters import Steps


class FollowingClient:
    """The transport of `connect`. It sends each call to the server's newest generation."""

    def __init__(
        self, binding: context.Binding, client: Client, reopen: Callable[[context.Binding], Client]
    ) -> None:
        self.is_closed = False
        self.driver = client.driver
        self._binding = binding
        self._client = client
        self._reopen = reopen
        self._mutex = native.RLock()
        # A stream or a session stays with the generation that it began in.
        self._held: dict[Call, Client] = {}

    def current(self) -> Client:
        with self._mutex:
            successor = None if self.is_closed else self._binding.successor
            if successor is not None and (newer := successor()) is not None:
                old, self._client, self._binding = self._client, self._reopen(newer), newer
                # Calls that run there go on. Those that wait there are refused, and come here.
                old.close()
            return self._client

    def perform(self, call: Call) -> Steps[Reply]:
        while True:
            client = self.current()
            try:
                reply = yield from client.perform(call)
            except PoolUnavailable:
                if self.current() is client:
                    raise
                call.reopen()
            else:
                if call.stage is HELD:
                    self._held[call] = client
                return reply

    def perform_everywhere(self, call: Call) -> Steps[list[Reply]]:
        """If a reload interrupts it, it starts again on the new workers."""
        while True:
            client = self.current()
            replies = yield from client.perform_everywhere(call)
            is_cut_off = any(
                kind == FAILURE and isinstance(value, PoolUnavailable) for kind, value in replies
            )
            if not is_cut_off or self.current() is client:
                return replies

    def resume(self, call: Call, kind: int, action: str, payload: Payload) -> Steps[Reply]:
        return self._held[call].resume(call, kind, action, payload)

    def abandon(self, call: Call) -> None:
        self._held.pop(call, self._client).abandon(call)

    def worker_info(self) -> list[WorkerInfo]:
        return self.current().worker_info()

    def close(self) -> None:
        with self._mutex:
            self.is_closed = True
            self._client.close()

    def disown(self) -> None:
        self.is_closed = True
        self._client.disown()


# One client for each pool. If a second one closed its files, the first would lose its locks.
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
