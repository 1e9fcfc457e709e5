"""A pool with a fallback, whose driver has a connection that is tied to its thread."""

import os
import sqlite3

import tools
from flask import Flask

from gsyncinvoke import Driver, SyncInvoker


class Tied(Driver):
    def on_worker_start(self, worker):
        self.db = sqlite3.connect(":memory:")
        tools.note("starts", os.getpid())

    def on_worker_stop(self):
        tools.note("stops", os.getpid())

    def pid(self):
        return self.db.execute("SELECT ?", [os.getpid()]).fetchone()[0]

    def count(self):
        yield from range(2)


sync = SyncInvoker(Tied, workers=1, fallback="inline")
getpid = sync.offload(os.getpid, timeout=1e-9)
app = Flask(__name__)


@app.get("/ping")
def ping():
    try:
        return str(sync.invoke().pid())
    except Exception as error:
        return type(error).__name__
