"""The tests' side of `preimported`: its processes, and a handle on each fork."""

import atexit
import contextlib
import functools
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import preimported

APPS = Path(__file__).parent / "apps"
# Exactly what a supervisor has imported before it does anything.
FOR_POOLS = ("gsyncinvoke._supervisor.main",)
FOR_TASKS = (
    *FOR_POOLS,
    *("gsyncinvoke._cli", "gsyncinvoke.tasks._admin", "gsyncinvoke.tasks._run.dispatcher"),
    *("gsyncinvoke.tasks._run.foreground", "gsyncinvoke.tasks._worker.factory", "sqlite3"),
    *("sqlalchemy.orm", "psycopg2", "gevent.libev.corecext", "gsyncinvoke.tasks._store.store"),
    *(f"sqlalchemy.dialects.{name}" for name in ("sqlite", "postgresql", "mysql")),
)
# Those workers must be the first to import SQLAlchemy.
if "WORKERS_SQLALCHEMY" in os.environ:
    FOR_TASKS = FOR_POOLS
# What a master has imported before it forks, if its configuration is ours.
FOR_GUNICORN = ("gunicorn.app.wsgiapp", "gunicorn.glogging", "gunicorn.workers.ggevent")
_ENVIRONMENT = {**os.environ, "SPT_NOENV": "1", "ROOM": " " * 2**16}


@functools.cache
def server(modules, has_apps=True):
    """One for each pytest process, which runs from its first use."""
    home = tempfile.mkdtemp(prefix="fork", dir="/tmp")
    env = {**_ENVIRONMENT, **({"PYTHONPATH": str(APPS)} if has_apps else {})}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address := f"{home}/socket")
        listener.listen()
        code = (
            f"import sys; sys.path.append({str(APPS)!r}); import preimported; sys.path.pop(); "
            f"exec(preimported.serve({listener.fileno()}, {modules!r}))"
        )
        process = subprocess.Popen(
            [sys.executable, "-c", code, "room for a title".ljust(2000)],
            env=env,
            cwd=home,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(shutil.rmtree, home)
    atexit.register(process.communicate)
    return address, preimported.fixed_part(env)


class Fork:
    """What the tests use of a `Popen`."""

    def __init__(self, args, pid, connection):
        self.args, self.pid, self._connection, self.returncode = args, pid, connection, None
        weakref.finalize(self, connection.close)

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._connection], [], [], timeout)[0]:
            # Several threads may be waiting for it.
            self.returncode = int(self._connection.recv(32, socket.MSG_PEEK))
        return self.returncode

    def wait(self, timeout):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def start(modules, arguments, env, cwd, fds, supervisors):
    """As `python -c`, after those imports. None if it needs a real start."""
    with open(os.devnull) as nothing:
        request = arguments, env, cwd, {0: nothing.fileno(), **fds}
        found = preimported.request(server(modules), *request, supervisors=supervisors)
    return found and Fork(arguments, *found)
