"""A pool whose calls fail in each way, with each kind of `on_exception`."""

import gc
import os
import threading

import tools

from gsyncinvoke import Driver, InvokeError, SyncInvoker


class Failing(Driver):
    def on_worker_start(self, worker):
        gc.disable()

    def on_exception(self, error):
        if self.request.kwargs["hook"] == "replace":
            raise KeyError("another") from error
        if self.request.kwargs["hook"] == "answer":
            return "fallback"
        raise error

    def pid(self):
        return os.getpid()

    def error(self, data, hook):
        raise ValueError("no")

    def own_error(self, data, hook):
        raise InvokeError("no")

    def timeout(self, data, hook):
        tools.time_out()

    def unpicklable(self, data, hook):
        return threading.Lock()

    def stream(self, data, hook):
        yield 1
        raise ValueError("no")


sync = SyncInvoker(Failing, workers=1, after_timeout="keep", kill_after=1000)
