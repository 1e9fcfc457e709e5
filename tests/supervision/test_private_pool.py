import os
import signal

import psutil
import pytest
from harness import freeze, title, wait_for_death, wait_until

from gsyncinvoke import ConfigError, serving
from gsyncinvoke._core.settings import Settings
from gsyncinvoke._launcher.private_pool import start_pool
from gsyncinvoke._supervisor.spec import Spec

FACTORY = """
import os, gsyncinvoke
def make(argument):
    class Made(gsyncinvoke.Driver):
        def look_up(self, key):
            return argument[key], os.getpid()
    return Made
"""


def test_a_pool_is_built_from_a_factory_and_its_argument(sandbox):
    sandbox.write("made.py", FACTORY)
    argument = {"large": "x" * 2**20, "password": "secret"}
    with start_pool(Settings("own", workers=1), "made:make", argument, Spec([]), None) as pool:
        value, pid = pool.call("look_up", ("large",), 30.0)
        assert (value, sandbox.pools()) == (argument["large"], [])
        assert pid != os.getpid()
        assert not [each for each in sandbox.processes() if "secret" in title(each)]
        pool.renew()
        wait_for_death(pid)
        assert pool.call("look_up", ("password",), 30.0, queue_timeout=60.0)[0] == "secret"
    assert sandbox.leftovers() == []


def test_a_factory_that_fails_leaves_nothing(sandbox):
    start = start_pool(Settings("own"), "nowhere:make", None, Spec([]), None)
    with pytest.raises(ConfigError, match="No module named 'nowhere'"), start:
        pass
    assert sandbox.leftovers() == []


@pytest.mark.parametrize("supervisor_is", ["running", "frozen"])
def test_a_tasks_pool_is_forked_if_possible_and_dies_with_its_runner(
    sandbox, gate, errand, supervisor_is
):
    with serving("errands"):
        supervisor = sandbox.pools()[0]["supervisor_pid"]
        wait_until(lambda: [each.state for each in sandbox.servers()[0].dispatchers] == ["running"])
        if supervisor_is == "frozen":
            freeze(supervisor)
        try:
            errand()
            (worker,) = gate.wait_for()
            (runner,) = sandbox.processes("gsyncinvoke: task ")
            private = psutil.Process(worker).parent()
            assert private.ppid() == (supervisor if supervisor_is == "running" else runner.pid)
        finally:
            os.kill(supervisor, signal.SIGCONT)
        freeze(private.pid)
        runner.kill()
        wait_for_death(private.pid, worker)
