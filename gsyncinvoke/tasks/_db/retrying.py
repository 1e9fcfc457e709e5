"""Repeating a statement for as long as the database is away."""

import time
from collections.abc import Callable

import sqlalchemy as sa

from ..._os.log import log
from .database import Database, T, Work
from .errors import describe, is_transient

_BETWEEN_TRIES = 0.2


class RetryingDatabase:
    """The database of a process that has outcomes to save, and keeps them until it can.

    A failed write may have committed, so all work that is run here must be safe to repeat.
    """

    def __init__(self, database: Database, label: str, gives_up: Callable[[float], bool]) -> None:
        """`gives_up` is asked after each failure, with the seconds since the first."""
        self._database = database
        self._label = label
        self._gives_up = gives_up

    def run(self, work: Work[T], *, transaction: bool = False) -> T:
        began = None
        while True:
            try:
                return self._database.run(work, 1.0, transaction=transaction)
            except sa.exc.DBAPIError as error:
                if not is_transient(error):
                    raise
                waited = 0.0 if began is None else time.monotonic() - began
                if began is None:
                    began = time.monotonic()
                    log.warning("%s waits for the database: %s", self._label, describe(error))
                if self._gives_up(waited):
                    raise
                time.sleep(_BETWEEN_TRIES)

    def write(self, work: Work[T]) -> T:
        return self.run(work, transaction=True)
