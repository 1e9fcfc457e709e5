"""The example's model (ONNX all-MiniLM-L6-v2) behind Flask, beside two model servers."""

import contextlib
import json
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

EXAMPLE = Path(__file__).parent.parent / "examples/model_app"
ROUNDS = 3


def model_environment():
    from huggingface_hub import snapshot_download

    files = ["onnx/model.onnx", "tokenizer.json"]
    folder = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files)
    return {"MODEL_DIR": folder, "PYTHONPATH": f"{SUBJECT}:{EXAMPLE}"}


def model(results):
    """Two workers with one thread each. The servers take turns, since some peers poll at rest."""
    env = model_environment()
    for _ in range(ROUNDS):
        for start in (_ours, _mosec, _litserve):
            with start(env) as places:
                for name, (port, path) in places.items():
                    wait_until(lambda port=port, path=path: _answers(port, path), 0.1, 120)
                    _load(port, path, seconds=1)
                    results.add("MiniLM, 64 connections: requests/s", name, _load(port, path, 3))
                    results.add("MiniLM, a lone request: ms", name, _lone(port, path) * 1e3)


@contextlib.contextmanager
def _ours(env):
    env = {**env, "SERVER": "gsyncinvoke"}
    with gunicorn("model_servers:app", env=env, attach=("model_servers", "weights")) as server:
        yield {f"{OURS}, {way}": (server.port, f"/{way}") for way in ("unbatched", "batched")}


@contextlib.contextmanager
def _mosec(env):
    port = _free_port()
    flags = ("--address", "127.0.0.1", "--port", port, "--timeout", 30000, "--log-level", "error")
    # 10 ms is its default.
    with _peer({**env, "SERVER": "mosec", "MAX_WAIT": "0.01"}, *flags):
        yield {"mosec": (port, "/inference")}


@contextlib.contextmanager
def _litserve(env):
    with _peer({**env, "SERVER": "litserve", "MAX_WAIT": "0.01"}, port := _free_port()):
        yield {"LitServe": (port, "/predict")}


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
