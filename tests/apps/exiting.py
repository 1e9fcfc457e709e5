"""A driver that leaves work for its process's exit."""

import atexit
import ctypes
import gzip
import json
import os
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import tools

from gsyncinvoke import Driver, SyncInvoker

kept = []


def path(name):
    return os.path.join(os.environ["SANDBOX"], name)


def after_the_stop_hook(name):
    tools.wait_at("stopped")
    tools.note("exit", name)


class Exiting(Driver):
    def on_worker_stop(self):
        tools.note("stopped", "")

    def leave_work(self):
        self.cycle = self
        self.text = open(path("text"), "w")  # noqa: SIM115
        self.text.write("text")
        kept.append(gzip.open(path("zipped"), "wt"))  # noqa: SIM115
        kept[-1].write("zipped")
        kept.append(tempfile.NamedTemporaryFile(prefix="scratch"))  # noqa: SIM115
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"from C", ctypes.c_void_p(libc.fopen(path("c").encode(), b"w")))
        atexit.register(tools.note, "exit", "atexit")
        self.processes = ProcessPoolExecutor(1)
        self.processes.submit(after_the_stop_hook, "process")
        self.threads = ThreadPoolExecutor(1)
        for name in ("running job", "queued job"):
            self.threads.submit(after_the_stop_hook, name)
        threading.Thread(target=after_the_stop_hook, args=["thread"]).start()
        reader = open(os.pipe()[0])  # noqa: SIM115
        threading.Thread(target=reader.read, daemon=True).start()

    def leave_an_endless_thread(self, then_exit=False):
        def never_ends():
            threading.Event().wait()

        self.text = open(path("text"), "w")  # noqa: SIM115
        self.text.write("text")
        threading.Thread(target=never_ends).start()
        if then_exit:
            atexit.register(tools.note, "exit", "atexit")
            sys.exit(4)
        return os.getpid()


sync = SyncInvoker(Exiting, **{"workers": 1, **json.loads(os.environ.get("POOL", "{}"))})
