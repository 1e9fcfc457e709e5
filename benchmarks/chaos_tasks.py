"""Several dispatchers run tasks and jobs while their processes are killed and frozen at random.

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
from itertools import cycle

import psutil
from servers import running, scratch, wait_until
from task_servers import DATABASES, database_server, imported, work_command

FAULTS = {"kill": 10, "freeze": 5, "kill a host": 1, "freeze a host": 1, "HUP": 1, "database": 1}
KINDS = ("Threaded", "Spread", "Quick", "Plain", "Idempotent")
LEASE = 2.0
TASKS_AT_ONCE = 3
JOBS_A_FAULT = ["note", "repeatable", "locked"] * 2 + ["quick"] * 40
UNFINISHED = ["pending", "running"]


class Host:
    """One `tasks work`, and every process that runs in its directory."""

    def __init__(self, directory, stack):
        self._directory, self._stack = directory, stack
        self._process = None
        directory.mkdir()

    def keep_running(self):
        if self._process is None or self._process.poll() is not None:
            command = work_command("chaos_batch")
            self._process = self._stack.enter_context(running(command, self._directory))

    def reload(self):
        self._process.send_signal(signal.SIGHUP)

    def stop(self):
        self._process.terminate()

    def processes(self):
        found = psutil.process_iter(["cwd"])
        return [each for each in found if each.info["cwd"] == str(self._directory)]


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Run:
    """The faults, and the work that they hit, on one database."""

    def __init__(self, server, tasks, hosts, items, seed):
        self.server, self.tasks, self.hosts, self.items = server, tasks, hosts, items
        self.chance, self.kinds = random.Random(seed), cycle(KINDS)
        self.struck, self.endings, self.jobs = Counter(), Counter(), []
        self.unfinished, self.thaws = set(), []

    def strike(self):
        (fault,) = self.chance.choices(list(FAULTS), list(FAULTS.values()))
        host, which = self.chance.choice(self.hosts), self.chance.random()
        seconds = self.chance.uniform(0, 2.5 * LEASE)
        victims = host.processes()
        if fault in ("kill", "freeze"):
            victims = victims[int(which * len(victims)) :][:1]
        if fault.startswith("kill"):
            send(victims, signal.SIGKILL)
        elif fault.startswith("freeze"):
            send(victims, signal.SIGSTOP)
            # From a thread: a submit may be waiting for a lock that the frozen process holds.
            self.thaws.append(threading.Timer(seconds, send, (victims, signal.SIGCONT)))
            self.thaws[-1].start()
        elif fault == "HUP":
            host.reload()
        elif hasattr(self.server, "stop"):
            self.server.stop()
            self.server.start()
        else:
            return
        self.struck[fault] += 1

    def submit(self):
        while len(self.unfinished) < TASKS_AT_ONCE:
            self.unfinished.add(self.tasks.submit(next(self.kinds), {"items": self.items}))
        for name in JOBS_A_FAULT:
            lock = "one" if name == "locked" else None
            self.jobs.append(self.tasks.submit(name, {"token": len(self.jobs)}, lock=lock))

    def follow(self):
        """Restart dead hosts, and tasks that gave up after many crashes. True if all is done."""
        for host in self.hosts:
            host.keep_running()
        for info in [self.tasks.get(task_id) for task_id in self.unfinished]:
            if info.ended_at:
                self.endings[info.id] += 1
                if info.status == "failed":
                    self.tasks.retry(info.id)
                else:
                    self.unfinished.remove(info.id)
        return not self.unfinished and not self.tasks.search(status=UNFINISHED, limit=1)

    def audit(self, ledger):
        """Compare the database with what really ran."""
        lines = [line.split() for line in ledger.read_text().splitlines()]
        effects = Counter(name for name, outcome in lines if outcome == "has-effect")
        counts, broken = Counter(runs=len(lines), jobs=len(self.jobs)), []

        def check(name, failure, is_idempotent):
            counts["in doubt"] += bool(failure and failure.in_doubt)
            if effects[name] > 1 and not is_idempotent:
                broken.append(f"{name} ran twice")
            if not failure and not effects[name]:
                broken.append(f"{name} succeeded with no effect")
            if failure and not failure.in_doubt and effects[name] and not is_idempotent:
                broken.append(f"{name} had its effect, but failed with no doubt")

        for task_id in self.endings:
            info = self.tasks.get(task_id)
            failures = {each.item: each for each in self.tasks.failures(task_id, limit=self.items)}
            expected = ("done", self.items, self.items - len(failures), len(failures))
            if (info.status, info.total, info.success, info.fail) != expected:
                broken.append(f"the counters of task {task_id} are wrong: {info}")
            for item in range(self.items):
                check(f"{task_id}-{item}", failures.get(item), info.name == "Idempotent")
            counts[info.name] += 1
        everything = {info.id: info for info in self.tasks.search(limit=10**6)}
        for token, task_id in enumerate(self.jobs):
            info = everything[task_id]
            failures = self.tasks.failures(task_id) if info.fail else []
            if (info.status == "done") == bool(failures):
                broken.append(f"the status of job {task_id} is wrong")
            if info.name == "quick" and info.status == "done" and info.result != token:
                broken.append(f"job {task_id} has the result {info.result}")
            check(f"job-{token}", next(iter(failures), None), info.name == "repeatable")
        self._audit_lock(ledger.with_suffix(".locks"), counts, broken)
        ended = self.tasks.search(name="ended", limit=10**6)
        if Counter(info.params["task_id"] for info in ended) != self.endings:
            broken.append("on_end was not submitted once for each ending")
        stats = self.tasks.stats()
        if Counter(stats.by_status) != Counter(info.status for info in everything.values()) or (
            stats.failed_items != sum(info.fail for info in everything.values())
        ):
            broken.append(f"the totals are wrong: {stats}")
        return {"faults": self.struck, "work": counts, "broken": broken}

    def _audit_lock(self, path, counts, broken):
        """Nothing can stop a holder whose host was frozen past its lease from going on."""
        holders = {}
        for token, what, at in map(str.split, path.read_text().splitlines()):
            if what == "begins":
                counts["holders of the lock"] += 1
                holders = {each: (since, token) for each, (since, _) in holders.items()}
                holders[token] = float(at), None
                continue
            since, other = holders.pop(token)
            failures = self.tasks.failures(self.jobs[int(token)])
            if other and float(at) - since > LEASE and failures and failures[0].in_doubt:
                counts["holders frozen past their lease"] += 1
            elif other:
                broken.append(f"the jobs {token} and {other} held the lock at once")


def unleash(database, faults, items, hosts, seed):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(database_server(database, durable=False))
        directory = stack.enter_context(scratch()).resolve()
        settings = {"url": server.new_database(), "lease": LEASE, "processes": 2, "job_workers": 1}
        ledger = directory / "ledger"
        tasks = stack.enter_context(imported("chaos_batch", ledger=str(ledger), **settings)).tasks
        hosts = [Host(directory / f"host{number}", stack) for number in range(hosts)]
        run = Run(server, tasks, hosts, items, seed)
        run.submit()
        wait_until(lambda: run.follow() or ledger.exists(), 0.1)
        while run.struck.total() < faults or len(run.endings) + len(run.unfinished) < len(KINDS):
            time.sleep(run.chance.uniform(0, 0.8))
            run.follow()
            run.submit()
            if run.struck.total() < faults:
                run.strike()
        for thaw in run.thaws:
            thaw.join()
        wait_until(run.follow, 0.2, patience=150)
        report = run.audit(ledger)
        for host in hosts:
            host.stop()
        wait_until(lambda: not any(host.processes() for host in hosts), 0.1, patience=60)
        return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=DATABASES, action="append", help="all by default")
    parser.add_argument("--faults", type=int, default=200, help="on each database")
    parser.add_argument("--items", type=int, default=500, help="in each task")
    parser.add_argument("--hosts", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    arguments, is_broken = parser.parse_args(), False
    for database in arguments.database or DATABASES:
        report = unleash(
            database, arguments.faults, arguments.items, arguments.hosts, arguments.seed
        )
        for name, value in report.items():
            print(f"{database} {name}: {json.dumps(value)}", flush=True)
        is_broken |= bool(report["broken"])
    raise SystemExit(is_broken)


if __name__ == "__main__":
    main()
