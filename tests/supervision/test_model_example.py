"""examples/model_app, and the manual's page on models, with the real model."""

import os
import shutil
import signal
import sys

import psutil
import pytest
from harness import ROOT, Server, need, wait_for_death
from manual import write_code

EXAMPLE = ROOT / "examples/model_app"


@pytest.fixture(scope="module")
def env():
    from huggingface_hub import snapshot_download

    files = ["onnx/model.onnx", "tokenizer.json"]
    try:
        folder = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files)
        # With no way to the hub, the client returns whatever part it has.
        for name in files:
            os.stat(f"{folder}/{name}")
    except Exception as error:
        need(False, f"needs the model from Hugging Face: {error}")
    return {"MODEL_DIR": folder}


@pytest.fixture
def folder(sandbox):
    ignore = shutil.ignore_patterns("minilm", "__pycache__")
    return shutil.copytree(EXAMPLE, sandbox.path / "example", ignore=ignore)


def start(sandbox, folder, **options):
    return sandbox.gunicorn(app="app:app", config="gsyncinvoke.conf", cwd=folder, **options)


def test_its_own_tests_pass(sandbox, folder, env):
    result = sandbox.run("pytest", "-q", cwd=folder, env=env)
    assert result.returncode == 0, result.stdout


def test_only_the_template_loads_the_model(sandbox, folder, env):
    server = start(sandbox, folder, env=env)
    vector = server.get("/embed", text="hello").json["vector"]
    (web_worker,) = server.web_workers(1)
    assert not [each for each in psutil.Process(web_worker).memory_maps() if "onnx" in each.path]
    (worker,) = sandbox.workers()
    assert psutil.Process(worker["pid"]).memory_full_info().uss < 60 * 2**20
    os.kill(worker["pid"], signal.SIGKILL)
    wait_for_death(worker["pid"])
    assert server.get("/embed", text="hello").json["vector"] == vector
    assert server.stop() == 0
    ours = [line for line in server.output.splitlines() if "gsyncinvoke:" in line]
    (problem,) = [line for line in ours if "[INFO]" not in line]
    assert "was killed by SIGKILL" in problem


def test_without_the_model_it_says_how_to_get_it(sandbox, folder):
    server = start(sandbox, folder)
    assert server.wait() != 0
    assert "hf download Xenova/all-MiniLM-L6-v2" in server.output


def test_the_manuals_code_serves_a_model(sandbox):
    write_code(sandbox, "docs/reference/models.rst")
    script = "import numpy; numpy.save('matrix.npy', numpy.eye(2) * 3)"
    assert sandbox.run(sys.executable, "-c", script).returncode == 0
    server = Server(sandbox, lambda fd: ("gunicorn", "-b", f"fd://{fd}", "app:app"))
    assert server.get("/score", x=1, y=2).json == [3, 6]
    assert "WARNING" not in server.output
