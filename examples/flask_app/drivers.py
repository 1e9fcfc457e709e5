"""Everything that blocks. It runs in gsyncinvoke's workers, never in gunicorn's."""

import time
from collections.abc import Iterator

import database
from database import User

from gsyncinvoke import Driver, SyncInvoker, Worker
from gsyncinvoke.tasks import Task, TaskQueue


class Users(Driver):
    def on_worker_start(self, worker: Worker) -> None:
        self.db = database.connect()

    def on_worker_stop(self) -> None:
        self.db.close()

    def find_user(self, user_id: int) -> User | None:
        query = "SELECT id, name, email FROM users WHERE id = ?"
        row = self.db.execute(query, (user_id,)).fetchone()
        return User(*row) if row else None

    def export(self) -> Iterator[list[tuple[int, str, str | None]]]:
        """A generator streams. Short reads keep no lock while the caller takes its time."""
        query = "SELECT id, name, email FROM users WHERE id > ? ORDER BY id LIMIT 1000"
        last = 0
        while rows := self.db.execute(query, (last,)).fetchall():
            yield rows
            last = rows[-1][0]


class Reports(Driver):
    def build(self, seconds: float) -> str:
        time.sleep(seconds)  # Stands for a vendor's SDK.
        return f"built in {seconds:g} s"


sync = SyncInvoker(Users, workers=2)
# Slow work has a pool of its own, so that it cannot make a look-up wait.
reports = SyncInvoker(Reports, workers=3, max_waiting=1)

tasks = TaskQueue("sqlite:///tasks.db")


@tasks.register
class SendCoupon(Task):
    """Send a coupon to each user who was here in the last `days` days."""

    concurrency = 2

    def on_worker_start(self, worker: Worker) -> None:
        self.db = database.connect()

    def on_worker_stop(self) -> None:
        self.db.close()

    def items(self) -> list[int]:
        query = "SELECT id FROM users WHERE days_away < ?"
        return [user_id for (user_id,) in self.db.execute(query, (self.params.get("days", 30),))]

    def do(self, user_id: int) -> None:
        (email,) = self.db.execute("SELECT email FROM users WHERE id = ?", (user_id,)).fetchone()
        if email is None:
            raise ValueError("the user has no email address")
        coupon = self.params.get("coupon", 7)
        send(email, coupon)
        with self.db:
            self.db.execute("INSERT INTO coupons VALUES (?, ?)", (user_id, coupon))


def send(email: str, coupon: int) -> None:
    time.sleep(0.005)  # Stands for a mail service.
