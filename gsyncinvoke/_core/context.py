"""What this process is: which generations it can call, and whether it is a worker."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

RUNTIME_VARIABLE = "GSYNCINVOKE_RUNTIME"


@dataclass(eq=False)
class Binding:
    """A generation that this process can call."""

    directory: str
    # Launches a supervisor for a generation that has lost both its own and the standby.
    revive: Callable[[], None] | None = None
    # For `connect`: returns the generation that has replaced this one, if one has.
    successor: "Callable[[], Binding | None] | None" = None
    on_unbind: list[Callable[[], None]] = field(default_factory=list)


_bindings: list[Binding] = []
if os.environ.get(RUNTIME_VARIABLE):
    _bindings.append(Binding(os.environ[RUNTIME_VARIABLE]))

# The pool of which this process is a worker.
worker_of: str | None = None
# The application as gunicorn was given it, such as "shop:create_app('prod')".
application: str | None = None
# True in every process that imports the user's modules on the supervisor's behalf.
supervised = False


def bindings() -> list[Binding]:
    """Newest first."""
    return _bindings[::-1]


def bind(binding: Binding) -> None:
    _bindings.append(binding)


def unbind(binding: Binding) -> None:
    _bindings.remove(binding)
    while binding.on_unbind:
        binding.on_unbind.pop()()
