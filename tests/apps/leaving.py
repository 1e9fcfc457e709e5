"""What an interrupted call can leave behind in its process."""

import asyncio
import contextlib
import contextvars
import ctypes
import decimal
import fcntl
import io
import logging
import multiprocessing
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import tools

# Stands for a module's globals, which outlive the driver.
kept = []
user = contextvars.ContextVar("user", default=None)


def connection_in_a_global():
    kept.extend(socket.socketpair())


def datagram_socket():
    kept.append(socket.socket(type=socket.SOCK_DGRAM))


def pipe():
    kept.extend(os.pipe())


def half_written_file():
    kept.append(open(f"{os.environ['SANDBOX']}/out", "w"))  # noqa: SIM115


def transaction_in_memory():
    kept.append(connection := sqlite3.connect(":memory:"))
    connection.execute("CREATE TABLE t (n)")
    connection.execute("INSERT INTO t VALUES (1)")


def thread():
    threading.Thread(target=time.sleep, args=(1000,)).start()


def native_thread():
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, libc.sleep, ctypes.c_void_p(1000))


def event_loop_with_a_task():
    kept.append(loop := asyncio.new_event_loop())
    kept.append(loop.create_task(asyncio.sleep(1000)))


def held_lock():
    kept.append(lock := threading.Lock())
    lock.acquire()


def held_reentrant_lock():
    kept.append(lock := threading.RLock())
    lock.acquire()


def held_semaphore():
    kept.append(semaphore := threading.Semaphore(3))
    semaphore.acquire()


def held_lock_of_processes():
    kept.append(lock := multiprocessing.get_context("fork").Lock())
    lock.acquire()


def locked_file():
    kept.append(file := open(os.environ["SANDBOX"] + "/starts"))  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_EX)


def helper_process():
    kept.append(subprocess.Popen(["sleep", "600"]))


def working_directory():
    os.chdir("/")


def environment():
    os.environ["TENANT"] = "another"


def standard_output():
    sys.stdout = io.StringIO()


def signal_handler():
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)


def umask():
    os.umask(0)


def socket_timeout():
    socket.setdefaulttimeout(0.001)


DIRTY = [
    connection_in_a_global,
    datagram_socket,
    pipe,
    half_written_file,
    transaction_in_memory,
    thread,
    native_thread,
    event_loop_with_a_task,
    held_lock,
    held_reentrant_lock,
    held_semaphore,
    held_lock_of_processes,
    locked_file,
    helper_process,
    working_directory,
    environment,
    standard_output,
    signal_handler,
    umask,
    socket_timeout,
]


def what_a_tidy_driver_does(driver):
    """All of it ends with the driver, or cannot affect a later call."""
    driver.resources = contextlib.ExitStack()
    driver.on_worker_stop = driver.resources.close
    for end in socket.socketpair():
        driver.resources.enter_context(end)
    driver.resources.enter_context(ThreadPoolExecutor(2)).submit(int).result()
    driver.db = sqlite3.connect(f"{os.environ['SANDBOX']}/shop.db")
    driver.resources.callback(driver.db.close)
    driver.db.execute("BEGIN IMMEDIATE")
    logging.getLogger("shop").addHandler(logging.FileHandler(f"{os.environ['SANDBOX']}/shop.log"))
    kept.append(open(__file__))  # noqa: SIM115
    subprocess.run(["true"], check=True)
    user.set(decimal.Decimal(1) / 3)
    driver.request.on_cancel(int)


def write_many(executor):
    def job(number):
        time.sleep(0.1)
        tools.note("effects", number)

    for number in range(10_000):
        executor.submit(job, number)
