"""A pool for each integration. Each library is set up to record, and to send nothing."""

from contextvars import ContextVar

import flask
import sentry_sdk
import structlog
from django.conf import settings
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from sentry_sdk.transport import Transport

from gsyncinvoke import Driver, SyncInvoker


class Discard(Transport):
    def capture_envelope(self, envelope):
        pass


class Empty(Driver):
    def nothing(self):
        pass


app = flask.Flask(__name__)
request_id = ContextVar("request_id")
settings.configure()
trace.set_tracer_provider(TracerProvider())
sentry_sdk.init(
    "http://key@127.0.0.1/1", transport=Discard, traces_sample_rate=1, default_integrations=False
)

NAMES = ("flask", "django", "sqlalchemy", "opentelemetry", "sentry", "structlog")
ENTRIES = {"none": [], "ContextVar": [request_id], **{name: [name] for name in NAMES}}
pools = {
    name: SyncInvoker(Empty, name=name, workers=1, integrations=entries)
    for name, entries in ENTRIES.items()
}


def enter_request(stack):
    """Give every integration something to carry."""
    stack.enter_context(app.app_context())
    stack.enter_context(trace.get_tracer("web").start_as_current_span("request"))
    stack.enter_context(structlog.contextvars.bound_contextvars(request_id="a1b2"))
    stack.enter_context(sentry_sdk.isolation_scope()).set_user({"id": 7})
    stack.callback(request_id.reset, request_id.set("a1b2"))
