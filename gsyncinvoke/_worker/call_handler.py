"""A worker's side of one call: from the frame that brought it to the reply."""

import sys
from time import monotonic

from .._os import native
from .._protocol import codec, frames, remote_errors
from .._protocol.table import Table
from .alarm import Alarm, DeadlineReached
from .call_runner import CallRunner, Steps, advance, timed_out

# Past the deadline, a caller that is keeping up has this long to ask for the stream's ending.
_LAST_ASK = 0.02


class CallHandler:
    def __init__(self, table: Table, row: int, alarm: Alarm, limit: int) -> None:
        self._table = table
        self._row = row
        self._alarm = alarm
        self._limit = limit
        self.action = ""
        # The caller of a stream has gone, or has not asked for another frame: send it none.
        self.unheard = False

    def run(
        self, engine: CallRunner, channel: frames.Channel, ticket: int, body: bytes | None
    ) -> tuple[int, codec.Payload]:
        self.action = ""
        self.unheard = False
        try:
            try:
                message = self._alarm.run(channel.load, body)
                self.action = message[0]
            except Exception as error:
                raise codec.unreadable("An argument of the call", error) from error
            self._table.set_action(self._row, self.action)
            steps = engine.perform(*message)
            is_stream, value = advance(steps)
            if is_stream:
                value = self._stream(steps, channel, ticket)
            return frames.VALUE, codec.encode_result(value, self._limit, self.action)
        except DeadlineReached as reached:
            if not self.action:
                channel.skip(body)
            return self.failure(timed_out(self.action, reached.__traceback__))
        except SystemExit:
            raise
        except BaseException as error:
            return self.failure(error)

    def failure(self, error: BaseException) -> tuple[int, codec.Payload]:
        packed = remote_errors.pack(error, self._limit)
        # Its frames hold the arguments in a cycle, and an idle worker collects no garbage.
        error.__traceback__ = None
        return frames.FAILURE, codec.encode_result(packed, sys.maxsize, self.action)

    def _stream(self, steps: Steps, channel: frames.Channel, ticket: int) -> object:
        """Make each item only when the caller asks for it."""
        kind, payload = frames.STREAM, frames.NOTHING
        try:
            while not self.unheard:
                self.unheard = not self._offer(
                    channel, channel.pack(kind, 0, ticket, 0, 0, payload)
                )
                if self.unheard and monotonic() < self._alarm.deadline:
                    break
                # Past the deadline, this step is the one that tells the hooks.
                more, item = advance(steps)
                if not more:
                    return item
                kind, payload = frames.ITEM, codec.encode_result(item, self._limit, self.action)
        finally:
            steps.close()
        return None

    def _offer(self, channel: frames.Channel, frame: bytes) -> bool:
        """Send a frame, and say whether the caller asks for another in time."""
        try:
            channel.send(frame)
            while True:
                left = self._alarm.deadline - monotonic()
                native.wait_readable(channel.fd, left if left > 0 else _LAST_ASK)
                if channel.receive() is not None:
                    return True
                if left <= 0:
                    return False
        except OSError:
            return False
