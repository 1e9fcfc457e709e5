"""The chaos run's pools. Each call leaves a line, so that one run twice shows."""

import os
import signal
import sqlite3
import tempfile
import time

from gsyncinvoke import Driver, SyncInvoker, batched


class Echo(Driver):
    def on_worker_start(self, worker):
        self.index = worker.index
        self.ledger = os.open("ledger", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def on_worker_stop(self):
        os.close(self.ledger)

    def echo(self, token, padding, seconds):
        os.write(self.ledger, token.encode() + b"\n")
        if seconds:
            time.sleep(seconds)
        return token, padding

    @batched(max_size=8)
    def echo_each(self, tokens):
        return [self.echo(token, "", 0)[0] for token in tokens]

    def echo_here(self, token):
        return self.echo(f"{token}@{self.index}", "", 0)[0]

    def copy(self, upload, seconds):
        token = upload.read()
        download = tempfile.TemporaryFile(dir="files")  # noqa: SIM115
        download.write(token)
        self.echo(token.decode(), "", seconds)
        return download

    def overrun(self, seconds):
        """As a C call does, so that only the caller's own timer can keep the deadline."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        time.sleep(seconds)


class Bank(Driver):
    """It never rolls back, so only the rebuilding of the driver ends an open transaction."""

    def on_worker_start(self, worker):
        self.db = sqlite3.connect("bank.db", timeout=0.05, check_same_thread=False)
        self.db.execute("PRAGMA synchronous = OFF")

    def on_worker_stop(self):
        self.db.close()

    def on_request(self):
        self.request.on_cancel(self.db.interrupt)

    def add(self, token, amount):
        self.db.execute("INSERT INTO entries VALUES (?, ?)", (token, amount))

    def run_for_ever(self):
        self.db.execute(
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
        )

    def commit(self):
        self.db.commit()


sync = SyncInvoker(Echo, workers=4, kill_after=0.2)
bank = SyncInvoker(
    Bank, workers=2, cancel_abandoned=True, preload=True, max_workers=4, idle_timeout=0.5
)
