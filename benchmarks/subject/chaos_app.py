"""A web worker that makes every kind of call, with unique tokens, while it serves a request."""

import itertools
import os
import random
import sqlite3
import tempfile
from collections import Counter
from time import monotonic

import gevent
from echo import bank, sync
from flask import Flask

from gsyncinvoke import InvokeError, InvokeTimeout, PoolUnavailable, WorkerLost

BUDGET = 5.0
SHORT_BUDGET = 0.02
BURST = 0.25

app = Flask(__name__)
name = os.urandom(5).hex()
numbers = itertools.count()
chance = random.Random(f"{os.environ['SEED']} {name}")


class Refused(Exception):
    """Leaves a session's block half-way."""


@app.get("/burst")
def burst():
    outcomes, end = Counter(), monotonic() + BURST

    def loop():
        while monotonic() < end:
            (kind,) = chance.choices(list(KINDS), list(KINDS.values()))
            outcomes[outcome_of(kind)] += 1

    gevent.joinall([gevent.spawn(loop) for _ in range(4)], raise_error=True)
    return outcomes


def outcome_of(kind):
    is_cancelled = chance.random() < (0.1 if kind in (transfer, call_with_files) else 0.005)
    # Far past the promised margin: this catches a caller that nothing would ever wake.
    limit = gevent.Timeout(chance.uniform(0, 0.003) if is_cancelled else BUDGET + 5)
    try:
        with limit:
            return f"{kind.__name__}: right" if kind(f"{name}{next(numbers):x}") else "wrong"
    except gevent.Timeout:
        return f"{kind.__name__}: cancelled" if is_cancelled else "unanswered"
    except (InvokeTimeout, PoolUnavailable, WorkerLost, Refused, sqlite3.OperationalError) as error:
        return f"{kind.__name__}: {type(error).__name__}"


def note(path, text):
    with open(path, "a") as file:
        file.write(f"{text}\n")


def call(token):
    padding = token * (5000 if chance.random() < 0.01 else 1)
    return sync.invoke(BUDGET).echo(token, padding, 0) == (token, padding)


def call_across_its_deadline(token):
    return sync.invoke(SHORT_BUDGET).echo(token, "", chance.uniform(0.01, 0.03)) == (token, "")


def call_that_overruns(_):
    def sleep():
        gevent.sleep(SHORT_BUDGET)
        note("late-sleeps", monotonic() - deadline)

    # The first call of a process has its imports to do.
    sync.worker_info()
    deadline = monotonic() + SHORT_BUDGET
    gevent.spawn(sleep)
    try:
        sync.invoke(SHORT_BUDGET).overrun(0.15)
    except InvokeTimeout:
        note("late-calls", monotonic() - deadline)
        raise


def call_with_files(token):
    budget, seconds = (BUDGET, 0)
    if chance.random() < 0.05:
        budget, seconds = SHORT_BUDGET, chance.uniform(0.01, 0.03)
    with tempfile.TemporaryFile(dir="files") as upload:
        upload.write(token.encode())
        upload.seek(0)
        with sync.invoke(budget).copy(upload, seconds) as download:
            download.seek(0)
            return download.read() == upload.read() == token.encode()


def batched_call(token):
    return sync.invoke(BUDGET).echo_each(token) == token


def broadcast(token):
    replies = sync.broadcast(BUDGET).echo_here(token)
    return replies == [reply for n in range(4) if (reply := f"{token}@{n}") in replies] != []


def transfer(token):
    dice, may_have_committed = chance.random(), False
    try:
        with bank.session(SHORT_BUDGET if dice < 0.1 else BUDGET) as db:
            db.add(token, -10)
            if dice < 0.1:
                db.run_for_ever()
            elif dice < 0.2:
                raise Refused
            db.add(token, 10)
            may_have_committed = True
            try:
                db.commit()
            except InvokeError as error:
                may_have_committed = error.may_have_run
                raise
    finally:
        if not may_have_committed:
            note("failed-transfers", token)
    note("done-transfers", token)
    return True


KINDS = {
    call: 8000,
    batched_call: 2000,
    call_with_files: 200,
    transfer: 40,
    broadcast: 20,
    call_across_its_deadline: 5,
    call_that_overruns: 4,
}
