"""The steps of a call to a batched method."""

import pickle
from collections.abc import Callable
from time import monotonic

from .._core.batching import Batching
from .._core.errors import Error
from .._protocol import codec, remote_errors
from .._protocol.frames import FAILURE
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
        # By action: calls within their max_wait. They are not in the queue, so they hold nobody up.
        self._filling: dict[str, dict[Call, None]] = {}

    def perform(self, call: Call, batching: Batching, max_waiting: int | None) -> Steps[Reply]:
        queue, call.batching = self._queue, batching
        try:
            if batching.max_wait:
                yield from self._fill(call, batching, max_waiting)
            else:
                queue.enter(call, max_waiting)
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
            self._leave(call)

    def _fill(self, call: Call, batching: Batching, max_waiting: int | None) -> Steps[None]:
        queue = self._queue
        call.payload = codec.copy_pieces(call.payload)
        # Half of a budget is always left for the run.
        until = call.arrival + min(batching.max_wait, call.budget / 2)
        with queue.mutex:
            filling = self._filling.setdefault(call.action, {})
            filling[call] = None
        while call in filling and len(filling) < batching.max_size and monotonic() < until:
            yield until, ()
        with queue.mutex:
            if call in filling:
                calls = list(filling)
                filling.clear()
                queue.enter_together(calls, max_waiting)
            queue.listen_for(call)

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

    def _leave(self, call: Call) -> None:
        with self._queue.mutex:
            self._filling.get(call.action, {}).pop(call, None)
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
