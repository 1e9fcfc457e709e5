"""``"structlog"``: carry the bound context variables."""

import contextlib
from typing import Any

from structlog.contextvars import bind_contextvars, get_contextvars

from .._core.integration import LibraryIntegration
from .tracing import portable


class StructlogIntegration(LibraryIntegration):
    """Binds the caller's variables in the call's own context, so there is nothing to undo."""

    def capture(self) -> dict[str, Any]:
        return portable(get_contextvars())

    def around(self, value: dict[str, Any] | None) -> contextlib.AbstractContextManager[None]:
        bind_contextvars(**value or {})
        return contextlib.nullcontext()


create = StructlogIntegration
