"""Programs that call the pool of `kit` from another process: `python -m callers NAME ...`."""

import functools
import os
import resource
import signal
import sys
from unittest import mock

import gevent
import psutil
import tools
from kit import sync

from gsyncinvoke._caller import call_queue
from gsyncinvoke._caller.call import Call
from gsyncinvoke._caller.connections import Connections
from gsyncinvoke._caller.invoker import client_of


def record(token):
    assert sync.invoke(60).record(token) == token


def record_and_pass_nobody_over(token):
    with mock.patch.object(call_queue, "_CHECK_INTERVAL", 1000):
        record(token)


def strike_at(stage, signal_number):
    # The worst moment of each stage of a call is just before this method runs.
    kind, name = {
        "inside the lock": (client_of(sync).table, "unlock"),
        "having claimed": (Connections, "take"),
        "before its reply": (Call, "sent"),
    }[stage]
    real = getattr(kind, name)

    def strike(*args):
        setattr(kind, name, real)
        tools.note("struck", "")
        os.kill(os.getpid(), int(signal_number))
        return real(*args)

    setattr(kind, name, strike)
    record("x")


def cancel_at_each_stage(how):
    def cancel(call):
        greenlet = gevent.spawn(call)
        gevent.sleep(0)
        greenlet.kill(gevent.Timeout() if how == "timeout" else gevent.GreenletExit)
        ending = greenlet.exception or greenlet.value
        assert isinstance(ending, (gevent.Timeout, gevent.GreenletExit))

    gevent.get_hub().NOT_ERROR += (gevent.Timeout,)
    proxy, big = sync.invoke(60), os.urandom(20 * 2**20)
    cancel(lambda: proxy.hold("gate", big))
    cancel(lambda: proxy.record("waiting"))
    tools.note("gate", "")
    assert proxy.echo("next") == "next"
    cancel(lambda: proxy.echo(big))
    assert proxy.echo(big[::-1]) == big[::-1]


def interrupt_as_a_lost_connection():
    greenlet = gevent.spawn(sync.invoke(60).hold, "gate")
    gevent.get_hub().NOT_ERROR += (ConnectionResetError,)
    while not tools.exists("gate.reached"):
        gevent.sleep(0.005)
    greenlet.kill(ConnectionResetError())
    assert isinstance(greenlet.exception, ConnectionResetError)
    tools.note("gate", "")
    record("next")


def give_up_after_sending():
    greenlet = gevent.spawn(sync.invoke(60).echo, 1)
    gevent.sleep(0)
    greenlet.kill()


def hold_a_session():
    with sync.session(1000) as session:
        session.record("debit")
        tools.wait_at("gate")


def hold():
    sync.invoke(1000).hold("gate")


def call_with_few_descriptors(workers):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    reply = functools.partial(sync.invoke(60).echo, bytes(100_000))
    before = psutil.Process().num_fds()
    while not all(worker.calls for worker in sync.worker_info()):
        reply()
    assert len(sync.worker_info()) == int(workers)
    print(psutil.Process().num_fds() - before)


if __name__ == "__main__":
    gevent.get_hub()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    globals()[sys.argv[1]](*sys.argv[2:])
