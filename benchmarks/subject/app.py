"""The measurements, which run inside a gevent web worker."""

import json
import os
import statistics
from pathlib import Path
from time import monotonic

import contenders
import gevent
import numpy
import work
from flask import Flask, Response, request

app = Flask(__name__)
call = getattr(contenders, os.environ["CONTENDER"])(int(os.environ["PROCESSES"]))

MESSAGES = {
    "plus": lambda: ("plus", 1, 2),
    "rows": lambda: (
        "echo",
        [
            {"id": n, "name": f"user {n}", "email": f"user{n}@example.com", "score": n / 7}
            for n in range(1000)
        ],
    ),
    "1 MiB": lambda: ("echo", os.urandom(2**20)),
    "16 MiB": lambda: ("echo", os.urandom(2**24)),
    "array": lambda: ("echo", numpy.arange(2**20, dtype=float)),
}


@app.get("/plus")
def plus():
    return {"sum": call("plus", 1, 2)}


@app.get("/latency")
def latency():
    message = MESSAGES[request.args["message"]]()
    for _ in range(8):
        reply = call(*message)
    assert numpy.all(reply == getattr(work, message[0])(*message[1:]))
    times, end = [], monotonic() + float(request.args["seconds"])
    while (began := monotonic()) < end or len(times) < 3:
        call(*message)
        times.append(monotonic() - began)
    return [statistics.median(times)]


@app.get("/throughput")
def throughput():
    calls, end = 0, monotonic() + float(request.args["seconds"])
    message = ("plus_each", (1, 2)) if "batched" in request.args else ("plus", 1, 2)

    def loop():
        nonlocal calls
        while monotonic() < end:
            call(*message)
            calls += 1

    began = monotonic()
    gevent.joinall(
        [gevent.spawn(loop) for _ in range(int(request.args["greenlets"]))], raise_error=True
    )
    return [calls / (monotonic() - began)]


@app.get("/repeat")
def repeat():
    for _ in range(int(request.args["times"])):
        call("plus", 1, 2)
    return [True]


@app.get("/overload")
def overload():
    """Successful calls a second. A refused caller comes straight back."""
    from pool import sync

    from gsyncinvoke import InvokeTimeout

    seconds = float(request.args["seconds"])
    successes, start = 0, monotonic() + 1

    def loop():
        nonlocal successes
        while monotonic() < start + seconds:
            try:
                sync.invoke(0.5).nap(0.05)
            except InvokeTimeout:
                continue
            successes += start <= monotonic() < start + seconds

    gevent.joinall([gevent.spawn(loop) for _ in range(128)], raise_error=True)
    return [successes / seconds]


@app.get("/lateness")
def lateness():
    from pool import sync

    from gsyncinvoke import InvokeTimeout

    began = monotonic()
    try:
        sync.invoke(0.5).hold_the_gil()
    except InvokeTimeout:
        return [monotonic() - began - 0.5]


@app.get("/export")
def export():
    from pool import sync

    return Response(sync.invoke(300).export(int(request.args["megabytes"])))


def swarm():
    """This web worker's part in the saturation run, which HTTP could not share out evenly."""
    call("plus", 1, 2)
    Path(f"ready-{os.getpid()}").touch()
    while not Path("go").exists():
        gevent.sleep(0.01)
    start, end = json.loads(Path("go").read_text())
    samples = []

    def loop():
        while (began := monotonic()) < end:
            ran = call("nap", 0.005)
            if start <= (now := monotonic()) < end:
                samples.append((now - began, ran))

    gevent.joinall([gevent.spawn(loop) for _ in range(16)], raise_error=True)
    Path(f"draft-{os.getpid()}").write_text(json.dumps(samples))
    Path(f"draft-{os.getpid()}").rename(f"samples-{os.getpid()}")


if "SWARM" in os.environ:
    gevent.spawn(swarm)
