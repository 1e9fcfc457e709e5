"""One generation, from its first worker's start to its last one's end."""

import contextlib
import math
import os
import signal
from collections.abc import Callable
from dataclasses import asdict
from time import monotonic
from typing import Any

from .._core.errors import ConfigError
from .._os.children import Child, Children
from .._os.log import log
from .blocking import BlockingReport
from .fork_server import ForkServer, Main
from .pool import Pool
from .probe import Probe, Reloader
from .service import Service
from .slot import ABANDON, AT_ONCE, DRAIN, FINISH, Grace
from .spec import Lifeline, Origin, Plan, Resources

_LONGEST_WAIT = 0.5
# A process in uninterruptible sleep outlives SIGKILL.
_LONGEST_END = 20.0

# Keeps a supervisor that cannot run from being replaced in a tight loop.
_STANDBY_INTERVAL = 0.2


class Supervisor:
    """Runs the pools and services of a plan until the lifeline says to stop."""

    def __init__(self, resources: Resources, lifeline: Lifeline) -> None:
        self._resources = resources
        self._lifeline = lifeline
        self._is_private = resources.spec.is_private
        self._reloader = (
            Reloader(resources.spec, resources.children) if resources.spec.watch else None
        )
        self._standby = Standby(resources.children)
        self._plan: Plan | None = None
        self._pools: dict[str, Pool] = {}
        self._services: list[Service] = []
        self._runs_services = False
        self._booting = False
        self._published: dict[str, Any] = {}

    def boot(self, heartbeat: Callable[[], None]) -> None:
        """Return when every worker is ready, or the server has gone."""
        self._booting = True
        if (plan := self._find_plan(heartbeat)) is None:
            return
        self._follow(plan)
        self._publish()
        while not self._lifeline.stopping:
            wake = self._step_pools()
            for pool in self._pools.values():
                if failure := pool.failure():
                    raise ConfigError(failure)
            if all(pool.is_ready() for pool in self._pools.values()):
                break
            self._wait(wake)
            heartbeat()
        self._booting = False
        self._publish()
        self._ensure_standby()

    def take_over(self, *, just_died: bool) -> None:
        manifest = self._resources.runtime.read_manifest()
        log.error("The supervisor (pid %d) has died; taking over", manifest["supervisor_pid"])
        self._lifeline.retired = manifest["state"] == "retired"
        numbers = {name: pool["number"] for name, pool in manifest["pools"].items()}
        self._follow(Plan.parse(manifest["plan"]), numbers)
        for pool in self._pools.values():
            pool.record_lost_workers(just_died=just_died)
        self._standby.delay()
        self._wait(0.0)

    def run(self, main: Main) -> None:
        """`main` is what the supervisors of the dispatchers' private pools run."""
        resources = self._resources
        with contextlib.ExitStack() as stack:
            steps = [self._step_plan, self._step_pools, self._step_services, self._ensure_standby]
            # The pools must be served even if the directory has been cleaned.
            with contextlib.suppress(OSError):
                if resources.spec.report_blocking and not self._is_private:
                    report = BlockingReport(resources, resources.spec.report_blocking)
                    steps.append(stack.enter_context(contextlib.closing(report)).step)
                if resources.spec.run_tasks and not self._is_private:
                    server = ForkServer(resources.runtime.path, resources.children, main)
                    steps.append(stack.enter_context(contextlib.closing(server)).step)
            while not self._lifeline.stopping:
                self._wait(min(step() for step in steps))

    def _step_plan(self) -> float:
        wake = self._reloader.step(self._renew, self._follow) if self._reloader else math.inf
        if self._runs_services == self._lifeline.retired:
            self._switch_services(on=not self._lifeline.retired)
        return wake

    def shut_down(self) -> None:
        if self._reloader is not None:
            self._reloader.close()
        # Services first: the tasks that they are finishing may call the pools.
        while self._services:
            for service in self._services:
                service.close(monotonic(), stop_now=self._lifeline.stop_now)
            wake = min(self._step_services(), self._step_pools())
            self._wait(wake if self._services else 0.0)
        give_up = monotonic() + _LONGEST_END
        while monotonic() < give_up:
            if (grace := self._grace()) == FINISH:
                give_up = monotonic() + _LONGEST_END
            for pool in self._pools.values():
                pool.close(monotonic(), grace)
            wake = self._step_pools()
            if all(pool.is_empty() for pool in self._pools.values()):
                break
            self._wait(wake)
        self._standby.kill()
        while self._resources.children.any_left() and monotonic() < give_up:
            self._wait(give_up)

    def _grace(self) -> Grace:
        lifeline = self._lifeline
        if self._booting or lifeline.stop_now:
            return AT_ONCE
        if lifeline.retired and not lifeline.server_stops:
            # The caller may be a program that has used connect(), which a HUP must not fail.
            return FINISH
        return ABANDON if self._is_private else DRAIN

    def _find_plan(self, heartbeat: Callable[[], None]) -> Plan | None:
        if self._is_private:
            return Plan.parse(self._resources.runtime.read_manifest()["plan"])
        probe = Probe(self._resources.spec, self._resources.children)
        while not self._lifeline.stopping:
            self._wait(math.inf)
            heartbeat()
            if plan := probe.result(monotonic()):
                return plan
        probe.child.kill()
        return None

    def _follow(self, plan: Plan, numbers: dict[str, int] | None = None) -> None:
        now = monotonic()
        wanted = {settings.name: settings for settings in plan.pools}
        for name, pool in self._pools.items():
            if name in wanted:
                pool.configure(wanted[name], now)
            else:
                pool.close(now)
        for name, settings in wanted.items():
            if name not in self._pools:
                unused = 1 + max((pool.number for pool in self._pools.values()), default=-1)
                number = (numbers or {}).get(name, unused)
                self._pools[name] = Pool(settings, number, plan, self._resources)
        self._plan = plan
        self._switch_services(on=False)

    def _renew(self) -> None:
        """Before the new plan is known, so that a reloaded caller waits for the new code."""
        for pool in self._pools.values():
            pool.renew(monotonic())

    def _switch_services(self, *, on: bool) -> None:
        self._runs_services = on
        for service in self._services:
            service.close(monotonic())
        if on and self._plan is not None:
            self._services += [Service(each, self._resources) for each in self._plan.services]

    def _ensure_standby(self) -> float:
        return math.inf if self._is_private else self._standby.ensure()

    def _step_pools(self) -> float:
        wakes = [pool.step(monotonic(), booting=self._booting) for pool in self._pools.values()]
        return min(wakes, default=math.inf)

    def _step_services(self) -> float:
        wakes = [service.step(monotonic()) for service in self._services]
        self._services = [service for service in self._services if not service.has_stopped]
        return min(wakes, default=math.inf)

    def _wait(self, until: float) -> None:
        # On a full disk the old manifest still lets callers find the pools.
        with contextlib.suppress(OSError):
            self._publish()
        self._resources.children.wait(min(until - monotonic(), _LONGEST_WAIT))
        self._lifeline.listen()

    def _publish(self) -> None:
        """Write the manifest, if it has changed."""
        if self._plan is None:
            return
        is_leaving = self._lifeline.retired or self._lifeline.stopping
        changing = {
            "state": "retired" if is_leaving else "starting" if self._booting else "serving",
            "services": [service.describe() for service in self._services],
            "pools": {each.name: self._pools[each.name].describe() for each in self._plan.pools},
            "plan": self._plan,
        }
        if changing != self._published:
            manifest = {
                **changing,
                "plan": asdict(self._plan),
                "server_pid": self._resources.spec.server_pid,
                "server_id": self._resources.spec.server_id,
                "origin": asdict(Origin.of(self._resources.spec)),
                "supervisor_pid": os.getpid(),
                "report_blocking": self._resources.spec.report_blocking,
                "private": self._is_private,
                "started": self._resources.spec.started,
            }
            self._resources.runtime.write_manifest(manifest)
            self._published = changing


class BecameStandby(BaseException):
    """Unwinds the stack of a new standby. `fd` reaches its end when the supervisor dies."""

    def __init__(self, fd: int) -> None:
        self.fd = fd


class Standby:
    """Keeps a standby: a sleeping copy of the supervisor, which takes over when it dies."""

    def __init__(self, children: Children) -> None:
        self._children = children
        self._process: Child | None = None
        self._not_before = 0.0

    def delay(self) -> None:
        self._not_before = monotonic() + _STANDBY_INTERVAL

    def ensure(self) -> float:
        """Fork a standby if there is none, and return when to call this again."""
        if self._process and self._process.exit_code is None:
            return math.inf
        if monotonic() >= self._not_before:
            self.delay()
            theirs, ours = os.pipe()
            try:
                pid = os.fork()
            except OSError:
                os.close(ours)
            else:
                if pid == 0:
                    os.close(ours)
                    self._children.disown()
                    raise BecameStandby(theirs)
                self._process = self._children.adopt(Child(pid, parent_death_pipe=ours))
            os.close(theirs)
        return self._not_before

    def kill(self) -> None:
        if self._process is not None:
            self._process.signal(signal.SIGKILL)
