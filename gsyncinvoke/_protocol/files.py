"""Open files in a message. They travel as descriptors, and their content stays on the disk."""

import contextlib
import fcntl
import gc
import io
import os
import stat
import tempfile
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from .._os import native

# In one message. The kernel passes at most 253 descriptors at a time.
MAX_FILES = 200

_BUFFERED = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_KINDS = {stat.S_IFSOCK: "a socket", stat.S_IFIFO: "a pipe"}
_COPY_SIZE = 2**20

# What `__reduce__` returns.
Reducer = Callable[[Any], Any]
# The files that have arrived in this process, and that something still holds.
received_files: "weakref.WeakSet[io.FileIO]" = weakref.WeakSet()
# Those of them that buffer writes. Every call tests it, which is quicker with a plain set.
writable_files: "set[weakref.ref[Any]]" = set()


class Descriptor:
    """A descriptor that is closed when the last message that holds it is dropped."""

    __slots__ = ("fd",)

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def detach(self) -> int:
        fd, self.fd = self.fd, -1
        return fd

    def __del__(self, close: Any = native.close) -> None:
        if self.fd >= 0:
            close(self.fd)


@lru_cache(maxsize=256)
def find_reducer(kind: type, all_on_disk: bool) -> Reducer | None:
    """How to pickle a file of that class, or a wrapper that cannot be pickled by itself.

    With `all_on_disk`, an upload that is held in memory is first written to a temporary file.
    """
    if kind is io.FileIO or kind in _BUFFERED:
        return reduce_file
    if kind is tempfile._TemporaryFileWrapper:
        return _reduce_named
    if tempfile.SpooledTemporaryFile in kind.__mro__:
        return partial(_reduce_spooled, all_on_disk)
    # By name, so that neither framework is imported.
    for base in kind.__mro__:
        if base.__name__ == "FileStorage" and _package_of(base) == "werkzeug":
            return partial(_reduce_upload, "stream", all_on_disk)
        if base.__name__ == "UploadedFile" and _package_of(base) == "django" and all_on_disk:
            return partial(_reduce_upload, "file", True)
    return None


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def reduce_file(file: Any) -> tuple[Any, ...]:
    if file.closed:
        raise ValueError("it is a closed file; perhaps its `with` block has ended")
    is_text = type(file) is io.TextIOWrapper
    binary = file.buffer if is_text else file
    raw = binary.raw if type(binary) in _BUFFERED else binary
    kind = stat.S_IFMT(os.fstat(raw.fileno()).st_mode)
    # Such as gzip's reader, whose descriptor has other bytes than it gives.
    if kind != stat.S_IFREG or type(raw) is not io.FileIO:
        raise TypeError(f"only a regular file travels, not {_KINDS.get(kind, 'this stream')}")
    try:
        # Before the flush, after which a text file that is being iterated tells a wrong position.
        position = file.tell()
    except OSError as error:
        if error.errno is not None:
            raise
        raise ValueError(
            "next() or a loop has left the file's position unknown; use readline() or seek()"
        ) from error
    file.flush()
    text = (file.encoding, file.errors, _newline_of(file, position)) if is_text else None
    mode = "a+b" if "a" in raw.mode else "r+b" if raw.writable() else "rb"
    name = None if isinstance(raw.name, int) else raw.name
    shared = Descriptor(fcntl.fcntl(raw.fileno(), fcntl.F_DUPFD_CLOEXEC, 3))
    return _open_again, (shared, mode, name, position, binary is not raw, text)


def _newline_of(file: io.TextIOWrapper, position: int) -> str | None:
    """The argument of `open`, which the file keeps but has no attribute for."""
    # This drops the text that it has decoded ahead, which could look like that argument.
    file.seek(position)
    texts = (each for each in gc.get_referents(file) if type(each) is str)
    return next((each for each in texts if each in ("", "\n", "\r", "\r\n")), None)


def _open_again(
    shared: Descriptor,
    mode: str,
    name: Any,
    position: int,
    is_buffered: bool,
    text: tuple[str, str, str | None] | None,
) -> Any:
    """The descriptor that arrived shares its position with the sender's, so it is not used."""
    try:
        file: Any = io.FileIO(f"/proc/self/fd/{shared.fd}", mode)
    except (FileNotFoundError, PermissionError):
        file = _copy(shared.fd)
    received_files.add(file)
    file.name = file.fileno() if name is None else name
    if is_buffered:
        file = io.BufferedRandom(file) if file.writable() else io.BufferedReader(file)
    if text is not None:
        file = io.TextIOWrapper(file, *text)
        file.mode = file.buffer.mode.replace("b", "")
    file.seek(position)
    if is_buffered and file.writable():
        writable_files.add(weakref.ref(file, writable_files.discard))
    return file


def flush_received() -> None:
    """Before a reply: a file that is still held would keep the call's writes from its caller."""
    for each in writable_files.copy():
        if (file := each()) is not None:
            with contextlib.suppress(OSError, ValueError):
                # It raises for a text file that is being iterated: see `reduce_file`.
                file.tell()
                file.flush()


def _copy(fd: int) -> io.FileIO:
    """For a system with no /proc, and for a file that this user could not have opened."""
    with tempfile.TemporaryFile() as copy:
        while data := os.pread(fd, _COPY_SIZE, copy.tell()):
            copy.write(data)
        return io.FileIO(os.dup(copy.fileno()), "rb")


def _reduce_named(file: Any) -> tuple[Any, ...]:
    return _open_named, (file.name, reduce_file(file.file)[1])


def _open_named(name: str, arguments: tuple[Any, ...]) -> Any:
    """The name stays the sender's to delete."""
    return tempfile._TemporaryFileWrapper(_open_again(*arguments), name, delete=False)


def _reduce_spooled(all_on_disk: bool, file: Any) -> tuple[Any, ...]:
    # Text in memory cannot be pickled.
    if all_on_disk or isinstance(file._file, io.TextIOWrapper):
        file.rollover()
    return _rebuild, (type(file), vars(file))


def _reduce_upload(attribute: str, all_on_disk: bool, upload: Any) -> tuple[Any, ...]:
    state = vars(upload).copy()
    if all_on_disk and type(content := state.get(attribute)) is io.BytesIO:
        state[attribute] = _Spilled(content)
    return _rebuild, (type(upload), state)


class _Spilled:
    """Pickles as a temporary file with the same content and position."""

    def __init__(self, content: io.BytesIO) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        with tempfile.TemporaryFile() as file:
            file.write(self._content.getvalue())
            file.seek(self._content.tell())
            return reduce_file(file)


def _rebuild(kind: Any, state: dict[str, Any]) -> Any:
    """Pickle would look up `__setstate__`, and the empty wrapper's `__getattr__` would recurse."""
    wrapper = kind.__new__(kind)
    vars(wrapper).update(state)
    return wrapper
