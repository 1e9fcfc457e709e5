import itertools
import time

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from kit import sync

app = FastAPI()


def tokens():
    for _ in itertools.count():
        time.sleep(0.005)
        yield "token\n"


@app.get("/def")
def in_a_thread():
    return StreamingResponse(sync.offload(tokens, timeout=1000)())


@app.get("/async")
async def in_the_loop():
    return StreamingResponse(sync.aoffload(tokens, timeout=1000)())
