"""What report_blocking costs the cheapest request."""

import contextlib
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from results import ROUNDS
from servers import gunicorn


def blocking(results):
    """Both servers take their load at once, on one core, so that they meet the same machine."""
    for _ in range(ROUNDS):
        with _server("") as off, _server("0.1") as on, ThreadPoolExecutor() as executor:
            servers = {"off": off, "report_blocking=0.1": on}
            for name, rate in zip(servers, executor.map(_load, servers.values()), strict=True):
                results.add("Blocking report: requests a second of the server's CPU", name, rate)


@contextlib.contextmanager
def _server(threshold):
    env = {"GSYNCINVOKE_REPORT_BLOCKING": threshold}
    with gunicorn("hello:app", env=env, attach="hello") as server:
        assert server.get("/") == [1]
        for thread in _threads(server):
            os.sched_setaffinity(int(thread.name), [min(os.sched_getaffinity(0))])
        yield server


def _load(server):
    before = _cpu_seconds(server)
    command = ["wrk", "-t1", "-c50", "-d4s", f"http://127.0.0.1:{server.port}/"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report, report
    return int(re.findall(r"(\d+) requests in", report)[0]) / (_cpu_seconds(server) - before)


def _threads(server):
    return [path for each in server.family() for path in Path(f"/proc/{each.pid}/task").iterdir()]


def _cpu_seconds(server):
    return sum(int((path / "schedstat").read_text().split()[0]) for path in _threads(server)) / 1e9
