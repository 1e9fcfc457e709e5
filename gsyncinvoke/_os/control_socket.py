"""The socket between one of our processes and its child.

The child sends messages, and faulthandler writes its traces in between. The parent sends a
byte to make an idle worker look at its slot.
"""

import json
import os
import sys
from typing import Any

from .._core.own_code import is_installed

# No trace holds this byte, and JSON escapes it.
_MARK = b"\0"
_LONGEST_TRACE = 2**16


def encode_message(kind: str, value: Any) -> bytes:
    return _MARK + json.dumps([kind, value]).encode() + b"\n"


class ControlSocket:
    """The child's end."""

    def __init__(self, fd: int, parent_death_pipe: int = -1) -> None:
        self.fd = fd
        self.parent_death_pipe = parent_death_pipe

    def send(self, kind: str, value: Any = True) -> None:
        data = encode_message(kind, value)
        while data:
            data = data[os.write(self.fd, data) :]

    def send_source_files(self, *more: str) -> None:
        """Name the application's own source files, for reloading."""
        files = [
            *more,
            *(getattr(m, "__dict__", {}).get("__file__") for m in [*sys.modules.values()]),
        ]
        self.send("files", [f for f in files if isinstance(f, str) and not is_installed(f)])


class Inbox:
    """What the parent has read from a control socket."""

    def __init__(self) -> None:
        self.messages: dict[str, Any] = {}
        self._trace = b""
        self._unfinished = b""

    def feed(self, data: bytes) -> None:
        data, self._unfinished = self._unfinished + data, b""
        while data:
            trace, mark, data = data.partition(_MARK)
            self._trace = (self._trace + trace)[-_LONGEST_TRACE:]
            line, end, data = data.partition(b"\n")
            if not end:
                self._unfinished = mark + line
                continue
            try:
                kind, value = json.loads(line)
            except ValueError:  # A crash in mid-message.
                self._trace += line + end
            else:
                self.messages[kind] = value

    def trace_has(self, text: str) -> bool:
        return text.encode() in self._trace

    def take_trace(self) -> str:
        trace, self._trace = self._trace, b""
        return trace.decode(errors="replace").strip()
