"""The pool that most tests call. $POOL has its settings, as JSON."""

import functools
import json
import logging
import os
import time

import tools

from gsyncinvoke import Driver, SyncInvoker


class Kit(Driver):
    attribute = 1
    opener = open

    def on_worker_start(self, worker):
        self.worker = worker
        self.token = os.urandom(8).hex()
        tools.note("starts", time.monotonic())
        if tools.exists("broken"):
            raise RuntimeError("the database is down")
        if tools.exists("slow-start"):
            tools.wait_at("gate")

    def on_worker_stop(self):
        tools.note("stops", self.token)

    def echo(self, value):
        return value

    def identity(self):
        return {"index": self.worker.index, "pid": os.getpid(), "driver": self.token}

    def user(self):
        return os.getuid(), os.getgid()

    def getenv(self, name):
        return os.environ.get(name)

    def sleep(self, seconds, value=None):
        time.sleep(seconds)
        return value

    def time_out(self, *_):
        tools.time_out()

    def hold(self, gate, value=None):
        tools.wait_at(gate)
        tools.note("finished", os.getpid())
        return value

    def block_in_c(self, gate):
        tools.block_in_c(gate)

    def record(self, token, *_):
        tools.note("calls", token)
        return token

    def alone(self, token):
        """Fails if another call is in this worker's slot."""
        path = f"{os.environ['SANDBOX']}/slot-{self.worker.index}"
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        time.sleep(0.001)
        os.unlink(path)
        return token

    def apply(self, function):
        return function(self)

    def speak(self, text):
        print(f"printed {text}")
        logging.getLogger("shop").info("logged %s", text)

    def hang(self, gate=None):
        if gate is not None:
            tools.note(f"{gate}.reached", os.getpid())
        tools.hold_the_gil()

    def crash(self, *_):
        tools.segfault()

    def count(self, end, then=None):
        try:
            for number in range(end):
                tools.note("made", number)
                yield number
            return then and then()
        finally:
            tools.note("closed", end)

    @property
    def a_property(self):
        tools.note("calls", "property")

    @staticmethod
    def static():
        return "static"

    @classmethod
    def of_class(cls):
        return cls.__name__

    @functools.cache  # noqa: B019
    def cached(self):
        return "cached"

    def _private(self):
        return "private"


sync = SyncInvoker(Kit, **{"workers": 2, **json.loads(os.environ.get("POOL", "{}"))})

connections = []


@sync.offload(timeout=5)
def connect_once():
    if not connections:
        connections.append((os.getpid(), os.urandom(8).hex()))
    return connections[0]


@sync.offload
def outer():
    return os.getpid(), connect_once()[0]
