"""Everything that blocks. It runs in gsyncinvoke's workers, never in gunicorn's."""

import gzip
import hashlib
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from typing import IO

import database
import provider
from database import User

from gsyncinvoke import Driver, SyncInvoker, Worker
from gsyncinvoke.tasks import ItemFailed, SlowDown, Task, TaskQueue


class Users(Driver):
    def on_worker_start(self, worker: Worker) -> None:
        self.db = database.connect()

    def on_worker_stop(self) -> None:
        self.db.close()

    def find_user(self, user_id: int) -> User | None:
        query = "SELECT id, name, email FROM users WHERE id = ?"
        row = self.db.execute(query, (user_id,)).fetchone()
        return User(*row) if row else None

    def count_coupons(self, coupon: int) -> int:
        query = "SELECT count(DISTINCT user_id) FROM coupons WHERE coupon = ?"
        return self.db.execute(query, (coupon,)).fetchone()[0]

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

    def hash_password(self, password: str) -> str:
        return hashlib.pbkdf2_hmac("sha256", password.encode(), b"demo", 4_000_000).hex()

    def compress(self, upload: IO[bytes]) -> IO[bytes]:
        """Files travel both ways, at any size. The result is deleted when the view closes it."""
        result = tempfile.TemporaryFile()  # noqa: SIM115
        with gzip.GzipFile(fileobj=result, mode="wb", filename="") as packed:
            shutil.copyfileobj(upload, packed)
        result.seek(0)
        return result


sync = SyncInvoker(Users, workers=2)
# Slow work has a pool of its own, so that it cannot make a look-up wait.
reports = SyncInvoker(Reports, workers=3, max_waiting=1)

tasks = TaskQueue("sqlite:///tasks.db")


# 25 mails at once, and 100 a second at most. A mail that raises is tried again. If 50 tries fail in
# a row, the provider is down, and the task pauses.
@tasks.register(threads=25, rate=100, retries=5, pause_after=50)
class SendCoupon(Task):
    """Send a coupon to each user who was here in the last `days` days."""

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
            raise ItemFailed("the user has no email address")
        coupon = self.params.get("coupon", 7)
        send(email, coupon)
        try:
            with self.db:
                self.db.execute("INSERT INTO coupons VALUES (?, ?)", (user_id, coupon))
        except sqlite3.Error as error:
            # Any other error would be retried, and the mail sent again.
            raise ItemFailed(f"the mail was sent, but not noted: {error}") from error


def send(email: str, coupon: int) -> None:
    status = provider.post(email, f"Your coupon is number {coupon}.")
    if status == 429:
        raise SlowDown(1)
    if status != 200:
        raise ConnectionError(f"the mail provider answered {status}")
