"""Forking the supervisors of private pools from their server's supervisor.

A task's runner cannot fork one: its workers would inherit the runner's threads and libraries. A
fresh interpreter takes a tenth of a second. The server's supervisor is as clean, and is loaded.
"""

import _socket
import array
import contextlib
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from .._os import child_main
from .._os.children import Children
from .._protocol.runtime import unix_socket

# The lifeline, the commands, the status and standard error.
_FDS_BYTES = 4 * array.array("i").itemsize
_LARGEST_REQUEST = 2**17

#: Gets the spec's text, the runtime directory, and the first three of those descriptors.
Main = Callable[[str, str, int, int, int], NoReturn]


def request_fork(
    server: str, spec: str, directory: str, env: Mapping[str, str], fds: Sequence[int]
) -> bool:
    """`server` is the runtime directory of the one that forks. False: it takes no request."""
    request = json.dumps([spec, directory, env]).encode()
    passed = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, array.array("i", (*fds, 2)))]
    with contextlib.suppress(OSError), contextlib.closing(unix_socket(_socket.SOCK_DGRAM)) as sock:
        if len(request) <= _LARGEST_REQUEST:
            return bool(sock.sendmsg([request], passed, 0, f"{server}/fork"))
    return False


class ForkServer:
    """The socket on which a supervisor takes such requests."""

    def __init__(self, directory: str, children: Children, main: Main) -> None:
        self._children = children
        self._main = main
        self._socket = unix_socket(_socket.SOCK_DGRAM, f"{directory}/fork")
        children.also_wait_for(self._socket.fileno(), True)

    def step(self) -> float:
        """Returns when to call it again, if no request arrives."""
        # A launcher whose request fails hears nothing, and then starts an interpreter.
        with contextlib.suppress(OSError):
            request, passed, _, _ = self._socket.recvmsg(
                _LARGEST_REQUEST, _socket.CMSG_SPACE(_FDS_BYTES)
            )
            fds = [fd for _, _, data in passed for fd in array.array("i", data)]
            try:
                with child_main.signals_blocked():
                    if os.fork() == 0:
                        self._run(request, fds)
            finally:
                for fd in fds:
                    os.close(fd)
        return math.inf

    def close(self) -> None:
        self._children.also_wait_for(self._socket.fileno(), False)
        self._socket.close()

    def _run(self, request: bytes, fds: list[int]) -> NoReturn:
        try:
            spec, directory, env = json.loads(request)
            lifeline, commands, status, stderr = fds
            os.setpgid(0, 0)
            os.dup2(stderr, 2)
            child_main.release_inherited((lifeline, commands, status))
            # Die with the runner, as a child of the runner would. The workers then die too.
            child_main.die_when_closed(lifeline)
            os.environ.update(env)
            self._main(spec, directory, lifeline, commands, status)
        finally:
            os._exit(0)
