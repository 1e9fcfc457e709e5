"""A worker's side of one call: from the frame that brought it to the last reply."""

import pickle
from collections.abc import Sequence
from time import monotonic
from typing import Any

from .._core.errors import MessageTooLarge
from .._core.message import BATCH
from .._core.settings import Settings
from .._os import native
from .._protocol import codec, frames, remote_errors
from .._protocol.channel import Channel
from .._protocol.codec import Payload
from .._protocol.counters import Counters
from .._protocol.frames import ABORT, CALL, FAILURE, PINNED, VALUE, Frame
from .alarm import Alarm, DeadlineReached
from .batches import BatchRun
from .call_runner import CallRunner, timed_out

# Past the deadline, a caller that is keeping up has this long to ask for a stream's ending.
_LAST_ASK = 0.02


class CallHandler:
    """Loads a call, takes it through its steps, and pickles each reply."""

    def __init__(self, alarm: Alarm, counters: Counters, settings: Settings) -> None:
        self._alarm = alarm
        self._counters = counters
        self._limit = settings.max_message_size
        self._watches_caller = settings.cancel_abandoned
        self._action = b""
        # The caller has gone, or has not asked for another frame: send it none.
        self.is_unheard = False
        # After a batch: the kind of each caller's reply.
        self.batch_kinds: Sequence[int] = ()

    @property
    def action(self) -> str:
        return self._action.decode(errors="replace")

    def run(
        self, runner: CallRunner, channel: Channel, frame: Frame, waited: float
    ) -> tuple[int, bytes, int]:
        """Returns the last reply: its kind, what follows its header, and its size."""
        self._action, self.is_unheard, self.batch_kinds = frame.action, False, ()
        if self._watches_caller:
            self._alarm.canceller.watch(channel)
        try:
            message = self._alarm.run(channel.load, frame)
        except codec.PICKLE_ERRORS as error:
            return self._fail(channel, _not_loaded(channel, frame, error), may_have_run=False)
        if message[1] is BATCH:
            return self._run_batch(runner, channel, message[0], message[2], waited)
        reply = self._stage(runner, channel, message[0], *runner.start(message, waited))
        del message
        while runner.is_pinned:
            reply = self._next_step(runner, channel, frame, *reply)
        return reply

    def _run_batch(
        self, runner: CallRunner, channel: Channel, action: str, pickles: list[bytes], waited: float
    ) -> tuple[int, bytes, int]:
        batch = BatchRun(action, self._limit)
        try:
            self._alarm.run(batch.load, pickles)
        except DeadlineReached as reached:
            return self._fail(channel, timed_out(action, reached.__traceback__), may_have_run=False)
        outcomes = batch.run(runner, waited)
        self.batch_kinds = [kind for kind, _ in outcomes]
        # Each result is held to the limit, and not all of them together.
        data = pickle.dumps(outcomes, 5)
        try:
            return VALUE, self._write(channel, ([data], len(data)), action), len(data)
        except MessageTooLarge as error:
            return self._fail(channel, error, may_have_run=True)

    def _next_step(
        self, runner: CallRunner, channel: Channel, first: Frame, kind: int, body: bytes, size: int
    ) -> tuple[int, bytes, int]:
        """Send a reply that keeps the worker, and take the step that the caller asks for."""
        self._counters.show(first.action)
        if self._watches_caller:
            # A caller that leaves between steps interrupts nothing.
            self._alarm.canceller.watch(None)
        frame = self._offer(
            channel, frames.reply_header(kind, PINNED, first.ticket, 0, size) + body
        )
        if frame is None:
            self.is_unheard = True
            return self._stage(runner, channel, self.action, *runner.resume(ABORT, None))
        if self._watches_caller and frame.kind != ABORT:
            self._alarm.canceller.watch(channel)
        if frame.kind == CALL:
            self._counters.show(frame.action)
        action = frame.action.decode(errors="replace")
        try:
            value = self._alarm.run(channel.load, frame)
        except DeadlineReached:
            channel.skip(frame)
            return self._stage(runner, channel, action, *runner.resume(ABORT, None))
        except codec.PICKLE_ERRORS as error:
            return self._fail(channel, _not_loaded(channel, frame, error), may_have_run=False)
        return self._stage(runner, channel, action, *runner.resume(frame.kind, value))

    def _stage(
        self, runner: CallRunner, channel: Channel, action: str, kind: int, value: Any
    ) -> tuple[int, bytes, int]:
        if kind == FAILURE:
            return self._fail(channel, value, may_have_run=runner.has_started)
        try:
            payload = codec.encode_result(value, self._limit, action)
            if payload[1] <= frames.INLINE_LIMIT:
                return kind, b"".join(payload[0]), payload[1]
            return kind, self._write(channel, payload, action), payload[1]
        except Exception as error:
            if runner.is_pinned and not runner.is_session:
                runner.resume(ABORT, None)
            return self._fail(channel, error, may_have_run=True)

    def _fail(
        self, channel: Channel, error: BaseException, *, may_have_run: bool
    ) -> tuple[int, bytes, int]:
        payload = remote_errors.encode(error, self._limit, may_have_run=may_have_run)
        try:
            return FAILURE, self._write(channel, payload, self.action), payload[1]
        except MessageTooLarge as problem:
            payload = remote_errors.encode(problem, frames.INLINE_LIMIT, may_have_run=may_have_run)
            return FAILURE, channel.stage(payload), payload[1]

    def _write(self, channel: Channel, payload: Payload, action: str) -> bytes:
        try:
            return b"" if self.is_unheard else channel.stage(payload)
        except OSError as error:
            raise MessageTooLarge(
                f"There is no room for the {payload[1]} bytes of the result of {action!r}: "
                f"{error}. Send less at a time."
            ) from None

    def _offer(self, channel: Channel, reply: bytes) -> Frame | None:
        """Send a reply, and return the caller's next frame if it comes in time."""
        try:
            channel.send(reply)
            while True:
                left = self._alarm.at - monotonic()
                native.wait_readable(channel.fd, left if left > 0 else _LAST_ASK)
                if (frame := channel.receive()) is not None or left <= 0:
                    return frame
        except OSError:
            return None


def _not_loaded(channel: Channel, frame: Frame, error: BaseException) -> Exception:
    action = frame.action.decode(errors="replace")
    if not isinstance(error, DeadlineReached):
        return codec.unreadable(action, error, is_result=False)
    channel.skip(frame)
    return timed_out(action, error.__traceback__)
