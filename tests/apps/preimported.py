"""An interpreter that has made some imports, and is forked in place of starting a new one.

Imports are most of what a short test costs. A fork gets the arguments, environment, directory and
descriptors that a new process would have had, also as /proc shows them.
"""

import _socket
import contextlib
import ctypes
import fcntl
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys

from setproctitle import getproctitle, setproctitle

from gsyncinvoke._os import child_main, native

# An interpreter, or one of those imports, has read these before the fork.
READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "TZ", "GSYNCINVOKE_RUNTIME", "GEVENT", "COVERAGE")
READ_AT_START += ("WEB_CONCURRENCY", "PORT", "FORWARDED_ALLOW_IPS")
LARGEST_REQUEST = 2**17


def fixed_part(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_START)}


def request(server, arguments, env, cwd, descriptors, *, is_supervisor=False, supervisors=None):
    """Returns the pid, and a socket on which the exit code comes. None if it needs a real start.

    `server` has the address and the `fixed_part` of the environment. `arguments` follow `-c`.
    `supervisors` is the server that forks those which the new process launches, if one does.
    """
    address, fixed = server
    if fixed_part(env) != fixed:
        return None
    message = [arguments, dict(env), cwd, list(descriptors), is_supervisor, supervisors]
    connection = _socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(address)
    text = json.dumps(message, default=os.fspath).encode()
    socket.send_fds(connection, [text], list(descriptors.values()))
    return int(connection.recv(32)), connection


class Supervisors:
    """Stands in for the two calls with which a launcher starts its supervisor and reaps it."""

    def __init__(self, find_server):
        self._find_server, self._running = find_server, {}
        self._posix_spawn, self._waitpid = native.posix_spawn, native.waitpid

    def posix_spawn(self, program, argv, env, *, file_actions, **options):
        with open(os.devnull) as nothing:
            passed = {each[2]: each[1] for each in file_actions if each[0] == os.POSIX_SPAWN_DUP2}
            fds = {0: nothing.fileno(), 1: 1, 2: 2, **passed}
            found = request(
                self._find_server(), argv[2:], env, os.getcwd(), fds, is_supervisor=True
            )
        if found is None:
            return self._posix_spawn(program, argv, env, file_actions=file_actions, **options)
        self._running[found[0]] = found[1].detach()
        return found[0]

    def waitpid(self, pid, options):
        if pid not in self._running:
            return self._waitpid(pid, options)
        if not native.wait_readable(self._running[pid], 0):
            return 0, 0
        native.close(self._running.pop(pid))
        return pid, 0


def serve(listener_fd, modules):
    """Returns only in a fork, with the code that it is to run. It ends when its input closes."""
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    # It finds the room for a title through the environment, which a fork replaces.
    getproctitle()
    gc.freeze()
    listener, waiting = socket.socket(fileno=listener_fd), {}
    woken, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while 0 not in (readable := select.select([0, woken, listener], [], [])[0]):
        if woken in readable:
            os.read(woken, 4096)
        for pid in list(waiting):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                with waiting.pop(pid) as connection:
                    _tell(connection, os.waitstatus_to_exitcode(ended[1]))
        if listener in readable:
            connection = listener.accept()[0]
            message, fds, *_ = socket.recv_fds(connection, LARGEST_REQUEST, 16)
            if not message:
                connection.close()
                continue
            if (pid := os.fork()) == 0:
                for each in (listener, *waiting.values()):
                    each.close()
                return _become(connection, fds, *json.loads(message))
            waiting[pid] = connection
            for fd in fds:
                os.close(fd)
    os._exit(0)


def _tell(connection, number):
    with contextlib.suppress(OSError):
        connection.send(b"%d" % number)


def _become(connection, fds, arguments, env, cwd, numbers, is_supervisor, supervisors):
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if is_supervisor:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        os.setpgid(0, 0)
    else:
        os.setsid()
    if supervisors:
        forked = Supervisors(lambda: supervisors)
        native.posix_spawn, native.waitpid = forked.posix_spawn, forked.waitpid
    _replace_environment(env)
    setproctitle(" ".join([sys.executable, "-c", *arguments]))
    os.chdir(cwd)
    with connection:
        _tell(connection, os.getpid())
    copies = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers) + 1) for fd in fds]
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
    child_main.close_all_but(numbers)
    sys.argv[:] = "-c", *arguments[1:]
    gc.enable()
    exec(os.environ.get("PRELUDE", ""), {})
    return arguments[0]


def _replace_environment(env):
    os.environ.clear()
    os.environ.update(env)
    with open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b") ")[2].split()[47:49])
    text = b"".join(b"%s=%s\0" % each for each in os.environb.items())
    assert len(text) <= end - start
    ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)
