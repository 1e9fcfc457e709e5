"""The steps of a call to a batched method."""

import pickle
from collections.abc import Callable
from time import monotonic

from .._core.batching import Batching
from .._core.errors import Error
from .._protocol import codec, remote_errors
from .._protocol.frames import FAILURE, INLINE_LIMIT
from .batch import Batch
from .call import ANSWERED, DISCONNECTED, SENT, UNSENT, Call
from .call_queue import CallQueue
from .transport import Reply
from .waiters import Steps


class BatchedCalls:
    """Takes one process's calls to batched methods through the queue, which forms the batches."""

    def __init__(
        self,
        queue: CallQueue,
        look: Callable[[Call], bool],
        conclude: Callable[[Call], Reply],
        abandon: Callable[[Call], None],
    ) -> None:
        """The three functions are the client's, and serve a batch's carrier as any other call."""
        self._queue = queue
        self._look = look
        self._conclude = conclude
        self._abandon = abandon
        # By action and event loop: calls that are not yet in the queue, and so hold nobody up.
        self._filling: dict[tuple[str, object], dict[Call, None]] = {}

    def perform(self, call: Call, batching: Batching, max_waiting: int | None) -> Steps[Reply]:
        queue, call.batching = self._queue, batching
        try:
            yield from self._fill(call, batching, max_waiting)
            while (stage := call.stage) is UNSENT or stage is SENT:
                if stage is SENT:
                    yield from self._await_batch(call)
                elif call.batch is not None:
                    with queue.mutex:
                        # Another thread may just be sending it.
                        if call.stage is UNSENT:
                            call.batch = None
                            queue.enter(call, None, again=True)
                else:
                    yield call.wake_at, ()
                    if call.batch is None:
                        self._look(call)
            return (
                read_outcome(call.action, *call.outcome)
                if stage is ANSWERED
                else self._conclude(call)
            )
        finally:
            self._leave(call, max_waiting)

    def _fill(self, call: Call, batching: Batching, max_waiting: int | None) -> Steps[None]:
        """With no max_wait, gather only those that call in this turn of the event loop."""
        queue, key = self._queue, (call.action, call.waiter.loop)
        if call.payload[1] > INLINE_LIMIT:
            call.payload = codec.copy_pieces(call.payload)
        with queue.mutex:
            filling = self._filling.setdefault(key, {})
            filling[call] = None
            if len(filling) >= batching.max_size:
                return self._flush(call, max_waiting)
            if len(filling) > 1 and not batching.max_wait:
                return
        # Half of a budget is always left for the run.
        until = call.arrival + min(batching.max_wait, call.budget / 2)
        yield until, ()
        while call in filling and monotonic() < until:
            yield until, ()
        with queue.mutex:
            if call in filling:
                self._flush(call, max_waiting)

    def _flush(self, call: Call, max_waiting: int | None) -> None:
        calls = list(filling := self._filling.pop((call.action, call.waiter.loop)))
        filling.clear()
        self._queue.enter_together(calls, max_waiting)

    def _await_batch(self, call: Call) -> Steps[None]:
        batch: Batch = call.batch
        mutex = self._queue.mutex
        carrier = batch.carrier
        with mutex:
            is_reader = batch.reader is call
        if not is_reader:
            yield call.wake_at, ()
        elif carrier.stage is SENT or carrier.stage is DISCONNECTED:
            watched = (carrier.connection,) if carrier.stage is SENT else ()
            yield min(call.wake_at, carrier.wake_at), watched  # type: ignore[misc]
        now = monotonic()
        with mutex:
            if is_reader:
                self._read(batch)
            if call.stage is SENT:
                call.time_passed(now)

    def _read(self, batch: Batch) -> None:
        carrier = batch.carrier
        try:
            if self._look(carrier):
                batch.turn_back()
            elif carrier.stage is not SENT and carrier.stage is not DISCONNECTED:
                batch.answer(*self._conclude(carrier))
        except Error as error:
            batch.answer(FAILURE, error)

    def _leave(self, call: Call, max_waiting: int | None) -> None:
        with self._queue.mutex:
            if call in (filling := self._filling.get((call.action, call.waiter.loop), {})):
                del filling[call]
                # The others may have left it to this call to queue them.
                self._flush(call, max_waiting)
            self._queue.leave(call)
            batch, call.batch = call.batch, None
            call.close()
            if batch is not None:
                batch.leave(call)
                if not batch.members:
                    self._abandon(batch.carrier)


def read_outcome(action: str, kind: int, data: bytes) -> Reply:
    try:
        value = pickle.loads(data)
    except codec.PICKLE_ERRORS as error:
        return FAILURE, codec.unreadable(action, error, is_result=True)
    return kind, remote_errors.decode(value) if kind == FAILURE else value
