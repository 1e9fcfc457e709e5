"""What a TaskQueue asks of its database."""

from typing import Any

from .._model import ItemFailure, TaskInfo, TaskStatus
from . import changes, prune, queries, rows
from .database import Database


class Store:
    """Runs each of a queue's operations in the kind of transaction that it needs."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def submit(self, row: dict[str, Any]) -> int:
        # With no key, a server needs only one statement.
        transaction = self.database.is_sqlite or row["task_key"] is not None
        return self.database.run(lambda c: rows.submit(c, row), transaction=transaction)

    def get(self, task_id: int) -> TaskInfo:
        return self.database.run(lambda c: queries.get(c, task_id))

    def search(
        self, labels: dict[str, Any], statuses: set[TaskStatus] | None, offset: int, limit: int
    ) -> list[TaskInfo]:
        return self.database.run(lambda c: queries.search(c, labels, statuses, offset, limit))

    def failed_items(self, task_id: int, offset: int, limit: int) -> list[ItemFailure]:
        return self.database.run(lambda c: queries.failed_items(c, task_id, offset, limit))

    def change(self, task_id: int, verb: str) -> bool:
        return self.database.write(lambda c: changes.change(c, task_id, verb, self.database.config))

    def retry(self, task_id: int, in_doubt: bool) -> int:
        with self.database.slow() as database:
            return database.write(lambda c: changes.retry(c, task_id, in_doubt, database.config))

    def prune(self, seconds: float) -> int:
        return prune.prune(self.database, seconds)
