"""Serving pools without gunicorn."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from .._core import context
from .._core.discovery import check_modules
from .._core.errors import ConfigError
from .._integrations import frameworks

if TYPE_CHECKING:
    from .._supervisor.spec import Spec
    from .generation import Generations


@contextlib.contextmanager
def serving(
    *modules: str,
    temp_dir: str | os.PathLike[str] | None = None,
    run_tasks: bool = True,
    env: Mapping[str, str] | None = None,
) -> Iterator[None]:
    """Serve the pools and task queues of `modules` to this process while the block runs.

    The workers get this process's environment variables, and also those in `env`.
    """
    from .._supervisor.spec import Spec

    if context.supervised:
        raise ConfigError(
            "serving() was reached in a worker, which imports this module too. "
            "Put it under `if __name__ == '__main__':`."
        )
    if not modules:
        raise ConfigError("Name the modules that make the pools: serving('drivers').")
    _check_env({} if env is None else env)
    spec = Spec(check_modules(modules), frameworks.find_factory(modules), run_tasks=run_tasks)
    given = dict(env or {})
    for_tests = frameworks.environment_for_tests(
        names_application=bool(spec.application or "FLASK_APP" in given), run_tasks=run_tasks
    )
    with serve(spec, temp_dir, env=for_tests | given):
        yield


def _check_env(env: object) -> None:
    remedy = "Pass names and values as strings: env={'DATABASE_URL': url}."
    if not isinstance(env, Mapping):
        raise ConfigError(f"env is a {type(env).__name__}. {remedy}")
    for name, value in env.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ConfigError(f"{name!r} in env cannot be the name of a variable. {remedy}")
        if not isinstance(value, (str, os.PathLike)) or "\0" in str(value):
            raise ConfigError(f"env[{name!r}] cannot be the value of a variable. {remedy}")


@contextlib.contextmanager
def serve(
    spec: "Spec",
    temp_dir: str | os.PathLike[str] | None,
    longest_stop: float = 90.0,
    env: Mapping[str, str] | None = None,
) -> "Iterator[Generations]":
    """Run a first generation, which this process can call, and at the end stop all of them."""
    from .generation import Generations

    generations = Generations()
    binding = generations.start_next(spec, temp_dir, env).binding
    owner = os.getpid()
    context.bind(binding)
    try:
        yield generations
    except KeyboardInterrupt:
        if os.getpid() == owner:
            generations.stop_now()
        raise
    finally:
        context.unbind(binding)
        if os.getpid() == owner:
            generations.stop(longest_stop)
        else:
            generations.close()
