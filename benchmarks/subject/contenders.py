"""Each builder returns call(action, *args), and is run in a gevent web worker."""

import multiprocessing

import work


def gsyncinvoke(_):
    from pool import sync

    return lambda action, *args: getattr(sync.invoke(), action)(*args)


def dirty(_):
    from gunicorn.dirty import get_dirty_client

    return lambda action, *args: get_dirty_client().execute("dirty:Work", action, *args)


def process_pool(processes):
    from concurrent.futures import ProcessPoolExecutor

    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    return lambda action, *args: pool.submit(getattr(work, action), *args).result(15)


def pebble(processes):
    from pebble import ProcessPool

    pool = ProcessPool(processes, context=multiprocessing.get_context("spawn"))
    return lambda action, *args: pool.schedule(getattr(work, action), args, timeout=15).result()


def gipc(processes):
    import gipc
    from gevent.queue import Queue

    idle = Queue()
    for _ in range(processes):
        ours, theirs = gipc.pipe(duplex=True)
        gipc.start_process(work.serve_pipe, (theirs,), daemon=True)
        idle.put(ours)

    def call(action, *args):
        pipe = idle.get()
        try:
            pipe.put((action, args))
            return pipe.get()
        finally:
            idle.put(pipe)

    return call


def threads(processes):
    from gevent.threadpool import ThreadPool

    pool = ThreadPool(processes)
    return lambda action, *args: pool.apply(getattr(work, action), args)


def no_offload(_):
    return lambda action, *args: getattr(work, action)(*args)
