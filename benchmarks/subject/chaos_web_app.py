"""A web application that submits and reads jobs. $QUEUE has the queue's settings."""

import json
import os
from urllib.parse import parse_qsl

import gevent

from gsyncinvoke.tasks import TaskQueue

tasks = TaskQueue(**json.loads(os.environ["QUEUE"]))


@tasks.job
def note(token, padding=""):
    pass


def submit(token, size="0"):
    job_id = note.using(key=token).submit(token, "x" * int(size))
    return [job_id, tasks.get(job_id).params["token"]]


def submit_in_thread(token):
    return gevent.get_hub().threadpool.apply(submit, (token,))


def read(token):
    tasks.stats()
    return [len(tasks.search(limit=1)), token]


def give_up(token):
    gevent.with_timeout(0.001, submit, token, timeout_value=None)
    return [None, token]


def app(environ, start_response):
    action = globals()[environ["PATH_INFO"][1:]]
    answer = action(**dict(parse_qsl(environ["QUERY_STRING"])))
    start_response("200 OK", [])
    return [json.dumps(answer).encode()]
