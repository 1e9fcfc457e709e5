"""``"sentry"``: continue the trace, and carry the tags and the user."""

import contextlib
from collections.abc import Iterator
from typing import Any

import sentry_sdk

from .._core.integration import LibraryIntegration
from .tracing import describe_span, portable

# The trace's headers, the tags and the user.
Carried = tuple[dict[str, str], dict[str, Any], dict[str, Any] | None]

_OPERATION = "gsyncinvoke"


class SentryIntegration(LibraryIntegration):
    """Gives each call scopes of its own. A call's exception is left for its caller to report."""

    def capture(self) -> Carried:
        outer, inner = sentry_sdk.get_isolation_scope(), sentry_sdk.get_current_scope()
        headers = dict(inner.iter_trace_propagation_headers())
        # A scope has no public way to read these.
        user = inner._user or outer._user
        return headers, portable({**outer._tags, **inner._tags}), user and portable(user)

    def combine(self, values: list[Carried]) -> Carried:
        """Not None, which stands for a task."""
        return {}, {}, None

    @contextlib.contextmanager
    def around(self, value: Carried | None) -> Iterator[None]:
        headers, tags, user = value or ({}, {}, None)
        with sentry_sdk.isolation_scope() as scope:
            scope.clear_breadcrumbs()
            scope.set_tags(tags)
            if user is not None:
                scope.set_user(user)
            name, attributes, _ = describe_span(is_task=value is None)
            with _start_span(headers, name, attributes):
                try:
                    yield
                except Exception as error:
                    # A task has no caller. SlowDown and ItemFailed are answers, and not faults.
                    if value is None and not type(error).__module__.startswith("gsyncinvoke."):
                        sentry_sdk.capture_exception(error)
                    raise


create = SentryIntegration


def _start_span(headers: dict[str, str], name: str, attributes: dict[str, Any]) -> Any:
    sdk: Any = sentry_sdk
    options = sdk.get_client().options
    experiments = options.get("_experiments") or {}
    mode = options.get("trace_lifecycle") or experiments.get("trace_lifecycle")
    # Version 2 can stream spans in place of transactions, and version 3 always does.
    if hasattr(sdk, "traces") and (mode == "stream" or not hasattr(sdk, "start_transaction")):
        sdk.traces.continue_trace(headers)
        return sdk.traces.start_span(name, {**attributes, "sentry.op": _OPERATION})
    transaction = sdk.start_transaction(sdk.continue_trace(headers, _OPERATION, name, "task"))
    for key, value in attributes.items():
        transaction.set_data(key, value)
    return transaction
