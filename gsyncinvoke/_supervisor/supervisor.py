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
from .._os.log import LogFile, log
from .._protocol.runtime import Runtime
from . import watch
from .lifeline import Lifeline
from .policy import ABANDON, DRAIN, HURRIED
from .pool import Pool
from .probe import Probe
from .service import Service
from .spec import Plan, Spec

_TICK = 0.5
# A process in uninterruptible sleep outlives SIGKILL.
_LONGEST_END = 10.0
# Keeps a supervisor that cannot run from being replaced in a tight loop.
_BETWEEN_STANDBYS = 0.2


class Forked(BaseException):
    """Unwinds the stack of a new standby. `fd` closes when the supervisor dies."""

    def __init__(self, fd: int) -> None:
        self.fd = fd


class Supervisor:
    def __init__(
        self, spec: Spec, runtime: Runtime, pipes: tuple[int, int], log_file: LogFile
    ) -> None:
        self._spec = spec
        self._runtime = runtime
        self._log_file = log_file
        self._watch = watch.Watch()
        self._children = Children(log_file.fd, self._watch.add)
        self._lifeline = Lifeline(*pipes, self._children)
        self._plan: Plan | None = None
        self._published: dict[str, Any] = {}
        self._runs_services = False
        self._pools: dict[str, Pool] = {}
        self._services: list[Service] = []
        self._probe: Probe | None = None
        self._standby: Child | None = None
        self._next_standby = 0.0
        self._booting = False

    def boot(self, on_progress: Callable[[], None]) -> None:
        """Return when every worker is ready, or the server has gone."""
        self._booting = True
        plan = Plan([self._spec.private_pool]) if self._spec.private_pool else None
        self._probe = None if plan else Probe(self._spec, self._children)
        while self._probe and not self._lifeline.stopping:
            self._wait(monotonic() + _TICK)
            on_progress()
            if plan := self._probe.result(monotonic()):
                self._probe = None
        if plan is None:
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
            on_progress()
        self._booting = False
        self._publish()

    def take_over(self, *, just_died: bool) -> None:
        manifest = self._runtime.read_manifest()
        plan = Plan.parse(manifest["plan"])
        self._lifeline.retired = manifest["state"] == "retired"
        log.error("The supervisor (pid %d) has died; taking over", manifest["supervisor_pid"])
        self._follow(plan, {name: pool["number"] for name, pool in manifest["pools"].items()})
        for pool in self._pools.values():
            pool.bury_predecessors(just_died=just_died)
        self._next_standby = monotonic() + _BETWEEN_STANDBYS
        self._wait(0.0)

    def keep_standby(self) -> float:
        """Keep a copy of this process waiting to take over. Returns when to look again."""
        if self._spec.private_pool or (self._standby and self._standby.exit_code is None):
            return math.inf
        if monotonic() >= self._next_standby:
            self._next_standby = monotonic() + _BETWEEN_STANDBYS
            theirs, ours = os.pipe()
            try:
                pid = os.fork()
            except OSError:
                os.close(ours)
            else:
                if pid == 0:
                    os.close(ours)
                    self._children.disown()
                    raise Forked(theirs)
                self._standby = self._children.adopt(Child(pid, tether=ours))
            os.close(theirs)
        return self._next_standby

    def run(self) -> None:
        while not self._lifeline.stopping:
            if self._runs_services == self._lifeline.retired:
                self._replace_services(wanted=not self._lifeline.retired)
            wake = min(self._reload(), self._step_pools(), self._step_services())
            self._wait(min(wake, self.keep_standby()))

    def shut_down(self) -> None:
        hurry = self._booting
        if self._probe is not None:
            self._probe.child.kill()
        # Services first: the tasks that they are finishing may call the pools.
        while any(service.child.process for service in self._services):
            hurry = hurry or self._lifeline.stop_now
            for service in self._services:
                service.close(monotonic(), hurry=hurry)
            wake = min(self._step_services(), self._step_pools())
            self._wait(wake if any(service.child.process for service in self._services) else 0.0)
        hurry = hurry or self._lifeline.stop_now
        grace = HURRIED if hurry else ABANDON if self._spec.private_pool else DRAIN
        for pool in self._pools.values():
            pool.close(monotonic(), grace)
        give_up = monotonic() + _LONGEST_END
        while monotonic() < give_up:
            wake = self._step_pools()
            if all(pool.is_empty() for pool in self._pools.values()):
                break
            self._wait(wake)
        if self._standby is not None:
            self._standby.signal(signal.SIGKILL)
        while self._children.any_left() and monotonic() < give_up:
            self._wait(give_up)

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
                self._pools[name] = Pool(
                    settings, number, self._runtime, self._spec, self._children, self._log_file
                )
        self._plan = plan
        self._replace_services(wanted=False)

    def _replace_services(self, *, wanted: bool) -> None:
        assert self._plan is not None
        self._runs_services = wanted
        for service in self._services:
            service.close(monotonic(), hurry=False)
        self._services = [service for service in self._services if not service.has_stopped] + [
            Service(each, self._runtime, self._spec, self._children, self._log_file)
            for each in (self._plan.services if wanted else ())
        ]

    def _publish(self) -> None:
        """Write the manifest, if it has changed."""
        if self._plan is None:
            return
        changing = {
            "state": self._state(),
            "services": [
                service.describe() for service in self._services if not service.has_stopped
            ],
            "plan": self._plan,
        }
        if changing != self._published:
            self._runtime.write_manifest(
                {
                    **changing,
                    "server_pid": self._spec.server_pid,
                    "supervisor_pid": os.getpid(),
                    "private": self._spec.private_pool is not None,
                    "started": self._spec.started,
                    "plan": asdict(self._plan),
                    "pools": {
                        each.name: {"number": self._pools[each.name].number, "driver": each.driver}
                        for each in self._plan.pools
                    },
                }
            )
            self._published = changing

    def _state(self) -> str:
        if self._booting:
            return "starting"
        return "retired" if self._lifeline.retired or self._lifeline.stopping else "serving"

    def _reload(self) -> float:
        if not self._spec.watch:
            return math.inf
        if edited := self._watch.changed():
            log.info("Replacing the workers: %s has changed", edited[0])
            # At once, so that a reloaded web worker's first call waits for the new code.
            for pool in self._pools.values():
                pool.renew(monotonic())
            if self._probe is not None:
                self._probe.child.kill()
            self._probe = Probe(self._spec, self._children)
        try:
            if self._probe is not None and (plan := self._probe.result(monotonic())):
                self._probe = None
                self._follow(plan)
        except ConfigError as error:
            self._probe = None
            log.error("%s", error)
        return monotonic() + watch.INTERVAL

    def _step_pools(self) -> float:
        wakes = [pool.step(monotonic(), booting=self._booting) for pool in self._pools.values()]
        return min(wakes, default=math.inf)

    def _step_services(self) -> float:
        return min([service.step(monotonic()) for service in self._services], default=math.inf)

    def _wait(self, until: float) -> None:
        # On a full disk the old manifest still lets callers find the pools.
        with contextlib.suppress(OSError):
            self._publish()
        self._children.wait(min(until - monotonic(), _TICK))
        self._lifeline.listen()
