"""What every contender runs."""

import time


def plus(a, b):
    return a + b


def echo(value):
    return value


def nap(seconds):
    began = time.monotonic()
    time.sleep(seconds)
    return time.monotonic() - began


def serve_pipe(pipe):
    while True:
        action, args = pipe.get()
        pipe.put(globals()[action](*args))
