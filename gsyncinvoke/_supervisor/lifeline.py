"""The two pipes from a generation's launcher to its supervisor.

Nothing is written to the lifeline: the generation ends when its last holder closes it. Commands
have a pipe of their own, so that a launcher that has released the lifeline can still send them.
"""

import os
from typing import TYPE_CHECKING

from .._os import native

if TYPE_CHECKING:
    from .._os.children import Children

STOP = b"s"
STOP_NOW = b"n"  # Stop, and wait for no call or item.
RETIRE = b"r"  # A newer generation runs the services.
RESUME = b"c"  # Undoes RETIRE.


class Lifeline:
    """The supervisor's end of both pipes, and what it has heard on them."""

    def __init__(self, lifeline: int, commands: int, children: "Children") -> None:
        self._children = children
        self._commands = commands
        self._open = [lifeline, commands]
        self.stopping = False
        # False if it stops only because the lifeline has closed, while its server goes on.
        self.server_stops = False
        self.stop_now = False
        self.retired = False
        for fd in self._open:
            children.also_wait_for(fd, True)

    def listen(self) -> None:
        for fd in [fd for fd in self._open if native.wait_readable(fd, 0)]:
            if not (heard := os.read(fd, 2**16)):
                self._open.remove(fd)
                self._children.also_wait_for(fd, False)
            self.stop_now = self.stop_now or STOP_NOW in heard
            if self.stop_now or STOP in heard or (not heard and fd == self._commands):
                self.server_stops = True
            self.stopping = self.stopping or self.server_stops or not heard
            if RETIRE in heard or RESUME in heard:
                self.retired = heard.rfind(RETIRE) > heard.rfind(RESUME)
