"""What report_blocking costs the cheapest request."""

import re
import subprocess
from pathlib import Path

from results import ROUNDS
from servers import gunicorn


def blocking(results):
    """In short turns, so that both servers meet the same machine."""
    variable = "GSYNCINVOKE_REPORT_BLOCKING"
    with (
        gunicorn("hello:app", env={variable: ""}, attach="hello") as off,
        gunicorn("hello:app", env={variable: "0.1"}, attach="hello") as on,
    ):
        servers = {"off": off, "report_blocking=0.1": on}
        for server in servers.values():
            assert server.get("/") == [1]
        for _ in range(3 * ROUNDS):
            for name, server in servers.items():
                before = _cpu_seconds(server)
                command = ["wrk", "-t1", "-c50", "-d1s", f"http://127.0.0.1:{server.port}/"]
                report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
                assert "Non-2xx" not in report, report
                rate = float(re.findall(r"Requests/sec: *(\S+)", report)[0])
                count = int(re.findall(r"(\d+) requests in", report)[0])
                cpu = (_cpu_seconds(server) - before) / count
                results.add("Blocking report: requests/s", name, rate)
                results.add("Blocking report: µs of CPU a request", name, cpu * 1e6)


def _cpu_seconds(server):
    threads = [
        path for each in server.family() for path in Path(f"/proc/{each.pid}/task").iterdir()
    ]
    return sum(int((path / "schedstat").read_text().split()[0]) for path in threads) / 1e9
