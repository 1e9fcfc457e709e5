"""Views that block their web worker, in Flask and in Django. A comment names each line at fault."""

import ctypes
import json
import os
import re
import sys
import time

import tools

sleep_in_c = ctypes.CDLL(None).usleep
ROWS = [{"id": 1, "score": 0.123456789}] * 1000


def query(size, argument):
    import psycopg2

    secret = "SELECT pg_sleep(0.3)"
    connection = psycopg2.connect(argument)
    connection.cursor().execute(secret)  # query
    connection.close()


def password(size, argument):
    import bcrypt

    salt = bcrypt.gensalt(size.bit_length() + 8)
    bcrypt.hashpw(b"password", salt)  # password


def regex(size, argument):
    pattern, text = re.compile("(a+)+$"), "a" * (size.bit_length() + 18) + "b"
    pattern.match(text)  # regex


def loop(size, argument):
    sum(number % 7 for number in range(size * 200_000))  # loop


def dumps(size, argument):
    rows = ROWS * size * 15
    json.dumps(rows)  # dumps


def pause(size, argument):
    sleep_in_c(size * 1000)  # pause


def sleep_with_the_gil(size, argument):
    ctypes.PyDLL(None).usleep(size * 1000)  # sleep_with_the_gil


def until_told(size, argument):
    while not tools.exists("gate"):
        sleep_in_c(100_000)  # until_told


def hang(size, argument):
    ctypes.PyDLL(None).open(argument.encode(), os.O_RDONLY)  # hang


def many_lines(size, argument):
    for number in range(size):
        exec(compile("sleep_in_c(8000)", f"/generated/{number}.py", "exec"))
        time.sleep(0.001)


def cooperate(size, argument):
    time.sleep(size / 1000)


def wait_for_socket(size, argument):
    import socket

    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(size / 1000)
        try:  # noqa: SIM105
            ours.recv(1)
        except TimeoutError:
            pass


def import_slowly(size, argument):
    __import__(argument)


def stop(size, argument):
    os.kill(os.getpid(), size)
    sleep_in_c(20_000)


def run(name, arguments):
    began = time.monotonic()
    globals()[name](int(arguments.get("size", 1)), arguments.get("argument"))
    return {"pid": os.getpid(), "seconds": time.monotonic() - began}


def make_flask():
    from flask import Flask, request

    app = Flask(__name__)
    app.add_url_rule("/<name>", "run", lambda name: run(name, request.args))
    return app


def make_django():
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.http import JsonResponse
    from django.urls import path

    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
    view = path("<name>", lambda request, name: JsonResponse(run(name, request.GET)))
    sys.modules[__name__].urlpatterns = [view]
    return get_wsgi_application()
