"""A generation's runtime directory: its tables, sockets and locks, open to one user alone."""

import _socket
import contextlib
import json
import os
import re
import stat
from collections.abc import Iterator
from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, flock
from typing import Any

from .._core.batching import Batching
from .._core.errors import ConfigError
from .._os import native

_NAME = re.compile(r"gsyncinvoke\.[0-9a-f]{8}")
# macOS has room for 103 bytes in a socket's address, Linux for 107.
_LONGEST_ADDRESS = 103
TEMP_DIR_REMEDY = (
    "Name a short, writable directory that nothing cleans, such as /run/myapp, with "
    "attach(..., temp_dir=...) or TMPDIR."
)


class Runtime:
    """The paths in one runtime directory, and its locks."""

    def __init__(self, path: str) -> None:
        self.path = path

    def table(self, pool: int) -> str:
        return f"{self.path}/{pool}.table"

    def entries(self, pool: int) -> str:
        return f"{self.path}/{pool}.entries"

    def worker(self, pool: int, slot: int) -> str:
        return f"{self.path}/{pool}.w{slot}"

    def worker_wakeup(self, pool: int, slot: int) -> str:
        return f"{self.path}/{pool}.k{slot}"

    def caller_wakeup(self, pool: int, entry: int) -> str:
        return f"{self.path}/{pool}.c{entry}"

    def read_batching(self, pool: int) -> dict[str, Batching]:
        try:
            with open(f"{self.path}/{pool}.batched", encoding="utf-8") as file:
                return {name: Batching(*each) for name, each in json.load(file).items()}
        except FileNotFoundError:
            return {}

    def write_batching(self, pool: int, slot: int, methods: dict[str, Batching]) -> None:
        """Only a worker knows the driver's class, if a function makes the driver."""
        if methods != self.read_batching(pool):
            with open(f"{self.path}/{pool}.batched.{slot}", "w", encoding="utf-8") as file:
                json.dump(methods, file)
            os.replace(file.name, f"{self.path}/{pool}.batched")

    def read_manifest(self) -> dict[str, Any]:
        with open(f"{self.path}/manifest", encoding="utf-8") as file:
            manifest: dict[str, Any] = json.load(file)
        return manifest

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        with open(f"{self.path}/manifest.new", "w", encoding="utf-8") as file:
            json.dump(manifest, file)
        os.replace(file.name, f"{self.path}/manifest")

    def hold(self) -> int | None:
        """A descriptor whose lock says that the directory is in use, also to systemd-tmpfiles."""
        return _lock(self.path, os.O_DIRECTORY, LOCK_SH)

    def take_supervision(self) -> int | None:
        """Lock the generation for a supervisor and its standby. None: it has one."""
        return _lock(f"{self.path}/supervisor", os.O_CREAT, LOCK_EX)

    def is_supervised(self) -> bool:
        try:
            fd = _lock(f"{self.path}/supervisor", 0, LOCK_SH)
        except FileNotFoundError:
            return False
        if fd is not None:
            native.close(fd)
        return fd is None

    def remove(self) -> None:
        # Never recursive: root may be clearing a directory that another user can write to.
        with contextlib.suppress(OSError):
            fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                for name in os.listdir(fd):
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(name, dir_fd=fd)
            finally:
                native.close(fd)
            os.rmdir(self.path)


def _lock(path: str, flags: int, kind: int) -> int | None:
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | flags, 0o600)
    try:
        flock(fd, kind | LOCK_NB)
    except BlockingIOError:
        native.close(fd)
        return None
    return fd


def create(temp_dir: str, uid: int, gid: int) -> tuple[Runtime, int]:
    """A new directory, and the descriptor that holds it."""
    while True:
        runtime = Runtime(os.path.join(temp_dir, f"gsyncinvoke.{os.urandom(4).hex()}"))
        if len(os.fsencode(runtime.caller_wakeup(99, 9999))) > _LONGEST_ADDRESS:
            raise ConfigError(f"The path {temp_dir} is too long for sockets. {TEMP_DIR_REMEDY}")
        try:
            os.mkdir(runtime.path, 0o700)
        except OSError as error:
            raise ConfigError(
                f"Cannot make a directory in {temp_dir}: {error.strerror}. {TEMP_DIR_REMEDY}"
            ) from None
        # Another server's sweep can take the directory before it is locked.
        with contextlib.suppress(FileNotFoundError):
            fd = runtime.hold()
            if fd is not None and os.path.isdir(runtime.path):
                os.fchmod(fd, 0o700)
                if uid != os.geteuid():
                    os.fchown(fd, uid, gid)
                return runtime, fd
            if fd is not None:
                native.close(fd)


def is_ours(path: str) -> bool:
    """Whether this is a runtime directory of this user, or of any user if this is root."""
    if not _NAME.fullmatch(os.path.basename(path)):
        return False
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and os.geteuid() in (0, found.st_uid)


def find(temp_dir: str) -> Iterator[Runtime]:
    with contextlib.suppress(OSError):
        for name in sorted(os.listdir(temp_dir)):
            if is_ours(path := os.path.join(temp_dir, name)):
                yield Runtime(path)


def sweep(temp_dir: str) -> None:
    """Remove what killed servers left behind."""
    for runtime in find(temp_dir):
        with contextlib.suppress(OSError):
            fd = _lock(runtime.path, os.O_DIRECTORY, LOCK_EX)
            if fd is not None:
                runtime.remove()
                native.close(fd)


def unix_socket(kind: int, address: str | None = None) -> _socket.socket:
    """A non-blocking socket that gevent knows nothing of, bound if there is an address."""
    sock = _socket.socket(_socket.AF_UNIX, kind)
    try:
        sock.setblocking(False)
        if address is not None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address)
            sock.bind(address)
    except BaseException:
        sock.close()
        raise
    return sock


def wake(sock: _socket.socket, address: str) -> None:
    """A full wakeup socket has been written to already, and a missing one has no process."""
    try:  # noqa: SIM105 - on the path of a call
        sock.sendto(b"!", address)
    except OSError:
        pass


def drain(sock: _socket.socket) -> None:
    try:
        while True:
            sock.recv(1)
    except OSError:
        pass
