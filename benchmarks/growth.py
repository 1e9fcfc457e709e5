"""What a pool costs as it grows, idles, starts and recovers."""

import time
from pathlib import Path

import psutil
from results import OURS, ROUNDS
from servers import contender, gunicorn, wait_until

EXAMPLE = Path(__file__).parent.parent / "examples/flask_app"


def growth(results):
    with contender(OURS, 2) as small, contender(OURS, 256) as large:
        for _ in range(ROUNDS):
            for name, server in (("2 workers", small), ("256 workers", large)):
                (seconds,) = server.get("/latency", message="plus", seconds=1)
                results.add("Growth: plus(1, 2), µs", name, seconds * 1e6)
            for greenlets in (50, 5000):
                (rate,) = small.get("/throughput", greenlets=greenlets, seconds=2)
                results.add("Growth: µs a call", f"{greenlets} greenlets", 1e6 / rate)


def footprint(results):
    with contender(OURS, 2) as server:
        ours = server.family("gsyncinvoke:")
        for _ in range(ROUNDS):
            before = _cpu_seconds(ours)
            time.sleep(2)
            results.add("Idle: % of a core", OURS, 100 * (_cpu_seconds(ours) - before) / 2)
            for role in ("supervisor", "standby", "worker"):
                results.add("Resident, MB", role, _resident(server, f"gsyncinvoke: {role}"))
        for _ in range(ROUNDS):
            server.get("/latency", message="16 MiB", seconds=0.1)
            time.sleep(2.5)
            results.add(
                "Resident, MB",
                "worker, idle after 16 MiB",
                _resident(server, "gsyncinvoke: worker"),
            )


def stream(results):
    with contender(OURS, 1) as server:
        for _ in range(ROUNDS):
            for megabytes in (16, 1024):
                processes, peak, size = server.family(), 0, 0
                with server.open("/export", megabytes=megabytes) as response:
                    while chunk := response.read(2**22):
                        size += len(chunk)
                        peak = max(peak, sum(each.memory_info().rss for each in processes))
                assert size == megabytes * 2**20
                results.add("Streaming: all processes, MB", f"{megabytes} MiB", peak / 1e6)


def recovery(results):
    with contender(OURS, 2) as server:
        for _ in range(ROUNDS):
            (late,) = server.get("/lateness")
            results.add(
                "A timeout's answer, ms past the deadline", "C call with the GIL", late * 1e3
            )
            time.sleep(1.5)
    for _ in range(ROUNDS):
        for role in ("worker", "supervisor"):
            with contender(OURS, 1) as server:
                (victim,) = server.family(f"gsyncinvoke: {role}")
                (worker,) = server.family("gsyncinvoke: worker")
                began = time.monotonic()
                victim.kill()
                wait_until(lambda worker=worker: _has_ended(worker), 0.001)
                wait_until(lambda server=server: server.get("/plus"))
                results.add("From SIGKILL to the next answer, s", role, time.monotonic() - began)


def start(results):
    for _ in range(ROUNDS):
        for name, attach, path in (
            ("plain gunicorn", None, "/ping"),
            (OURS, "drivers", "/users/3"),
        ):
            began = time.monotonic()
            with gunicorn("app:app", env={"PYTHONPATH": str(EXAMPLE)}, attach=attach) as server:
                assert server.get(path)
                results.add("The example's first answer, s", name, time.monotonic() - began)


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _cpu_seconds(processes):
    """From the scheduler, since psutil counts in hundredths of a second. Linux only."""
    return (
        sum(int(Path(f"/proc/{p.pid}/schedstat").read_text().split()[0]) for p in processes) / 1e9
    )


def _resident(server, prefix):
    return max(process.memory_info().rss for process in server.family(prefix)) / 1e6
