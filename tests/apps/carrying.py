"""Two pools with integrations of the user's own."""

import contextlib
from contextvars import ContextVar

import tools
from kit import Kit

from gsyncinvoke import Integration, SyncInvoker

request_id = ContextVar("request_id", default="default")
from_the_start_hook = ContextVar("from_the_start_hook")


class Tenant(Integration):
    current = None

    def capture(self):
        return self.current

    @contextlib.contextmanager
    def around(self, value):
        if value == "unknown":
            raise LookupError(value)
        tools.note("around", f"enter {value}")
        try:
            yield
        except Exception as error:
            tools.note("around", type(error).__name__)
            if isinstance(error, tools.Frozen):
                raise
        finally:
            tools.note("around", f"exit {value}")


class Carrier(Kit):
    def on_worker_start(self, worker):
        super().on_worker_start(worker)
        request_id.set("the start hook's")
        from_the_start_hook.set("kept")

    def on_request(self):
        tools.note("around", "on_request")

    def after_request(self):
        tools.note("around", "after_request")

    def read(self):
        seen = request_id.get(), from_the_start_hook.get()
        from_the_start_hook.set("changed")
        return seen

    def read_lazily(self):
        for _ in range(2):
            yield request_id.get()

    def describe(self):
        return self.request.remaining(), request_id.get()

    def ask_the_other_pool(self, timeout):
        return other.invoke(timeout).describe()


tenant = Tenant()
read_by_value = lambda: request_id.get()  # noqa: E731
sync = SyncInvoker(Carrier, workers=1, kill_after=1000, integrations=[request_id, tenant])
other = SyncInvoker(Carrier, name="other", workers=1, integrations=[request_id])
