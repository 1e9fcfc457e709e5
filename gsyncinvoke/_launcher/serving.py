"""Serving pools without gunicorn."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .._core import context
from .._core.discovery import check_modules
from .._core.errors import ConfigError

if TYPE_CHECKING:
    from .._supervisor.spec import Spec
    from .generation import Generation


@contextlib.contextmanager
def serving(
    *modules: str, temp_dir: str | os.PathLike[str] | None = None, run_tasks: bool = True
) -> Iterator[None]:
    """Serve the pools and task queues of `modules` to this process while the block runs."""
    from .._supervisor.spec import Spec

    if context.supervised:
        raise ConfigError(
            "serving() was reached in a worker, which imports this module too. "
            "Put it under `if __name__ == '__main__':`."
        )
    if not modules:
        raise ConfigError("Name the modules that make the pools: serving('drivers').")
    with serve(Spec(check_modules(modules), run_tasks=run_tasks), temp_dir):
        yield


@contextlib.contextmanager
def serve(
    spec: "Spec", temp_dir: str | os.PathLike[str] | None, longest_stop: float = 90.0
) -> "Iterator[Generation]":
    from .generation import Generation

    generation = Generation(spec, temp_dir)
    generation.start()
    owner = os.getpid()
    context.bind(generation.binding)
    try:
        yield generation
    except KeyboardInterrupt:
        generation.hurry()
        raise
    finally:
        context.unbind(generation.binding)
        if os.getpid() == owner:
            generation.stop(longest_stop)
        else:
            generation.release()
