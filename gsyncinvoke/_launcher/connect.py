"""Calling a running server's pools from a process that the server did not start."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._core import context
from .._core.errors import ConfigError, PoolUnavailable
from .._core.settings import check_count

if TYPE_CHECKING:
    from .readings import RunningGeneration

# By server id.
_bindings: dict[str, context.Binding] = {}
_open_blocks: Counter[str] = Counter()
# By pid, because a fork may copy a lock that is held.
_locks: dict[int, Any] = {}


@contextlib.contextmanager
def connect(
    temp_dir: str | os.PathLike[str] | None = None, server_pid: int | None = None
) -> Iterator[None]:
    """While the block runs, send this process's calls to the pools of a running server.

    It finds this user's server as ``gsyncinvoke status`` does. If two servers have a pool of the
    same name, choose one with `temp_dir` or `server_pid`. It follows a HUP, and it never keeps
    the server from stopping.
    """
    if server_pid is not None:
        check_count("server_pid", server_pid, 1)
    place = None if temp_dir is None else os.path.abspath(temp_dir)
    with contextlib.ExitStack() as stack:
        for generation in _choose(place, server_pid):
            stack.enter_context(_bound(generation, place))
        yield


@contextlib.contextmanager
def _bound(generation: "RunningGeneration", temp_dir: str | None) -> Iterator[None]:
    """Blocks that overlap, in threads or tasks, share one binding until the last of them ends."""
    from .._os import native

    server = generation.server_id
    # No step under this lock yields, so greenlets never contend for it.
    with (lock := _locks.setdefault(os.getpid(), native.RLock())):
        if not _open_blocks[server]:
            _bindings[server] = _Follower(generation, temp_dir).binding
            context.bind(_bindings[server])
        _open_blocks[server] += 1
    try:
        yield
    finally:
        with lock:
            _open_blocks[server] -= 1
            if not _open_blocks[server]:
                context.unbind(_bindings.pop(server))


def _find_own(temp_dir: str | None) -> "list[RunningGeneration]":
    """Root sees every user's servers, but must not unpickle what another user sends."""
    # Imported late, so that importing gsyncinvoke loads nothing that gevent patches.
    from .readings import find_generations

    own = []
    for each in find_generations(temp_dir):
        with contextlib.suppress(FileNotFoundError):
            if os.lstat(each.runtime.path).st_uid == os.geteuid():
                own.append(each)
    return own


def _choose(temp_dir: str | None, server_pid: int | None) -> "list[RunningGeneration]":
    found = [each for each in _find_own(temp_dir) if each.pool_names]
    wanted = [each for each in found if server_pid in (None, each.server_pid)]
    # A server that is starting or leaving is used only if no other is there.
    wanted = [each for each in wanted if each.state == "serving"] or wanted
    chosen = list({each.server_id: each for each in wanted}.values())
    if not chosen:
        where = f" in {temp_dir}" if temp_dir else ""
        if server_pid is not None and found:
            raise PoolUnavailable(
                f"No server with pid {server_pid} has a pool{where}. These do: {_pids(found)}."
            )
        raise PoolUnavailable(
            f"No pool is running for this user{where}. Start the server first, and run this "
            "program as the user of its web workers."
        )
    # If some pool has only one server, the others are refused when they are called.
    if 1 not in (counts := Counter(name for each in chosen for name in each.pool_names)).values():
        raise ConfigError(
            f"Several servers have a pool {next(iter(counts))!r}. Choose one with "
            f"connect(temp_dir=...) or connect(server_pid=...): {_pids(chosen)}."
        )
    return chosen


def _pids(generations: "list[RunningGeneration]") -> str:
    return ", ".join(dict.fromkeys(str(each.server_pid) for each in generations))


class _Follower:
    """A binding to one generation, which can find the generation that replaces it."""

    def __init__(self, generation: "RunningGeneration", temp_dir: str | None) -> None:
        self._generation = generation
        self._temp_dir = temp_dir
        self.binding = context.Binding(generation.runtime.path, successor=self._find_successor)

    def _find_successor(self) -> context.Binding | None:
        own = self._generation
        with contextlib.suppress(FileNotFoundError):
            if own.runtime.read_manifest()["state"] != "retired":
                return None
        for each in reversed(_find_own(self._temp_dir)):
            is_other = each.runtime.path != own.runtime.path
            if is_other and each.server_id == own.server_id and each.state == "serving":
                return _Follower(each, self._temp_dir).binding
        return None
