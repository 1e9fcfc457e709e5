"""A web worker that echoes unique tokens for as long as it serves a request."""

import itertools
import os
import random
from collections import Counter
from time import monotonic

import gevent
from echo import sync
from flask import Flask

from gsyncinvoke import InvokeTimeout, PoolUnavailable, WorkerLost

BUDGET = 5.0
BURST = 0.25

app = Flask(__name__)
name = os.urandom(5).hex()
numbers = itertools.count()
chance = random.Random(os.environ["SEED"])


@app.get("/burst")
def burst():
    outcomes, end = Counter(), monotonic() + BURST

    def loop():
        while monotonic() < end:
            outcomes[one_call()] += 1

    gevent.joinall([gevent.spawn(loop) for _ in range(4)], raise_error=True)
    return outcomes


def one_call():
    token, dice = f"{name}{next(numbers):x}", chance.random()
    padding = token * (5000 if dice < 0.01 else 1)
    budget, seconds = (0.02, chance.uniform(0.01, 0.03)) if dice > 0.9995 else (BUDGET, 0)
    is_cancelled = chance.random() < 0.005
    # Far past the promised margin: this catches a caller that nothing would ever wake.
    limit = gevent.Timeout(chance.uniform(0, 0.002) if is_cancelled else budget + 5)
    try:
        with limit:
            reply = sync.invoke(budget).echo(token, padding, seconds)
    except gevent.Timeout:
        return "cancelled" if is_cancelled else "unanswered"
    except (InvokeTimeout, PoolUnavailable, WorkerLost) as error:
        return type(error).__name__ + ("" if budget == BUDGET else ", short budget")
    return "right" if reply == (token, padding) else "wrong"
