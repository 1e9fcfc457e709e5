"""``"opentelemetry"``: continue the caller's trace, with a span for the call."""

import contextlib
import time
from collections.abc import Iterator

from opentelemetry import context, propagate, trace

from .._core.integration import LibraryIntegration
from .._core.version import VERSION
from .tracing import describe_span

Headers = dict[str, str]

# It follows a provider that is set later.
_tracer = trace.get_tracer("gsyncinvoke", VERSION)


class OpenTelemetryIntegration(LibraryIntegration):
    """The span begins when the call was made, and has an event where the wait ended."""

    def capture(self) -> Headers:
        headers: Headers = {}
        propagate.inject(headers)
        return headers

    def combine(self, values: list[Headers]) -> list[Headers]:
        return values

    @contextlib.contextmanager
    def around(self, value: Headers | list[Headers] | None) -> Iterator[None]:
        name, attributes, waited = describe_span(is_task=value is None)
        parent, started = _extract(value if isinstance(value, dict) else {}), time.time_ns()
        links = _link(value) if isinstance(value, list) else None
        kind = trace.SpanKind.CONSUMER if value is None else trace.SpanKind.SERVER
        span = _tracer.start_span(
            name, parent, kind, attributes, links, start_time=started - int(waited * 1e9)
        )
        span.add_event("started", timestamp=started)
        token = context.attach(trace.set_span_in_context(span, parent))
        try:
            yield
        except BaseException as error:
            # Not its message, which often quotes an argument.
            span.set_attribute("error.type", type(error).__qualname__)
            span.set_status(trace.StatusCode.ERROR)
            raise
        finally:
            context.detach(token)
            span.set_attribute("gsyncinvoke.run_seconds", (time.time_ns() - started) / 1e9)
            span.end()


create = OpenTelemetryIntegration


def _extract(headers: Headers) -> context.Context:
    return propagate.extract(headers, context.Context())


def _link(batch: list[Headers]) -> list[trace.Link]:
    callers = (trace.get_current_span(_extract(each)).get_span_context() for each in batch)
    return [trace.Link(each) for each in callers if each.is_valid]
