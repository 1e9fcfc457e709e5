"""Finding what an import has left behind that does not survive a fork."""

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
    for fd, text in _shared_descriptors(process):
        if fd > 2 and fd not in our_fds:
            yield f"{text}{names.get(fd, '')}, which every worker will share"


def _shared_descriptors(process: psutil.Process) -> Iterator[tuple[int, str]]:
    for each in process.net_connections("all"):
        # Datagrams from several processes do not get mixed up.
        if each.type.name != "SOCK_DGRAM":
            address = each.raddr if each.raddr and not isinstance(each.raddr, str) else None
            place = f"to {address.ip} port {address.port}" if address else "on this host"
            yield each.fd, f"a connection {place}"
    for file in process.open_files():
        # Neither do appended lines.
        if not file.flags & os.O_APPEND:
            yield file.fd, f"the open file {file.path}"


def _application_globals(modules: list[str]) -> Iterator[tuple[str, Any]]:
    packages = {name.partition(".")[0] for name in modules}
    for module_name, module in list(sys.modules.items()):
        values = getattr(module, "__dict__", {})
        path = values.get("__file__")
        is_own = isinstance(path, str) and not is_installed(path)
        if is_own or module_name.partition(".")[0] in packages:
            yield from ((f"{module_name}.{name}", value) for name, value in list(values.items()))
