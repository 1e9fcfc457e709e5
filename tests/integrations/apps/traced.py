"""A pool and a queue. OpenTelemetry, Sentry and structlog each write what they send to a file."""

import json
import logging
import os

import sentry_sdk
import sqlalchemy as sa
import structlog
import tools
from opentelemetry import trace
from opentelemetry.instrumentation.sqlalchemy import SQLAlchemyInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from sentry_sdk.transport import Transport

from gsyncinvoke import Driver, SyncInvoker, batched
from gsyncinvoke.tasks import ItemFailed, Task, TaskQueue


class Spans(SpanExporter):
    def export(self, spans):
        for span in spans:
            tools.note("spans", span.to_json(indent=None))


class Events(Transport):
    """Holds everything back until it is flushed, as a slow network would."""

    def __init__(self, options):
        super().__init__(options)
        self.held = []

    def capture_envelope(self, envelope):
        self.held.extend(each for each in envelope.items if each.payload.json)

    def flush(self, timeout, callback=None):
        while self.held:
            item = self.held.pop(0)
            tools.note(f"sentry-{item.type}", json.dumps(item.payload.json))


provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(Spans(), schedule_delay_millis=10**7))
trace.set_tracer_provider(provider)
SQLAlchemyInstrumentor().instrument(skip_dep_check=True)
sentry_sdk.init(
    "http://key@127.0.0.1/1",
    transport=Events,
    traces_sample_rate=1,
    auto_enabling_integrations=False,
    **json.loads(os.environ.get("SENTRY_OPTIONS", "{}")),
)


class Traced(Driver):
    def on_worker_start(self, worker):
        self.engine = sa.create_engine("sqlite://")

    def work(self, secret):
        with self.engine.connect() as connection:
            connection.execute(sa.text("SELECT :secret"), {"secret": secret})
        sentry_sdk.capture_message("working")
        bound = structlog.contextvars.get_contextvars()
        sentry_sdk.set_tag("left", "behind")
        sentry_sdk.set_user({"id": "left"})
        logging.warning("a breadcrumb")
        structlog.contextvars.bind_contextvars(left="behind")
        return bound

    def fail(self, secret):
        raise ValueError(secret)

    @batched(max_size=2, max_wait=50)
    def double(self, numbers):
        return [[2 * each, structlog.contextvars.get_contextvars()] for each in numbers]

    def hold(self):
        tools.wait_at("gate")

    def time_out(self):
        sentry_sdk.capture_message("last words")
        tools.time_out()


OBSERVERS = ["opentelemetry", "sentry", "structlog"]
sync = SyncInvoker(Traced, workers=1, kill_after=100, integrations=[*OBSERVERS, "sqlalchemy"])
tasks = TaskQueue(f"sqlite:///{os.environ['SANDBOX']}/tasks.db", integrations=OBSERVERS)


@tasks.register
class Count(Task):
    def items(self):
        return [0, 1, 2]

    def do(self, item):
        if item == 2:
            raise ItemFailed("as expected")
        return 1 / item
