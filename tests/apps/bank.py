"""Transfers between two accounts in SQLite. $POOL has the pool's settings, as JSON."""

import json
import os
import sqlite3

import tools

from gsyncinvoke import Driver, SyncInvoker


def connect():
    return sqlite3.connect(f"{os.environ['SANDBOX']}/bank.db", timeout=60, check_same_thread=False)


class Bank(Driver):
    def on_worker_start(self, worker):
        self.db = connect()
        self.token = os.urandom(8).hex()
        with self.db:
            self.db.execute("CREATE TABLE IF NOT EXISTS entries (amount)")

    def on_worker_stop(self):
        self.db.close()

    def on_request(self):
        tools.note("hooks", f"on_request {self.request.action}")
        if tools.exists("refuse"):
            raise PermissionError("refused")

    def on_exception(self, error):
        tools.note("hooks", f"on_exception {self.request.action}")
        raise error

    def after_request(self):
        tools.note("hooks", f"after_request {self.request.action}")

    def add(self, amount):
        self.db.execute("INSERT INTO entries VALUES (?)", [amount])

    def commit(self):
        self.db.commit()

    def entries(self):
        return [amount for (amount,) in self.db.execute("SELECT amount FROM entries")]

    def each_entry(self):
        yield from self.entries()

    def identity(self):
        return os.getpid(), self.token

    def apply(self, function):
        return function(self)


sync = SyncInvoker(Bank, **{"workers": 1, **json.loads(os.environ.get("POOL", "{}"))})
