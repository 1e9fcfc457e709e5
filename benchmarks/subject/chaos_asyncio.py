"""A script outside the server: its asyncio tasks call until its standard input closes."""

import asyncio
import itertools
import json
import os
import random
import sys
from collections import Counter

from echo import sync

import gsyncinvoke

BUDGET = 5.0

chance = random.Random(os.environ["SEED"])
numbers = itertools.count()
outcomes = Counter()


async def echo(token):
    if chance.random() < 0.2:
        return await sync.ainvoke(BUDGET).echo_each(token)
    return (await sync.ainvoke(BUDGET).echo(token, "", 0))[0]


async def loop(stop):
    while not stop.done():
        token, is_cancelled = f"asyncio{next(numbers):x}", chance.random() < 0.01
        try:
            reply = await asyncio.wait_for(echo(token), 0.0003 if is_cancelled else BUDGET + 5)
            outcomes["asyncio: right" if reply == token else "wrong"] += 1
        except gsyncinvoke.InvokeError as error:
            outcomes[f"asyncio: {type(error).__name__}"] += 1
            await asyncio.sleep(0.01)
        except asyncio.TimeoutError:
            outcomes["asyncio: cancelled" if is_cancelled else "unanswered"] += 1


async def main():
    stop = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
    await asyncio.gather(*(loop(stop) for _ in range(4)))


with gsyncinvoke.connect(temp_dir="."):
    asyncio.run(main())
with open("asyncio-outcomes", "w") as file:
    json.dump(outcomes, file)
