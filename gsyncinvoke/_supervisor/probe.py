"""Learning what to serve from a child that imports the user's modules."""

import traceback
from collections import Counter
from dataclasses import asdict
from functools import partial

from .._core import discovery
from .._core.errors import ConfigError
from .._core.text import describe_exit
from .._integrations.frameworks import discover
from .._os.child_main import few_collections
from .._os.children import Children
from .._os.control_socket import ControlSocket
from .spec import Plan, Spec

# The bound on an import until it has made a pool, whose start_timeout then applies.
_LONGEST_IMPORT = 300.0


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
