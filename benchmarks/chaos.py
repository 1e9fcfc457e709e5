"""Four web workers and an asyncio script make calls while processes are killed, all at random.

The seed fixes the faults and the pauses between them. Exits with 1 if any promise is broken.
"""

import argparse
import contextlib
import json
import math
import random
import signal
import sqlite3
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path

import psutil
from servers import SUBJECT, gunicorn, running, wait_until

from gsyncinvoke._launcher.readings import read_servers
from gsyncinvoke._protocol import slots
from gsyncinvoke._protocol.table import Table

FAULTS = {"worker": 12, "web worker": 3, "supervisor": 3, "standby": 1, "HUP": 1}
FAULTS |= {"template": 1, "scale": 1}
WORKERS = WEB_WORKERS = 4
CLIENTS = 8
PROMISED_LATENESS = 0.1


class Run:
    def __init__(self, server):
        self.server = server
        self.outcomes = [Counter() for _ in range(CLIENTS)]
        self.stop = threading.Event()

    def client(self, outcomes):
        while not self.stop.is_set():
            # A killed web worker takes its requests with it.
            with contextlib.suppress(ConnectionError, HTTPException):
                # On a busy machine, a burst may end before it has made any call.
                burst = self.server.get("/burst")
                outcomes.update({"failed request": 1} if burst is None else burst)

    def total(self):
        return sum((Counter(dict(each)) for each in self.outcomes), Counter())

    def processes(self, role):
        """Found by their directory, since a standby that has taken over is nobody's child."""
        found = []
        for process in psutil.process_iter(["cmdline"]):
            title = " ".join(process.info["cmdline"] or ())
            wanted = (
                "gunicorn" in title
                if role == "web worker"
                else title.startswith(f"gsyncinvoke: {role}")
            )
            with contextlib.suppress(psutil.Error):
                if wanted and process.cwd() == str(self.server.directory):
                    found.append(process)
        return [process for process in found if process.pid != self.server.process.pid]

    def strike(self, fault, dice):
        if fault == "HUP":
            self.server.process.send_signal(signal.SIGHUP)
            return
        if fault == "scale":
            for pool in self.pools():
                if pool.name == "Bank":
                    with contextlib.suppress(OSError):
                        slots.resize(Table(pool.table_path), 1 + int(dice * 4))
            return
        # A template that has died is replaced only when a worker is needed.
        victims = (
            self.processes(fault)
            if fault == "template"
            else wait_until(lambda: self.processes(fault))
        )
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            victims[int(dice * len(victims))].kill()

    def pools(self):
        servers = read_servers(str(self.server.directory))
        return [pool for server in servers for pool in server.all_pools]

    def has_settled(self):
        wanted = {"worker Echo": WORKERS, "web worker": WEB_WORKERS, "supervisor": 1, "standby": 1}
        pools = [pool.as_json() for pool in self.pools()]
        ready = Counter(
            pool["name"]
            for pool in pools
            for w in pool["workers"]
            if w["state"] in ("idle", "busy")
        )
        return (
            ready["Echo"] == WORKERS
            and ready["Bank"]
            and all(len(self.processes(r)) == n for r, n in wanted.items())
        )

    def files_left(self):
        """Of the files that travelled: those still open or on the disk, once the load has ended."""

        def count():
            folder, links = self.server.directory / "files", []
            for process in self.processes("web worker") + self.processes("worker"):
                for fd in Path(f"/proc/{process.pid}/fd").glob("*"):
                    with contextlib.suppress(OSError):
                        links.append(fd.readlink())
            return sum(link.parent == folder for link in links) + len(list(folder.iterdir()))

        with contextlib.suppress(TimeoutError):
            wait_until(lambda: not count(), 0.1, patience=10)
        return count()

    def footprint(self):
        """Under load, with every process warm: the most descriptors and MB of each role."""

        def measure():
            with contextlib.suppress(psutil.Error, ValueError):
                roles = {
                    role: self.processes(role)
                    for role in ("worker Echo", "web worker", "supervisor")
                }
                roles["master"] = [psutil.Process(self.server.process.pid)]
                return {
                    role: (
                        max(p.num_fds() for p in each),
                        max(p.memory_info().rss for p in each) // 10**6,
                    )
                    for role, each in roles.items()
                }

        wait_until(self.has_settled, 0.1, patience=60)
        mark = self.total()["call: right"]
        wait_until(lambda: self.total()["call: right"] > mark + 5000, patience=60)
        return wait_until(measure)


def run_chaos(calls, faults, seed):
    chance, struck = random.Random(seed), Counter()
    arguments = ("-w", str(WEB_WORKERS), "chaos_app:app")
    with gunicorn(*arguments, env={"SEED": str(seed)}, attach="echo") as server:
        run, directory = Run(server), server.directory
        (directory / "files").mkdir()
        with contextlib.closing(sqlite3.connect(directory / "bank.db")) as bank:
            bank.executescript("PRAGMA journal_mode = WAL; CREATE TABLE entries (token, amount)")
        wait_until(run.has_settled, 0.1, patience=60)
        script = [sys.executable, SUBJECT / "chaos_asyncio.py"]
        with (
            running(script, directory, {"SEED": str(seed)}, stdin=subprocess.PIPE) as outsider,
            ThreadPoolExecutor(CLIENTS) as executor,
        ):
            clients = [executor.submit(run.client, outcomes) for outcomes in run.outcomes]
            try:
                before = run.footprint()
                while struck.total() < faults or run.total().total() < calls:
                    time.sleep(chance.uniform(0, 0.7))
                    (fault,) = chance.choices(list(FAULTS), list(FAULTS.values()))
                    run.strike(fault, chance.random())
                    struck[fault] += 1
                after = run.footprint()
                outsider.communicate(timeout=60)
            finally:
                run.stop.set()
        for client in clients:
            client.result()
        wait_until(run.has_settled, 0.1, patience=60)
        files_left = run.files_left()
        server.process.terminate()
        server.process.wait()
        wait_until(
            lambda: not run.processes("") and not list(server.directory.glob("gsyncinvoke.*")),
            patience=30,
        )
        ledger = words(directory / "ledger")
        outcomes = run.total() + Counter(json.loads((directory / "asyncio-outcomes").read_text()))
        if "failed request" in outcomes:
            log = (directory / "log").read_text()
            print(log[log.find("Exception on /burst") :][:5000], file=sys.stderr)
        transfers = audit(directory)
        late = {kind: lateness(directory / f"late-{kind}") for kind in ("calls", "sleeps")}
    return {
        "faults": struck,
        "outcomes": dict(sorted(outcomes.items())),
        "calls run": len(ledger),
        "run twice": len(ledger) - len(set(ledger)),
        "files left": files_left,
        "transfers": transfers,
        "ms past the deadline": late,
        "descriptors and MB before": before,
        "descriptors and MB after": after,
    }


def words(path):
    return path.read_text().split() if path.exists() else []


def audit(directory):
    """Each transfer has both its entries or none, and its caller was told the truth."""
    with contextlib.closing(sqlite3.connect(directory / "bank.db")) as bank:
        rows = bank.execute(
            "SELECT token, count(*), sum(amount) FROM entries GROUP BY 1"
        ).fetchall()
    stored = {token for token, _, _ in rows}
    return {
        "committed": len(stored),
        "unbalanced": sum((count, total) != (2, 0) for _, count, total in rows),
        "lost": len(set(words(directory / "done-transfers")) - stored),
        "failed but stored": len(set(words(directory / "failed-transfers")) & stored),
    }


def lateness(path):
    times = [1000 * float(word) for word in words(path)]
    if len(times) < 2:
        return {"count": len(times)}
    cuts = statistics.quantiles(times, n=100, method="inclusive")
    return {
        "count": len(times),
        "p50": round(cuts[49]),
        "p99": round(cuts[98]),
        "max": round(max(times)),
    }


def broken_promises(report, checks_lateness):
    outcomes = report["outcomes"]
    broken = [name for name in ("wrong", "unanswered", "failed request") if name in outcomes]
    broken += [name for name in ("run twice", "files left") if report[name]]
    broken += ["no file"] * ("call_with_files: right" not in outcomes)
    transfers, late = report["transfers"], report["ms past the deadline"]
    broken += [f"{name} transfers" for name in transfers if name != "committed" and transfers[name]]
    broken += ["no transfer"] * (not transfers["committed"])
    # What delays a plain sleep is the machine's lateness, and not ours.
    allowed = 1000 * PROMISED_LATENESS + late["sleeps"].get("p99", 0)
    if checks_lateness and late["calls"].get("p99", math.inf) > allowed:
        broken.append("late answers")
    for role, (descriptors, megabytes) in report["descriptors and MB before"].items():
        after = report["descriptors and MB after"][role]
        # Connections come and go with the load, so a reading varies by this much.
        if after[0] > descriptors * 1.5 + 16 or after[1] > megabytes + 8:
            broken.append(f"the {role} has grown")
    return broken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--untimed", action="store_true", help="report lateness, but allow any")
    arguments = parser.parse_args()
    report = run_chaos(arguments.calls, arguments.faults, arguments.seed)
    for name, value in report.items():
        print(f"{name}: {json.dumps(value)}")
    if broken := broken_promises(report, not arguments.untimed):
        raise SystemExit(f"Broken: {', '.join(broken)}")


if __name__ == "__main__":
    main()
