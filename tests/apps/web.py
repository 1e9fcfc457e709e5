import json
import os

import tools
from flask import Flask, request
from kit import sync

import gsyncinvoke

app = Flask(__name__)


@app.get("/ping")
def ping():
    return {"pid": os.getpid()}


@app.get("/call/<action>")
def call(action):
    method = getattr(sync.invoke(float(request.args["timeout"])), action)
    try:
        return {"value": method(*json.loads(request.args["args"])), "web": os.getpid()}
    except gsyncinvoke.Error as error:
        return {"error": type(error).__name__, "message": str(error)}


@app.get("/twice")
def twice():
    return [sync.invoke().hold(request.args["gate"], 1), sync.invoke().sleep(1, 2)]


@app.get("/unaided")
def unaided():
    tools.block_in_c(request.args["gate"])
    return {}


@app.get("/metrics")
def metrics():
    from prometheus_client import CollectorRegistry, generate_latest

    from gsyncinvoke.metrics import PoolCollector

    registry = CollectorRegistry()
    registry.register(PoolCollector(sync))
    return {"pid": os.getpid(), "text": generate_latest(registry).decode()}


def create_app():
    return app
