"""Learning what to serve from a child that imports the user's modules, again after each edit."""

import contextlib
import os
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.util import cache_from_source

from .._core import discovery
from .._core.errors import ConfigError
from .._core.text import describe_exit
from .._integrations.frameworks import discover
from .._os.child_main import few_collections
from .._os.children import Children
from .._os.control_socket import ControlSocket
from .._os.log import log
from .spec import Plan, Spec

# The bound on an import until it has made a pool, whose start_timeout then applies.
_LONGEST_IMPORT = 300.0

_POLL_INTERVAL = 0.2


class Probe:
    """A short-lived child that imports the modules and reports a plan."""

    def __init__(self, spec: Spec, children: Children) -> None:
        self._names = ", ".join(spec.modules)
        self.child = children.start(children.forker("gsyncinvoke: probe", partial(_report, spec)))

    def result(self, now: float) -> Plan | None:
        """None while the import goes on."""
        child, messages = self.child, self.child.inbox.messages
        if "plan" in messages:
            child.kill()
            return Plan.parse(messages["plan"])
        if "failed" in messages:
            child.kill()
            raise ConfigError(f"Cannot serve {self._names}:{child.crash_output()}")
        if child.exit_code is not None:
            how = describe_exit(child.exit_code)
            raise ConfigError(
                f"The process that imported {self._names} {how}{child.crash_output()}"
            )
        bound = messages.get("bound", _LONGEST_IMPORT)
        if now > child.born + bound and child.has_given_stack(now):
            child.kill()
            raise ConfigError(
                f"Importing {self._names} took over {bound:g} s. Move slow work into "
                f"on_worker_start, or raise start_timeout.{child.crash_output()}"
            )
        return None


def _report(spec: Spec, control: ControlSocket) -> None:
    bounds: list[float] = []

    def on_found(found: discovery.Definition) -> None:
        if isinstance(found, discovery.PoolDefinition):
            bounds.append(found.settings.start_timeout)
            control.send("bound", max(bounds))

    culprits: list[str] = []
    try:
        with few_collections():
            found = discover(spec.modules, on_found)
    except Exception as error:
        culprits = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        culprits.append(getattr(error, "filename", None) or "")
        raise
    finally:
        if spec.watch:
            control.send_source_files(*culprits)
    control.send("plan", asdict(_make_plan(found, spec)))


def _make_plan(found: list[discovery.Definition], spec: Spec) -> Plan:
    if not found and not spec.report_blocking:
        raise ConfigError(
            "Importing made no SyncInvoker and no TaskQueue. Make one at the top level of a "
            "module, and name that module in attach(), serving() or -A."
        )
    pools = [each.settings for each in found if isinstance(each, discovery.PoolDefinition)]
    for name, count in Counter(pool.name for pool in pools).items():
        if count > 1:
            raise ConfigError(
                f"{count} pools are named {name!r}. Give each SyncInvoker its own name=..."
            )
    services = [each for each in found if isinstance(each, discovery.ServiceDefinition)]
    for count in Counter(service.identity for service in services).values():
        if count > 1:
            raise ConfigError(f"{count} TaskQueues use one database. Make one, and import it.")
    return Plan(
        pools,
        [
            {"name": service.name, "entry": service.entry, "argument": service.configure()}
            for service in services
            if spec.run_tasks
        ],
    )


class Reloader:
    """Watches the files that our children have imported, and makes a new plan after an edit."""

    def __init__(self, spec: Spec, children: Children) -> None:
        self._spec = spec
        self._children = children
        self._probe: Probe | None = None
        self._stamps: dict[str, int | None] = {}
        children.on_files = self._watch

    def step(self, on_edit: Callable[[], None], on_plan: Callable[[Plan], None]) -> float:
        """Returns when to call this again."""
        if edited := self._find_edited():
            log.info("Replacing the workers: %s has changed", edited[0])
            on_edit()
            self.close()
            self._probe = Probe(self._spec, self._children)
        try:
            if self._probe is not None and (plan := self._probe.result(time.monotonic())):
                self._probe = None
                on_plan(plan)
        except ConfigError as error:
            self._probe = None
            log.error("%s", error)
        return time.monotonic() + _POLL_INTERVAL

    def close(self) -> None:
        if self._probe is not None:
            self._probe.child.kill()

    def _watch(self, files: list[str], imported_within: float) -> None:
        now = time.time_ns()
        for path in set(files) - self._stamps.keys():
            stamp = _stamp(path)
            if stamp is not None:
                # If it was edited after the import began, the child may have the old text.
                self._stamps[path] = -1 if 0 <= now - stamp < imported_within * 1e9 else stamp

    def _find_edited(self) -> list[str]:
        edited = [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]
        for path in edited:
            self._stamps[path] = _stamp(path)
            # Python dates its bytecode in whole seconds, and could take the old for current.
            with contextlib.suppress(OSError, NotImplementedError):
                os.unlink(cache_from_source(path))
        return edited


def _stamp(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
