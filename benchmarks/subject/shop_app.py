"""One Flask view. Each builder returns its own way to run query(kind, user_id)."""

import os
import queue
import random
import threading

import shop
from flask import Flask


def gsyncinvoke():
    return lambda kind, user_id: shop.sync.invoke().query(kind, user_id)


def blocking():
    """A query stops the whole web worker, so it has no use for a second connection."""
    connection = shop.connect()
    return lambda kind, user_id: shop.query(connection, kind, user_id)


def _one_for_each_thread(local):
    def query(kind, user_id):
        if not hasattr(local, "connection"):
            local.connection = shop.connect()
        return shop.query(local.connection, kind, user_id)

    return query


def threads():
    from gevent.monkey import get_original
    from gevent.threadpool import ThreadPool

    query = _one_for_each_thread(get_original("threading", "local")())
    pool = ThreadPool(shop.CONNECTIONS)
    return lambda *arguments: pool.apply(query, arguments)


def gthread():
    return _one_for_each_thread(threading.local())


def _from_a_pool(connect, run):
    idle = queue.Queue()
    for _ in range(shop.CONNECTIONS):
        idle.put(connect())

    def query(kind, user_id):
        connection = idle.get()
        try:
            return run(connection, kind, user_id)
        finally:
            idle.put(connection)

    return query


def psycogreen():
    from psycogreen.gevent import patch_psycopg

    patch_psycopg()
    return _from_a_pool(shop.connect, shop.query)


def gipc():
    """A bare pipe to each process, with no deadline: the least that a call to a process costs."""
    from gipc import pipe, start_process

    def serve(end):
        connection = shop.connect()
        while True:
            end.put(shop.query(connection, *end.get()))

    def connect():
        ours, theirs = pipe(duplex=True)
        start_process(serve, (theirs,), daemon=True)
        return ours

    def run(end, *arguments):
        end.put(arguments)
        return end.get()

    return _from_a_pool(connect, run)


def dirty():
    """get_dirty_client() would give all greenlets one client, which makes one call at a time."""
    from gunicorn.dirty.client import DirtyClient, get_dirty_socket_path

    return _from_a_pool(
        lambda: DirtyClient(get_dirty_socket_path()),
        lambda client, *arguments: client.execute("shop_dirty:Shop", *arguments),
    )


app = Flask(__name__)
run_query = globals()[os.environ["CONTENDER"]]()


@app.get("/<kind>")
def show_user(kind):
    return run_query(kind, random.randint(1, int(os.environ["USERS"])))
