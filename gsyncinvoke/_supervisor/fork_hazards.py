"""Finding what an import has left behind that does not survive a fork."""

import _socket
import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import psutil

from .._os.control_socket import is_installed

_GENERATORS = {"random.Random", "numpy.Generator", "numpy.RandomState", "torch.Generator"}


def find(modules: list[str], our_fds: set[int]) -> Iterator[str]:
    """A phrase for each. Call it after a fork, which makes some libraries stop their threads."""
    process = psutil.Process()
    python_threads = [each for each in threading.enumerate() if each.ident != threading.get_ident()]
    for thread in python_threads:
        yield f"the thread {thread.name!r}, which will not run in the workers"
    if (native := process.num_threads() - 1 - len(python_threads)) > 0:
        yield (
            f"{native} native thread(s), which will not run in the workers (ONNX Runtime and "
            "PyTorch start some, unless they are set to one thread)"
        )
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
        # Appended lines do not get mixed up.
        if file.fd > 2 and file.fd not in our_fds and not file.flags & os.O_APPEND:
            yield f"the open file {file.path}{names.get(file.fd, '')}, which all workers will share"
    for child in process.children():
        with contextlib.suppress(psutil.Error):
            yield f"the process {child.name()!r} (pid {child.pid}), which all workers will share"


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
    packages = {name.partition(".")[0] for name in modules}
    for module_name, module in list(sys.modules.items()):
        values = getattr(module, "__dict__", {})
        path = values.get("__file__")
        is_own = isinstance(path, str) and not is_installed(path)
        if is_own or module_name.partition(".")[0] in packages:
            for name, value in list(values.items()):
                yield f"{module_name}.{name}", value
                if issubclass(type(value), type) and value.__module__ == module_name:
                    for attribute, each in vars(value).items():
                        yield f"{module_name}.{name}.{attribute}", each
