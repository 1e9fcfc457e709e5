"""What an import leaves behind that does not survive a fork: closing it, or naming it."""

import _socket
import contextlib
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import psutil

from .._core import own_code
from .._os import child_main, native

_GENERATORS = {"random.Random", "numpy.Generator", "numpy.RandomState", "torch.Generator"}
# These start their thread again when a fork needs it, or work as well without it.
_HARMLESS_THREADS = ("tqdm.", "sentry_sdk.")


def prepare_for_forks(modules: list[str], our_fds: set[int]) -> Iterator[str]:
    """Close what the workers can open again, and yield a phrase for each hazard that is left."""
    # A thread that has just been joined may still be seen in the kernel's list.
    python_threads = {os.getpid(), *(each.native_id for each in threading.enumerate())}
    _close_database_pools()
    yield from _find_threads(python_threads)
    process = psutil.Process()
    if signal.getitimer(signal.ITIMER_REAL)[0]:
        yield "an alarm, which will not ring in the workers"
    for loop in _find_instances("asyncio", "AbstractEventLoop"):
        if not loop.is_closed():
            yield "an asyncio event loop, on which the workers will take each other's events"
    names = {}
    for name, value in _application_globals(modules):
        kind = type(value)
        if f"{kind.__module__.partition('.')[0]}.{kind.__name__}" in _GENERATORS:
            yield f"the random generator {name}, which will give every worker the same numbers"
        elif hasattr(kind, "fileno"):
            with contextlib.suppress(Exception):
                names[value.fileno()] = f" ({name})"
    for fd, text in find_connections(our_fds).items():
        yield f"{text}{names.get(fd, '')}, which will be closed in the workers"
    for file in process.open_files():
        # Several processes can safely append to one file.
        if file.fd > 2 and file.fd not in our_fds and not file.flags & os.O_APPEND:
            yield f"the open file {file.path}{names.get(file.fd, '')}, which all workers will share"
    # That process is meant to be shared. From Python 3.14, tqdm's lock starts it.
    tracking = sys.modules.get("multiprocessing.resource_tracker")
    tracker = getattr(tracking, "_resource_tracker", None)
    for child in process.children():
        if child.pid == getattr(tracker, "_pid", None):
            continue
        with contextlib.suppress(psutil.Error):
            yield f"the process {child.name()!r} (pid {child.pid}), which all workers will share"


def _close_database_pools() -> None:
    if (db := sys.modules.get("django.db")) and sys.modules["django.conf"].settings.configured:
        for wrapper in db.connections.all(initialized_only=True):
            wrapper.close()
            if hasattr(wrapper, "close_pool"):
                wrapper.close_pool()
    for engine in _find_instances("sqlalchemy.engine", "Engine"):
        # The other kinds of pool hold SQLite's databases in memory.
        if type(engine.pool).__name__ == "QueuePool":
            engine.dispose()


def _find_instances(module: str, class_name: str) -> list[Any]:
    if module not in sys.modules:
        return []
    kind = getattr(sys.modules[module], class_name)
    # Not isinstance, which would make a lazy proxy load what it stands for.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _find_threads(python_threads: set[int | None]) -> Iterator[str]:
    restarted = _find_restarted_threads()
    for thread in threading.enumerate():
        python_threads.add(thread.native_id)
        code = getattr(thread, "_target", None) or type(thread)
        is_harmless = str(getattr(code, "__module__", "")).startswith(_HARMLESS_THREADS)
        if not is_harmless and thread.name not in restarted:
            yield (
                f"the thread {thread.name!r}, which will not run in the workers, so a call that "
                "waits for it will time out"
            )
    if unknown := {each.id for each in psutil.Process().threads()} - python_threads:
        yield (
            f"{len(unknown)} native thread(s), which will not run in the workers (ONNX Runtime and "
            "PyTorch start some, unless they are set to one thread)"
        )


def _find_restarted_threads() -> list[str]:
    """The names of the threads in a fork of this process, which libraries have started again.

    Others, such as NumPy's OpenBLAS, stop their threads in this process when it first forks.
    """
    ours, theirs = os.pipe()
    if (pid := child_main.fork_without_warning()) == 0:
        try:
            os.write(theirs, "\0".join(each.name for each in threading.enumerate()).encode())
        finally:
            os._exit(0)
    native.close(theirs)
    names = os.read(ours, 2**16).decode()
    native.close(ours)
    native.waitpid(pid, 0)
    return names.split("\0")


def find_connections(our_fds: set[int]) -> dict[int, str]:
    """The descriptors on which one worker could read an answer that is meant for another."""
    process, found, pipes = psutil.Process(), {}, {}
    for child in process.children():
        for fd in (0, 1):
            with contextlib.suppress(OSError, psutil.Error):
                pipes[os.readlink(f"/proc/{child.pid}/fd/{fd}")] = child.name()
    outputs = set()
    for fd in sorted(map(int, os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{fd}")
            if fd <= 2 or fd in our_fds:
                outputs.add(target)
            elif target in outputs or not target.startswith(("pipe:", "socket:")):
                continue
            elif target in pipes:
                found[fd] = f"a pipe to {pipes[target]!r}"
            elif target.startswith("socket:") and (peer := _peer(fd)):
                found[fd] = f"a connection to {peer}"
    return found


def _peer(fd: int) -> str | None:
    """None for datagrams, which do not get mixed up, and for a pair within this process."""
    with contextlib.closing(_socket.socket(fileno=os.dup(fd))) as sock:
        if sock.type == _socket.SOCK_DGRAM or not (peer := sock.getpeername()):
            return None
    return f"{peer[0]} port {peer[1]}" if isinstance(peer, tuple) else repr(os.fsdecode(peer))


def _application_globals(modules: list[str]) -> Iterator[tuple[str, Any]]:
    """With the attributes of the classes that those modules define."""
    roots = own_code.find_roots(modules)
    for module_name, module in list(sys.modules.items()):
        values = getattr(module, "__dict__", {})
        path = values.get("__file__")
        if isinstance(path, str) and own_code.is_own(path, roots):
            for name, value in list(values.items()):
                yield f"{module_name}.{name}", value
                if issubclass(type(value), type) and value.__module__ == module_name:
                    for attribute, each in vars(value).items():
                        yield f"{module_name}.{name}.{attribute}", each
