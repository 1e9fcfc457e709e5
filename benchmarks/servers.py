"""Starting and reading the processes under measurement."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import psutil

SUBJECT = Path(__file__).parent / "subject"


def wait_until(condition, interval=0.01, patience=300):
    give_up = time.monotonic() + patience
    while not (result := condition()):
        if time.monotonic() > give_up:
            raise TimeoutError(f"gave up waiting for {condition}")
        time.sleep(interval)
    return result


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="bench") as directory:
        yield Path(directory)


@contextlib.contextmanager
def running(command, directory, env=(), **options):
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(SUBJECT),
        "HOME": str(directory),
        "TMPDIR": str(directory),
        **dict(env),
    }
    with (directory / "log").open("ab") as log:
        process = subprocess.Popen(
            command, cwd=directory, env=environment, stdout=log, stderr=log, **options
        )
    try:
        yield process
    except BaseException:
        print((directory / "log").read_text()[-3000:], file=sys.stderr)
        raise
    finally:
        # Some peers leave their children behind.
        children = (
            psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        )
        process.terminate()
        process.wait()
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()


class Server:
    def __init__(self, process, port, directory):
        self.process, self.port, self.directory = process, port, directory

    @contextlib.contextmanager
    def open(self, path, **query):
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, 300)) as connection:
            connection.request("GET", f"{path}?{urlencode(query)}")
            yield connection.getresponse()

    def get(self, path, **query):
        with self.open(path, **query) as response:
            body = response.read()
            return json.loads(body) if response.status == 200 else None

    def family(self, prefix=""):
        return family(self.process.pid, prefix)


def family(pid, prefix=""):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(prefix):
                found.append(process)
    return found


@contextlib.contextmanager
def gunicorn(*arguments, env=(), attach=None):
    with scratch() as directory:
        modules = [attach] if isinstance(attach, str) else attach
        hooks = f"import gsyncinvoke\ngsyncinvoke.attach(globals(), *{modules!r})" if attach else ""
        (directory / "conf.py").write_text(hooks)
        with contextlib.ExitStack() as stack:
            with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
                fd, port = listener.fileno(), listener.getsockname()[1]
                command = [
                    "gunicorn",
                    "-k",
                    "gevent",
                    "-c",
                    "conf.py",
                    "-b",
                    f"fd://{fd}",
                    *arguments,
                ]
                process = stack.enter_context(running(command, directory, env, pass_fds=[fd]))
            yield Server(process, port, directory)


@contextlib.contextmanager
def contender(name, processes, web_workers=1, **env):
    """`processes` in all: a pool that lives in a web worker gets its share of them."""
    is_shared = name in ("gsyncinvoke", "dirty")
    env.update(CONTENDER=name, PROCESSES=str(processes if is_shared else processes // web_workers))
    arguments = ["-w", str(web_workers), "--timeout", "300", "--graceful-timeout", "2"]
    if name == "dirty":
        arguments += ["--dirty-app", "dirty:Work", "--dirty-workers", str(processes)]
    with gunicorn(
        *arguments, "app:app", env=env, attach="pool" if name == "gsyncinvoke" else None
    ) as server:
        wait_until(lambda: server.get("/plus"))
        yield server
