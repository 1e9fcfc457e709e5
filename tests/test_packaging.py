import os
import shutil
import sys
import tarfile

from harness import ROOT, need
from manual import write_code

NOT_SOURCE = (".?*_cache", ".git*", ".hypothesis", ".venv*", "__pycache__", "*.egg-info", "*.db*")
BUILT = ("_build", "build", "dist", "minilm")


def succeed(sandbox, *command, **options):
    result = sandbox.run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_wheel_an_sdist_and_a_git_url_each_run_the_quick_start(sandbox):
    need(shutil.which("git"), "needs git")
    source = sandbox.path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(*NOT_SOURCE, *BUILT))
    folders = ("benchmarks", "docs", "examples", "gsyncinvoke", "tests", ".ci")
    files = [path for name in folders for path in (source / name).rglob("*") if path.is_file()]
    files += [source / name for name in ("CHANGELOG.rst", "Makefile", "pyproject.toml")]
    sandbox.env.update(PYTHONPATH="", HOME=os.path.expanduser("~"))
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), ("commit", "-m", "test")):
        succeed(sandbox, *git, *command)
    succeed(sandbox, sys.executable, "-m", "build", "--no-isolation", "-o", "dist", source)
    (wheel,), (sdist,) = sandbox.path.glob("dist/*.whl"), sandbox.path.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert {str(path.relative_to(source)) for path in files} - packed == set()

    succeed(sandbox, sys.executable, "-m", "venv", "--without-pip", "empty")
    sandbox.env["PATH"] = f"{sandbox.path}/empty/bin:/usr/bin:/bin"
    pip = (sys.executable, "-m", "pip", "--python", "empty/bin/python")
    assert write_code(sandbox, "README.rst") == ["app.py", "jobs.py"]
    # pip removes the files of the last installation first.
    again = ("--force-reinstall", "--no-deps")
    for arguments in ((wheel, "flask"), (sdist, *again), (f"git+file://{source}", *again)):
        succeed(sandbox, *pip, "install", "--no-compile", *arguments)
        check_installation(sandbox)


def check_installation(sandbox):
    env = {"HOME": str(sandbox.path), "PYTHONDONTWRITEBYTECODE": ""}
    server = sandbox.gunicorn(app="app:app", env=env)
    assert server.get("/users/3").json == {"id": 3}
    assert "Users" in sandbox.run("gsyncinvoke", "status", env=env).stdout
    assert server.stop() == 0
    assert list(sandbox.path.glob("empty/lib/*/site-packages/gsyncinvoke/py.typed"))
    for extra in ("tasks", "metrics"):
        refusal = sandbox.run("python", "-c", f"import gsyncinvoke.{extra}", env=env).stderr
        assert f'".[{extra}]"' in refusal
    refusal = sandbox.run("gsyncinvoke", "tasks", "-A", "app", "list", env=env).stderr
    assert refusal.startswith("Error: gsyncinvoke.tasks needs SQLAlchemy")
