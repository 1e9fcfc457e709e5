"""A worker's first step: importing the user's code, and choosing its driver."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..._core import discovery, integration
from ..._core.driver import Driver
from ..._core.errors import ConfigError
from .._registry import by_identity
from .driver import JobDriver, TaskDriver
from .threads import ThreadedDriver


def make_factory(argument: dict[str, Any]) -> Callable[[], Driver]:
    """`argument` comes from `workers.Launcher`."""
    # Kept until the registry has been found, because nothing else may refer to the queue.
    definitions = discovery.discover(argument["modules"])
    registry = by_identity.get(argument["queue"]) if definitions else None
    # The files may have changed since the dispatcher started.
    for name, version in argument["needs"].items():
        if registry is None or registry.version_of(name) < version:
            raise ConfigError(
                f"Importing {', '.join(argument['modules'])} no longer registers {name} at "
                f"version {version}. If the code has changed, reload the server."
            )
    assert registry is not None
    build: Callable[[], Driver] = partial(JobDriver, registry)
    if task := argument.get("task"):
        registry.running_id = task["id"]
        build = make_driver = partial(TaskDriver, registry, task)
        if argument["threads"] > 1:
            build = partial(ThreadedDriver, make_driver, argument["threads"])

    def factory() -> Driver:
        integration.prepare(registry.integrations)
        return build()

    return factory
