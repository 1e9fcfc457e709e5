import os
import shutil
import sys

import pytest
from harness import ROOT
from manual import write_code


def succeed(sandbox, *command, **options):
    result = sandbox.run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_an_installed_copy_runs_the_quick_start(sandbox, form):
    source = sandbox.path / "source"
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, source, ignore=ignore)
    sandbox.env.update(PYTHONPATH="", HOME=os.path.expanduser("~"))
    if form == "git":
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
        for command in (("init",), ("add", "."), ("commit", "-m", "test")):
            succeed(sandbox, *git, *command)
        package = f"git+file://{source}"
    else:
        succeed(sandbox, sys.executable, "-m", "build", f"--{form}", "-o", "dist", source)
        (package,) = sandbox.path.glob("dist/*")
    succeed(sandbox, sys.executable, "-m", "venv", "empty")
    sandbox.env["PATH"] = f"{sandbox.path}/empty/bin:/usr/bin:/bin"
    succeed(sandbox, "pip", "install", "--no-compile", package, "flask")
    shutil.rmtree(source)
    sandbox.env["HOME"] = str(sandbox.path)

    assert write_code(sandbox, "README.rst") == ["app.py"]
    server = sandbox.gunicorn(app="app:app")
    assert server.get("/users/3").json == {"id": 3}
    assert "Users" in sandbox.run("gsyncinvoke", "status").stdout
    assert list(sandbox.path.glob("empty/lib/*/site-packages/gsyncinvoke/py.typed"))
    for extra in ("tasks", "metrics"):
        assert f'".[{extra}]"' in sandbox.run("python", "-c", f"import gsyncinvoke.{extra}").stderr
    refusal = sandbox.run("gsyncinvoke", "tasks", "-A", "app", "list").stderr
    assert refusal.startswith("Error: gsyncinvoke.tasks needs SQLAlchemy")
