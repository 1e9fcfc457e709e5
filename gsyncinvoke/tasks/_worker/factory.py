"""A worker's first step: importing the user's code, and choosing its driver."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..._core import integration
from ..._core.discovery import ServiceDefinition
from ..._core.driver import Driver
from ..._core.errors import ConfigError
from ..._integrations.frameworks import discover
from .._config import Options
from .._registry import by_identity
from .drivers import JobDriver, TaskDriver
from .threads import ThreadedDriver


def make_factory(argument: dict[str, Any]) -> Callable[[], Driver]:
    """`argument` comes from `workers.Launcher`."""

    def missing() -> list[tuple[str, int]]:
        found, needs = by_identity.get(argument["queue"]), argument["needs"].items()
        return [(name, n) for name, n in needs if found is None or found.version_of(name) < n]

    def is_wanted(found: object) -> bool:
        is_ours = isinstance(found, ServiceDefinition) and found.identity == argument["queue"]
        return is_ours and not missing()

    # Kept until the registry has been found, because nothing else may refer to the queue.
    definitions = discover(argument["modules"], is_wanted=is_wanted)
    # The files may have changed since the dispatcher started.
    for name, version in missing():
        raise ConfigError(
            f"Importing {', '.join(argument['modules'])} no longer registers {name} at "
            f"version {version}. If the code has changed, reload the server."
        )
    registry = by_identity[argument["queue"]]
    del definitions
    build: Callable[[], Driver] = partial(JobDriver, registry)
    if task := argument.get("task"):
        registry.running_id = task["id"]
        build = make_driver = partial(TaskDriver, registry, task)
        if (options := Options(**argument["options"])).threads > 1:
            build = partial(ThreadedDriver, make_driver, options)

    def factory() -> Driver:
        integration.prepare(registry.integrations)
        return build()

    return factory
