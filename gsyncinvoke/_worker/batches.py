"""A worker's side of a batch: several callers' pickles in, and one answer for each out."""

from collections.abc import Sequence
from typing import Any

from .._core.batching import Inputs, Results, only_input
from .._core.errors import ConfigError, Error
from .._protocol import codec, remote_errors
from .._protocol.codec import Message, Packed
from .._protocol.files import MAX_FILES
from .._protocol.frames import ABORT, FAILURE, VALUE
from .alarm import DeadlineReached
from .hosted_driver import HostedDriver

# The kind of reply, and its pickle.
Answer = tuple[int, Packed]


class BatchRun:
    """One run of a batched method. What cannot travel fails only its own caller."""

    def __init__(self, action: str, limit: int) -> None:
        self._action = action
        self._limit = limit
        self.files = 0  # in the answers so far
        self._inputs = Inputs()
        self._carried: list[tuple[Any, ...]] = []
        # None where the method is yet to answer.
        self._answers: list[Answer | None] = []

    def load(self, calls: Sequence[Packed]) -> None:
        for call in calls:
            try:
                try:
                    _, _, args, kwargs, carried = codec.unpack(*call)
                except DeadlineReached:
                    raise
                except codec.PICKLE_ERRORS as error:
                    raise codec.unreadable(self._action, error, is_result=False) from error
                self._inputs.append(only_input(self._action, args, kwargs))
                self._carried.append(carried)
                self._answers.append(None)
            except (Error, TypeError) as error:
                self._answers.append(self._failure(error, may_have_run=False))

    def run(self, hosted: HostedDriver, waited: float) -> list[Answer]:
        answers = iter(self._answer(hosted, waited) if self._inputs else ())
        return [answer or next(answers) for answer in self._answers]

    def _answer(self, hosted: HostedDriver, waited: float) -> list[Answer]:
        carried = hosted.carried_by_batch(self._carried)
        message: Message = (self._action, None, (self._inputs,), {}, carried)
        kind, value = hosted.start(message, waited)
        if kind == FAILURE:
            return [self._failure(value, may_have_run=hosted.has_started)] * len(self._inputs)
        if hosted.has_recovered:
            return [self._value(value) for _ in self._inputs]
        if type(value) is not Results or len(value) != len(self._inputs):
            if hosted.is_pinned:
                hosted.resume(ABORT, None)
            error = ConfigError(
                f"Something has replaced or wrapped the batched method {self._action!r}. If the "
                "code has changed, reload the server."
            )
            return [self._failure(error, may_have_run=True)] * len(self._inputs)
        for result in value:
            hosted.note_error(result)
        return [
            self._failure(result, may_have_run=True)
            if isinstance(result, Exception)
            else self._value(result)
            for result in value
        ]

    def _value(self, value: object) -> Answer:
        try:
            data, files = codec.pack(codec.encode(value, self._limit, self._action))
            if self.files + len(files) > MAX_FILES:
                raise codec.too_many_files(self._action, is_result=True)
            self.files += len(files)
            return VALUE, (data, files)
        except Error as error:
            return self._failure(error, may_have_run=True)

    def _failure(self, error: BaseException, *, may_have_run: bool) -> Answer:
        return FAILURE, codec.pack(
            remote_errors.encode(error, self._limit, may_have_run=may_have_run)
        )
