"""Calls, beside the peers."""

import contextlib
import json
import re
import shutil
import statistics
import subprocess
from pathlib import Path
from time import monotonic

from results import OURS, ROUNDS
from servers import contender, wait_until

PEERS = (OURS, "dirty", "process_pool", "pebble", "gipc", "threads")
MESSAGES = {
    "plus": ("plus(1, 2), µs", 1e6),
    "rows": ("1,000 rows there and back, ms", 1e3),
    "1 MiB": ("1 MiB there and back, ms", 1e3),
    "16 MiB": ("16 MiB there and back, ms", 1e3),
    "array": ("8 MiB NumPy array there and back, ms", 1e3),
}


def calls(results):
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(contender(name, 2)) for name in PEERS}
        for _ in range(ROUNDS):
            for message, (measure, scale) in MESSAGES.items():
                for name, server in servers.items():
                    # Dirty arbiters cannot carry an array.
                    if (name, message) != ("dirty", "array"):
                        (seconds,) = server.get("/latency", message=message, seconds=0.4)
                        results.add(measure, name, seconds * scale)
            for name, server in servers.items():
                (rate,) = server.get("/throughput", greenlets=50, seconds=1)
                results.add("50 greenlets, calls/s", name, rate)
            (rate,) = servers[OURS].get("/throughput", greenlets=50, seconds=1, batched=1)
            results.add("50 greenlets, calls/s", f"{OURS}, batched", rate)


def empty_call(results):
    """Beside a bare pipe, in many short turns, so that both meet the same machine."""
    with contender(OURS, 2) as ours, contender("gipc", 2) as gipc:
        for _ in range(8 * ROUNDS):
            cpu = {OURS: _cpu_of_a_call(ours), "gipc": _cpu_of_a_call(gipc)}
            for name, microseconds in cpu.items():
                results.add("plus(1, 2), µs of CPU in all processes", name, microseconds)
            results.add("CPU time of an empty call, over gipc's", OURS, cpu[OURS] / cpu["gipc"])


def _cpu_of_a_call(server, times=1000):
    def nanoseconds():
        threads = [path for each in processes for path in Path(f"/proc/{each.pid}/task").iterdir()]
        return sum(int((path / "schedstat").read_text().split()[0]) for path in threads)

    processes = server.family()
    before = nanoseconds()
    server.get("/repeat", times=times)
    return (nanoseconds() - before) / 1000 / times


def flask(results):
    if shutil.which("wrk") is None:
        raise SystemExit("The Flask benchmark needs wrk: apt-get install wrk")
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(contender(name, 2)) for name in ("no_offload", *PEERS)}
        for _ in range(ROUNDS):
            for name, server in servers.items():
                command = ["wrk", "-t1", "-c50", "-d2s", f"http://127.0.0.1:{server.port}/plus"]
                report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
                if "Non-2xx" in report:
                    raise RuntimeError(f"{name} failed requests:\n{report}")
                results.add(
                    "Flask, requests/s", name, float(re.findall(r"Requests/sec: *(\S+)", report)[0])
                )


def saturation(results):
    for _ in range(ROUNDS):
        for name in PEERS[:-1]:
            waits, runs = _saturate(name, seconds := 1.5)
            cuts = statistics.quantiles(waits, n=100)
            results.add("Saturation: workers busy, %", name, 100 * sum(runs) / (4 * seconds))
            results.add("Saturation: p99 / p50", name, cuts[98] / cuts[49])


def _saturate(name, seconds):
    with contender(name, 4, web_workers=4, SWARM="1") as server:
        directory = server.directory
        wait_until(lambda: len(list(directory.glob("ready-*"))) == 4)
        (directory / "plan").write_text(
            json.dumps([monotonic() + 0.5, monotonic() + 0.5 + seconds])
        )
        (directory / "plan").rename(directory / "go")
        wait_until(lambda: len(list(directory.glob("samples-*"))) == 4, 0.2)
        samples = [
            each for path in directory.glob("samples-*") for each in json.loads(path.read_text())
        ]
    return zip(*samples, strict=True)


def overload(results):
    with contender(OURS, 4) as server:
        for _ in range(ROUNDS):
            (rate,) = server.get("/overload", seconds=3)
            results.add("Overload: successful calls, % of capacity", OURS, 100 * rate / (4 / 0.05))
