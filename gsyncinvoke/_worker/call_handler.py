"""A worker's side of one call: from the frame that brought it to the last reply."""

import os
import sys
from collections.abc import Sequence
from time import monotonic

from .._core.errors import ConfigError, MessageTooLarge
from .._os import native
from .._os.log import log
from .._protocol import codec, remote_errors
from .._protocol.codec import BATCH, INLINE_LIMIT, Packed, Payload
from .._protocol.counters import Counters
from .._protocol.frames import (
    ABORT,
    CALL,
    FAILURE,
    PINNED,
    VALUE,
    Channel,
    Reply,
    RequestHeader,
    reply_header,
)
from .alarm import Alarm, DeadlineReached
from .batches import BatchRun
from .config import WorkerConfig
from .hosted_driver import HostedDriver, timed_out
from .intake import Intake
from .leftovers import user_threads

NO_DEBUGGER = (
    "The call reached a breakpoint, but a worker has no terminal for a debugger. Run the call in "
    "this process with `with gsyncinvoke.testing.inline(pool):`, or name a remote debugger in "
    "PYTHONBREAKPOINT."
)
# Past the deadline, a caller that is keeping up has this long to ask for a stream's ending.
_LAST_ASK = 0.02

# A reply that is ready to send: its kind, what follows its header, and the size of its pickle.
ReadyReply = tuple[int, bytes, int]


class CallHandler:
    """Loads a call, takes it through its steps, and pickles each reply."""

    def __init__(
        self, alarm: Alarm, counters: Counters, intake: Intake, config: WorkerConfig
    ) -> None:
        # After a batch: the kind of each caller's reply.
        self.batch_kinds: Sequence[int] = ()
        self._alarm = alarm
        self._counters = counters
        self._intake = intake
        self._label = config.label(os.getpid())
        self._limit = config.settings.max_message_size
        self._watches_caller = config.settings.cancel_abandoned
        self._streams_warned_of: set[bytes] = set()

    def run(
        self, hosted: HostedDriver, channel: Channel, ticket: int, name: bytes, waited: float
    ) -> ReadyReply:
        """Returns the last reply."""
        if self._watches_caller:
            self._alarm.canceller.watch(channel)
        try:
            message = self._alarm.run(Channel.load, channel)
        except codec.PICKLE_ERRORS as error:
            return self._refuse_unloaded(channel, name, error)
        if message[1] is BATCH:
            return self._run_batch(hosted, channel, message[0], message[2], waited)
        # An error kept in a local would keep this frame, and so the arguments, in a cycle.
        reply = self._prepare(hosted, channel, message[0], hosted.start(message, waited))
        if not hosted.is_pinned:
            return reply
        del message
        return self._serve_steps(hosted, channel, ticket, name, reply)

    def _run_batch(
        self,
        hosted: HostedDriver,
        channel: Channel,
        action: str,
        calls: list[Packed],
        waited: float,
    ) -> ReadyReply:
        batch = BatchRun(action, self._limit)
        try:
            self._alarm.run(batch.load, calls)
        except DeadlineReached as reached:
            error = timed_out(action, reached.__traceback__)
            return self._fail(channel, action, error, may_have_run=False)
        finally:
            calls.clear()
        answers = batch.run(hosted, waited)
        self.batch_kinds = [kind for kind, _ in answers]
        # Each result is held to the limit, and not all of them together.
        payload = codec.encode_batch(answers, has_files=batch.files > 0)
        try:
            return VALUE, *_write(channel, payload, action)
        except MessageTooLarge as error:
            return self._fail(channel, action, error, may_have_run=True)

    def _serve_steps(
        self, hosted: HostedDriver, channel: Channel, ticket: int, name: bytes, reply: ReadyReply
    ) -> ReadyReply:
        """The rest of a stream or a session. Each reply but the last keeps the worker."""
        older_threads = set(sys._current_frames())
        while hosted.is_pinned:
            self._counters.show(name)
            if self._watches_caller:
                # A caller that leaves between steps interrupts nothing.
                self._alarm.canceller.watch(None)
            kind, body, size = reply
            header = self._offer(channel, reply_header(size, kind, ticket, PINNED, 0) + body)
            if header is not None:
                reply = self._take_step(hosted, channel, header[2], header[7])
                continue
            was_stream = not hosted.is_session
            reply = hosted.resume(ABORT, None)[0], b"", 0
            # The caller has gone, or has not asked for another frame: send it none.
            self._intake.drop(channel)
            if was_stream:
                self._warn_of_threads(name, older_threads)
        return reply

    def _take_step(
        self, hosted: HostedDriver, channel: Channel, kind: int, name: bytes
    ) -> ReadyReply:
        if self._watches_caller and kind != ABORT:
            self._alarm.canceller.watch(channel)
        if kind == CALL:
            self._counters.show(name)
        try:
            value = self._alarm.run(Channel.load, channel)
        except DeadlineReached:
            channel.skip()
            kind, value = ABORT, None
        except codec.PICKLE_ERRORS as error:
            return self._refuse_unloaded(channel, name, error)
        action = name.decode(errors="replace")
        return self._prepare(hosted, channel, action, hosted.resume(kind, value))

    def _offer(self, channel: Channel, reply: bytes) -> RequestHeader | None:
        """Send a reply, and return the caller's next frame if it comes in time."""
        try:
            channel.send(reply)
            while True:
                left = self._alarm.at - monotonic()
                native.wait_readable(channel.fd, left if left > 0 else _LAST_ASK)
                if (header := channel.receive()) is not None or left <= 0:
                    return header  # type: ignore[no-any-return]
        except OSError:
            return None

    def _warn_of_threads(self, name: bytes, older_threads: set[int]) -> None:
        if name not in self._streams_warned_of and user_threads() - older_threads:
            self._streams_warned_of.add(name)
            log.warning(
                "%s: the stream %r was closed early, and a thread that it started is still "
                "running. The worker shows as idle, but its next call shares it with that thread. "
                "Stop and join the thread in a `finally` block of the generator.",
                self._label,
                name.decode(errors="replace"),
            )

    def _prepare(
        self, hosted: HostedDriver, channel: Channel, action: str, reply: Reply
    ) -> ReadyReply:
        kind, value = reply
        if kind == FAILURE:
            return self._fail(channel, action, value, may_have_run=hosted.has_started)
        try:
            payload = codec.encode(value, self._limit, action)
            if type(payload) is bytes:
                return kind, payload, len(payload)
            return kind, *_write(channel, payload, action)
        except Exception as error:
            if hosted.is_pinned and not hosted.is_session:
                hosted.resume(ABORT, None)
            return self._fail(channel, action, error, may_have_run=True)

    def _refuse_unloaded(self, channel: Channel, name: bytes, error: BaseException) -> ReadyReply:
        action = name.decode(errors="replace")
        if isinstance(error, DeadlineReached):
            channel.skip()
            error = timed_out(action, error.__traceback__)
        else:
            error = codec.unreadable(action, error, is_result=False)
        return self._fail(channel, action, error, may_have_run=False)

    def _fail(
        self, channel: Channel, action: str, error: BaseException, *, may_have_run: bool
    ) -> ReadyReply:
        # What pdb.set_trace() raises when it has no terminal.
        if type(error) is getattr(sys.modules.get("bdb"), "BdbQuit", None):
            error = ConfigError(NO_DEBUGGER).with_traceback(error.__traceback__)
        payload = remote_errors.encode(error, self._limit, may_have_run=may_have_run)
        try:
            return FAILURE, *_write(channel, payload, action)
        except MessageTooLarge as problem:
            payload = remote_errors.encode(problem, INLINE_LIMIT, may_have_run=may_have_run)
            return FAILURE, *channel.prepare(payload)


def _write(channel: Channel, payload: Payload, action: str) -> tuple[bytes, int]:
    try:
        return channel.prepare(payload)
    except OSError as error:
        raise MessageTooLarge(
            f"There is no room for the result of {action!r}: {error}. Send less at a time."
        ) from None
