"""Calling a running server's pools from a process that the server did not start."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from time import monotonic
from typing import TYPE_CHECKING, Any

from .._core import context
from .._core.errors import ConfigError, PoolUnavailable
from .._core.settings import check_count

if TYPE_CHECKING:
    from .readings import RunningGeneration

# The followers that are bound, each with the number of open blocks that use it.
_open_blocks: "Counter[_Follower]" = Counter()
# By pid, because a fork may copy a lock that is held.
_locks: dict[int, Any] = {}


@contextlib.contextmanager
def connect(
    temp_dir: str | os.PathLike[str] | None = None, server_pid: int | None = None
) -> Iterator[None]:
    """While the block runs, send this process's calls to the pools of a running server.

    It finds this user's server as ``gsyncinvoke status`` does. If two servers have a pool of the
    same name, choose one with `temp_dir` or `server_pid`. It follows a HUP, a USR2 and a restart.
    While the server is down, calls raise PoolUnavailable. It never keeps the server from stopping.
    """
    if server_pid is not None:
        check_count("server_pid", server_pid, 1)
    place = None if temp_dir is None else os.path.abspath(temp_dir)
    found = [each for each in _find_own(place) if each.pool_names]
    with contextlib.ExitStack() as stack:
        for generation in _choose(found, place, server_pid):
            stack.enter_context(_bound(_Follower(generation, place, found)))
        yield


@contextlib.contextmanager
def _bound(new: "_Follower") -> Iterator[None]:
    """Blocks that overlap, in threads or tasks, share one binding until the last of them ends."""
    from .._os import native

    # No step under this lock yields, so greenlets never contend for it.
    with (lock := _locks.setdefault(os.getpid(), native.RLock())):
        follower = next((each for each in _open_blocks if each.has_same_server(new)), new)
        if follower is new:
            context.bind(follower.binding)
        _open_blocks[follower] += 1
    try:
        yield
    finally:
        with lock:
            _open_blocks[follower] -= 1
            if not _open_blocks[follower]:
                del _open_blocks[follower]
                context.unbind(follower.binding)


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


def _choose(
    found: "list[RunningGeneration]", temp_dir: str | None, server_pid: int | None
) -> "list[RunningGeneration]":
    wanted = [each for each in found if server_pid in (None, each.server_pid)]
    # A server that is starting or leaving is used only if no other is there.
    wanted = [each for each in wanted if each.state == "serving"] or wanted
    # After USR2, the old master is used until it stops.
    pids = {each.server_pid for each in wanted}
    wanted = [each for each in wanted if each.origin.old_master_pid not in pids - {each.server_pid}]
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
    # If some pool's name is unique, connect. A call to an ambiguous name is then refused.
    if 1 not in (counts := Counter(name for each in chosen for name in each.pool_names)).values():
        raise ConfigError(
            f"Several servers have a pool {next(iter(counts))!r}. Choose one with "
            f"connect(temp_dir=...) or connect(server_pid=...): {_pids(chosen)}."
        )
    return chosen


def _pids(generations: "list[RunningGeneration]") -> str:
    return ", ".join(dict.fromkeys(str(each.server_pid) for each in generations))


class _Follower:
    """Keeps track of one server's newest generation, through reloads and restarts."""

    def __init__(
        self,
        generation: "RunningGeneration",
        temp_dir: str | None,
        running: "list[RunningGeneration]",
    ) -> None:
        self._newest = generation
        self._temp_dir = temp_dir
        self._seen_serving_at = monotonic()
        self._other_addresses = {
            address
            for each in running
            if each.server_id != generation.server_id
            for address in each.origin.addresses
        }
        self.binding = self._make_binding(generation)

    def has_same_server(self, other: "_Follower") -> bool:
        self._advance()
        return self._newest.server_id == other._newest.server_id

    def _make_binding(self, generation: "RunningGeneration") -> context.Binding:
        def find_successor() -> context.Binding | None:
            self._advance()
            newest = self._newest
            is_same = newest.runtime.path == generation.runtime.path
            return None if is_same else self._make_binding(newest)

        return context.Binding(generation.runtime.path, successor=find_successor)

    def _advance(self) -> None:
        own, now = self._newest, monotonic()
        with contextlib.suppress(FileNotFoundError):
            # A server that was killed leaves a manifest that still says "serving".
            if own.runtime.read_manifest()["state"] != "retired" and own.runtime.is_supervised():
                self._seen_serving_at = now
                return
        serving = [each for each in _find_own(self._temp_dir) if each.state == "serving"]
        reloaded = [each for each in serving if each.server_id == own.server_id]
        found = reloaded or [each for each in serving if self._is_replacement(each)]
        # Another thread may have got further meanwhile.
        if found and self._newest is own:
            self._newest = found[-1]

    def _is_replacement(self, other: "RunningGeneration") -> bool:
        """Whether another server is this one, started again.

        It must not be a second server of the same application, which may have another database.
        """
        old, new = self._newest.origin, other.origin
        if other.server_pid == old.old_master_pid or new.old_master_pid == self._newest.server_pid:
            return True
        if set(old.addresses) & set(new.addresses):
            return True
        return (
            (old.modules, old.application, old.cwd) == (new.modules, new.application, new.cwd)
            and new.started > self._seen_serving_at
            and self._other_addresses.isdisjoint(new.addresses)
        )
