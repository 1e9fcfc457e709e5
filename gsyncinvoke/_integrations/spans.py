"""What a span says about a call, in any tracing library. It never holds an argument or a result."""

from typing import Any

from .._core.driver import current_call


def describe(*, is_task: bool) -> tuple[str, dict[str, Any], float]:
    """The span's name, its attributes, and the seconds that the call has waited."""
    if (call := current_call.get()) is None:
        return "task", {}, 0.0
    if is_task:
        return call.pool, {"gsyncinvoke.task": call.pool}, 0.0
    action = call.request.action
    attributes = {
        "gsyncinvoke.pool": call.pool,
        "gsyncinvoke.action": action,
        "gsyncinvoke.wait_seconds": call.waited,
    }
    return f"{call.pool}.{action}", attributes, call.waited
