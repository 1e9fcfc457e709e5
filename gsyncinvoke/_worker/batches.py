"""A worker's side of a batch: several callers' pickles in, and one outcome for each out."""

import pickle
from collections.abc import Sequence
from typing import Any

from .._core.batching import Inputs, Results, only_input
from .._core.errors import ConfigError, Error
from .._core.message import Message
from .._protocol import codec, remote_errors
from .._protocol.frames import ABORT, FAILURE, VALUE
from .alarm import DeadlineReached
from .call_runner import CallRunner

# The kind of reply, and its pickle.
Outcome = tuple[int, bytes]


class BatchRun:
    """One run of a batched method. What cannot travel fails only its own caller."""

    def __init__(self, action: str, limit: int) -> None:
        self._action = action
        self._limit = limit
        self._inputs = Inputs()
        self._carried: list[tuple[Any, ...]] = []
        # None where the method is yet to answer.
        self._outcomes: list[Outcome | None] = []

    def load(self, pickles: Sequence[bytes]) -> None:
        for data in pickles:
            try:
                try:
                    _, _, args, kwargs, carried = pickle.loads(data)
                except DeadlineReached:
                    raise
                except codec.PICKLE_ERRORS as error:
                    raise codec.unreadable(self._action, error, is_result=False) from error
                self._inputs.append(only_input(self._action, args, kwargs))
                self._carried.append(carried)
                self._outcomes.append(None)
            except (Error, TypeError) as error:
                self._outcomes.append(self._failure(error, may_have_run=False))

    def run(self, runner: CallRunner, waited: float) -> list[Outcome]:
        answers = iter(self._answer(runner, waited) if self._inputs else ())
        return [outcome or next(answers) for outcome in self._outcomes]

    def _answer(self, runner: CallRunner, waited: float) -> list[Outcome]:
        carried = runner.carried_by_batch(self._carried)
        message: Message = (self._action, None, (self._inputs,), {}, carried)
        kind, value = runner.start(message, waited)
        if kind == FAILURE:
            return [self._failure(value, may_have_run=runner.has_started)] * len(self._inputs)
        if runner.has_recovered:
            return [self._value(value)] * len(self._inputs)
        if type(value) is not Results or len(value) != len(self._inputs):
            if runner.is_pinned:
                runner.resume(ABORT, None)
            error = ConfigError(
                f"Something has replaced or wrapped the batched method {self._action!r}. If the "
                "code has changed, reload the server."
            )
            return [self._failure(error, may_have_run=True)] * len(self._inputs)
        for result in value:
            runner.note_error(result)
        return [
            self._failure(result, may_have_run=True)
            if isinstance(result, Exception)
            else self._value(result)
            for result in value
        ]

    def _value(self, value: object) -> Outcome:
        try:
            return VALUE, b"".join(codec.encode_result(value, self._limit, self._action)[0])
        except Error as error:
            return self._failure(error, may_have_run=True)

    def _failure(self, error: BaseException, *, may_have_run: bool) -> Outcome:
        return FAILURE, remote_errors.encode(error, self._limit, may_have_run=may_have_run)[0][0]
