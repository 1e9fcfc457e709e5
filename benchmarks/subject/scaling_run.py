"""One experiment on a pool that this process serves. It prints the figures as JSON."""

import json
import os
import random
import signal
import statistics
import sys
import time

import gevent
import gevent.pool
import psutil
from scaling_pool import sync

import gsyncinvoke

RUN_SECONDS = 0.05


def megabytes():
    """The proportional set size of the workers and their template."""
    ours = psutil.Process().children(recursive=True)
    titles = ("gsyncinvoke: worker", "gsyncinvoke: template")
    counted = [each for each in ours if " ".join(each.cmdline()).startswith(titles)]
    return sum(each.memory_full_info().pss for each in counted) / 2**20


def memory(calls):
    sync.broadcast().embed("a first call")
    figures = {"at the start": megabytes()}
    if calls:
        texts = (f"order {number} has not arrived" for number in range(calls))
        for vector in gevent.pool.Pool(8).imap_unordered(sync.invoke().embed, texts):
            assert len(vector) == 384
        figures[f"after {calls:,} calls"] = megabytes()
    return figures


def replacement(rounds):
    times = []
    for _ in range(rounds):
        pid = sync.invoke().nap(0)
        began = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        assert sync.invoke().nap(0) != pid
        times.append((time.monotonic() - began) * 1e3)
    return times


def offer(rate, seconds):
    """Calls arrive at random, whatever the pool does. Returns the waits and the pool's sizes."""
    began, dice, calls, sizes = time.monotonic(), random.Random(rate), [], []

    def call():
        arrival = time.monotonic()
        sync.invoke().nap(RUN_SECONDS)
        return arrival - began, time.monotonic() - arrival - RUN_SECONDS

    def watch():
        while True:
            ready = [each for each in sync.worker_info() if each.state in ("idle", "busy")]
            sizes.append((time.monotonic() - began, len(ready)))
            gevent.sleep(0.02)

    watcher, due = gevent.spawn(watch), began
    while (due := due + dice.expovariate(rate)) < began + seconds:
        gevent.sleep(max(0, due - time.monotonic()))
        calls.append(gevent.spawn(call))
    waits = [each.get() for each in calls]
    watcher.kill()
    return waits, sizes


def step(rate):
    offer(rate / 10, 1)
    waits, sizes = offer(rate, 6)
    needed = rate * RUN_SECONDS
    later = [size for moment, size in sizes if moment > 1]
    peak = megabytes()
    _, last_sizes = offer(rate / 100, 4)
    return {
        "seconds until it has the workers": next(at for at, size in sizes if size > needed),
        "largest size": max(later),
        "smallest size after 1 s": min(later),
        "p99 wait after 1 s, ms": statistics.quantiles(
            [wait * 1e3 for arrival, wait in waits if arrival > 1], n=100
        )[-1],
        "size under light traffic": last_sizes[-1][1],
        "MiB under load": peak,
        "MiB under light traffic": megabytes(),
    }


if __name__ == "__main__":
    experiment, number, *modules = sys.argv[1:]
    with gsyncinvoke.serving("scaling_pool", *modules):
        print(json.dumps(globals()[experiment](int(number))))
