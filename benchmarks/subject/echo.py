"""The chaos run's pool. Each call leaves a line, so that one run twice shows."""

import os
import time

from gsyncinvoke import Driver, SyncInvoker


class Echo(Driver):
    def on_worker_start(self, worker):
        self.ledger = os.open("ledger", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def on_worker_stop(self):
        os.close(self.ledger)

    def echo(self, token, padding, seconds):
        os.write(self.ledger, token.encode() + b"\n")
        if seconds:
            time.sleep(seconds)
        return token, padding


sync = SyncInvoker(Echo, workers=4, kill_after=0.2)
