"""Four web workers echo unique tokens while processes are killed and HUP is sent, all at random.

The seed fixes the faults and the pauses between them. Exits with 1 if any promise is broken.
"""

import argparse
import contextlib
import json
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

import psutil
from servers import gunicorn, wait_until

from gsyncinvoke._launcher.servers import find_pools, read_pools

FAULTS = {"worker": 12, "web worker": 3, "supervisor": 3, "standby": 1, "HUP": 1}
WORKERS = WEB_WORKERS = 4
CLIENTS = 8


class Run:
    def __init__(self, server):
        self.server = server
        self.outcomes = [Counter() for _ in range(CLIENTS)]
        self.stop = threading.Event()

    def client(self, outcomes):
        while not self.stop.is_set():
            # A killed web worker takes its requests with it.
            with contextlib.suppress(ConnectionError, HTTPException):
                outcomes.update(self.server.get("/burst") or {"failed request": 1})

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
        victims = wait_until(lambda: self.processes(fault))
        with contextlib.suppress(psutil.NoSuchProcess):
            victims[int(dice * len(victims))].kill()

    def has_settled(self):
        wanted = {"worker": WORKERS, "web worker": WEB_WORKERS, "supervisor": 1, "standby": 1}
        pools = [reading for _, reading in read_pools(find_pools(str(self.server.directory)))]
        ready = [w for pool in pools for w in pool["workers"] if w["state"] in ("idle", "busy")]
        return len(ready) == WORKERS and all(len(self.processes(r)) == n for r, n in wanted.items())

    def footprint(self):
        """Under load, with every process warm: the most descriptors and MB of each role."""

        def measure():
            with contextlib.suppress(psutil.Error, ValueError):
                roles = {
                    role: self.processes(role) for role in ("worker", "web worker", "supervisor")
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
        mark = self.total()["right"]
        wait_until(lambda: self.total()["right"] > mark + 5000, patience=60)
        return wait_until(measure)


def unleash(calls, faults, seed):
    chance, struck = random.Random(seed), Counter()
    arguments = ("-w", str(WEB_WORKERS), "chaos_app:app")
    with gunicorn(*arguments, env={"SEED": str(seed)}, attach="echo") as server:
        run = Run(server)
        with ThreadPoolExecutor(CLIENTS) as executor:
            clients = [executor.submit(run.client, outcomes) for outcomes in run.outcomes]
            try:
                before = run.footprint()
                while struck.total() < faults or run.total().total() < calls:
                    time.sleep(chance.uniform(0, 0.7))
                    (fault,) = chance.choices(list(FAULTS), list(FAULTS.values()))
                    run.strike(fault, chance.random())
                    struck[fault] += 1
                after = run.footprint()
            finally:
                run.stop.set()
        for client in clients:
            client.result()
        wait_until(run.has_settled, 0.1, patience=60)
        ledger = (server.directory / "ledger").read_bytes().split()
        server.process.terminate()
        server.process.wait()
        wait_until(
            lambda: not run.processes("") and not list(server.directory.glob("gsyncinvoke.*")),
            patience=30,
        )
    return {
        "faults": struck,
        "outcomes": run.total(),
        "calls run": len(ledger),
        "run twice": len(ledger) - len(set(ledger)),
        "descriptors and MB before": before,
        "descriptors and MB after": after,
    }


def broken_promises(report):
    outcomes = report["outcomes"]
    broken = [name for name in ("wrong", "unanswered", "failed request") if outcomes[name]]
    broken += ["run twice"] * bool(report["run twice"])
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
    report = unleash(**vars(parser.parse_args()))
    for name, value in report.items():
        print(f"{name}: {json.dumps(value)}")
    if broken := broken_promises(report):
        raise SystemExit(f"Broken: {', '.join(broken)}")


if __name__ == "__main__":
    main()
