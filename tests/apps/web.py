"""The site that most tests serve. It is plain WSGI, because Flask would double a server's start."""

import json
import os
from urllib.parse import parse_qsl

import tools
from kit import sync

import gsyncinvoke


def ping():
    return {"pid": os.getpid()}


def call(action, args, timeout):
    method = getattr(sync.invoke(float(timeout)), action)
    try:
        return {"value": method(*json.loads(args)), "web": os.getpid()}
    except gsyncinvoke.Error as error:
        return {"error": type(error).__name__, "message": str(error)}


def twice(gate):
    return [sync.invoke().hold(gate, 1), sync.invoke().sleep(1, 2)]


def unaided(gate):
    tools.block_in_c(gate)
    return {}


def metrics():
    from prometheus_client import CollectorRegistry, generate_latest

    from gsyncinvoke.metrics import PoolCollector

    registry = CollectorRegistry()
    registry.register(PoolCollector(sync))
    return {"pid": os.getpid(), "text": generate_latest(registry).decode()}


VIEWS = {view.__name__: view for view in (ping, call, twice, unaided, metrics)}


def app(environ, start_response):
    name, *rest = environ["PATH_INFO"].removeprefix("/").split("/")
    if name in VIEWS:
        status, value = "200 OK", VIEWS[name](*rest, **dict(parse_qsl(environ["QUERY_STRING"])))
    else:
        status, value = "404 Not Found", None
    body = json.dumps(value).encode()
    headers = [("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
    start_response(status, headers)
    return [body]


def create_app():
    return app
