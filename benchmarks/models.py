"""The example's model (ONNX all-MiniLM-L6-v2) behind Flask, beside two model servers."""

import contextlib
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path

from results import OURS
from servers import SUBJECT, gunicorn, running, scratch, wait_until
from task_servers import cpu_seconds

EXAMPLE = Path(__file__).parent.parent / "examples/model_app"
ROUNDS = 3
WORKERS = 2
RATE = "MiniLM, 64 connections: requests/s"


def model_environment():
    from huggingface_hub import snapshot_download

    files = ["onnx/model.onnx", "tokenizer.json"]
    folder = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files)
    return {"MODEL_DIR": folder, "PYTHONPATH": f"{SUBJECT}:{EXAMPLE}"}


def model(results):
    """Two workers with one thread each. The servers take turns, since some peers poll at rest."""
    env = model_environment()
    for _ in range(ROUNDS):
        with _ours(env) as server:
            rate = _measure(results, f"{OURS}, batched", server.port, "/batched")
            limit = _measure_limit(results, server)
            _measure(results, f"{OURS}, unbatched", server.port, "/unbatched")
        with _mosec(env) as port:
            mosec = _measure(results, "mosec", port, "/inference")
        with _litserve(env) as port:
            _measure(results, "LitServe", port, "/predict")
        results.add("Batched MiniLM, over mosec", OURS, rate / mosec)
        results.add("Batched MiniLM, over mosec", "the limit behind Flask", limit / mosec)


def _measure(results, name, port, path):
    wait_until(lambda: _answers(port, path), 0.1, 120)
    results.add("MiniLM, a lone request: ms", name, _lone(port, path) * 1e3)
    _load(port, path, seconds=1)
    results.add(RATE, name, rate := _load(port, path, 3))
    return rate


def _measure_limit(results, server):
    """The rate if calls were free: the cores do only the model's work and Flask's.

    The model runs alone, in batches of the sizes that the load has just formed.
    """
    alone = server.get("/model-alone")
    before = cpu_seconds(server.process.pid)
    requests = _load(server.port, "/bare", seconds := 2) * seconds
    flask = (cpu_seconds(server.process.pid) - before) / requests
    results.add("MiniLM, texts in a batch", OURS, alone["batch size"])
    results.add("MiniLM, µs of CPU for each request", "the model alone", alone["seconds"] * 1e6)
    results.add("MiniLM, µs of CPU for each request", "a bare Flask request", flask * 1e6)
    cores = len(os.sched_getaffinity(0))
    limit = min(cores / (alone["seconds"] + flask), WORKERS / alone["seconds"], 1 / flask)
    results.add(RATE, "the limit behind Flask", limit)
    return limit


def _ours(env):
    env = {**env, "SERVER": "gsyncinvoke"}
    return gunicorn("model_servers:app", env=env, attach=("model_servers", "weights"))


@contextlib.contextmanager
def _mosec(env):
    port = _free_port()
    flags = ("--address", "127.0.0.1", "--port", port, "--timeout", 30000, "--log-level", "error")
    # 10 ms is its default.
    with _peer({**env, "SERVER": "mosec", "MAX_WAIT": "0.01"}, *flags):
        yield port


@contextlib.contextmanager
def _litserve(env):
    with _peer({**env, "SERVER": "litserve", "MAX_WAIT": "0.01"}, port := _free_port()):
        yield port


@contextlib.contextmanager
def _peer(env, *arguments):
    command = [sys.executable, SUBJECT / "model_servers.py", *map(str, arguments)]
    with scratch() as directory, running(command, directory, env):
        yield


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def _post(connection, path):
    body = json.dumps({"text": "My order 100 has not arrived"}).encode()
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    data = response.read()
    return response.status == 200 and len(json.loads(data)["vector"]) == 384


def _answers(port, path):
    connection = HTTPConnection("127.0.0.1", port, 60)
    with contextlib.closing(connection), contextlib.suppress(ConnectionError):
        return _post(connection, path)


def _lone(port, path):
    times = []
    with contextlib.closing(HTTPConnection("127.0.0.1", port, 60)) as connection:
        for _ in range(60):
            began = time.monotonic()
            assert _post(connection, path)
            times.append(time.monotonic() - began)
    return statistics.median(times)


def _load(port, path, seconds):
    flags = ("-t1", "-c64", f"-d{seconds}s", "--timeout=30s", "-s", SUBJECT / "texts.lua")
    command = ["wrk", *flags, f"http://127.0.0.1:{port}{path}"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in report:
        raise RuntimeError(f"{path} failed requests:\n{report}")
    return float(re.findall(r"Requests/sec: *(\S+)", report)[0])
