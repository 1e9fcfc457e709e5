"""Callers in a process that gevent has patched: `python -m patched NAME`."""
# ruff: noqa: E402

from gevent import monkey

monkey.patch_all()

import _thread
import importlib
import sys
import time

import gevent
from gevent.threadpool import ThreadPool
from kit import sync

from gsyncinvoke._caller.invoker import client_of


def first_calls():
    """Two threads that meet at the lock of one module may both wait for ever."""
    lock, met = importlib._bootstrap._ModuleLock, []
    acquire, sleep = lock.acquire, monkey.get_original("time", "sleep")

    def acquire_slowly(self):
        if self.count and self.owner != _thread.get_ident():
            met.append(self.name)
        acquired = acquire(self)
        sleep(0.0005)
        return acquired

    def in_a_session(number):
        with sync.session(60) as session:
            return session.echo(number)

    def in_a_thread(call, number):
        return pool.apply(call, (number,))

    pool = ThreadPool(4)
    pool.map(sleep, [0.01] * 4)
    lock.acquire = acquire_slowly
    kinds = [sync.invoke(60).echo, in_a_session]
    calls = [gevent.spawn(in_a_thread, kinds[n % 2], n) for n in range(4)]
    calls += [gevent.spawn(kinds[n % 2], n) for n in range(4, 24)]
    gevent.joinall(calls, timeout=30)
    assert ([call.value for call in calls], met) == (list(range(24)), [])


def threads_that_end():
    def queue_in_a_thread():
        time.sleep(0.001)
        calls = [gevent.spawn(sync.invoke(60).sleep, 0.001, n) for n in range(5)]
        return [call.get() for call in calls]

    for _ in range(5):
        pool = ThreadPool(1)
        hub, results = pool.apply(lambda: (gevent.get_hub(), queue_in_a_thread()))
        pool.kill()
        while hub.loop is not None:
            time.sleep(0.001)
        assert results == queue_in_a_thread() == list(range(5))
    assert len(client_of(sync)._queue._listening) <= 2


globals()[sys.argv[1]]()
