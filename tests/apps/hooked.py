"""A driver with every hook. A call's `plan` says what each hook does."""

import json
import os

import tools

from gsyncinvoke import Driver, InvokeError, Status, SyncInvoker


class Hooked(Driver):
    def _hook(self, name):
        tools.note("hooks", name)
        match self.request.kwargs.get("plan", {}).get(name):
            case "raise":
                raise KeyError(name)
            case "hang":
                tools.time_out()
            case "answer":
                return True

    def on_request(self):
        self._hook("on_request")

    def after_request(self):
        self._hook("after_request")

    def action_not_found(self):
        return self.request.action if self._hook("action_not_found") else super().action_not_found()

    def on_exception(self, error):
        if self._hook("on_exception"):
            return type(error).__name__, error.status, repr(error.__cause__)
        raise error

    def work(self, plan):
        self._hook("work")
        return "worked"

    def refuse(self, plan):
        error = InvokeError("refused")
        error.status = Status.TIMEOUT
        raise error

    def describe(self, *args, **kwargs):
        request = self.request
        return request.action, request.args, request.kwargs, request.remaining()

    def rows(self, plan):
        yield 1
        self._hook("work")


sync = SyncInvoker(Hooked, workers=1, **json.loads(os.environ.get("POOL", "{}")))
