"""FastAPI, in front of `traced`."""

import asyncio
import threading

import fastapi
import sentry_sdk
import structlog
from opentelemetry import trace
from traced import sync

from gsyncinvoke import InvokeTimeout

app = fastapi.FastAPI()


@app.get("/work")
async def work(user: str = ""):
    with (
        trace.get_tracer("web").start_as_current_span(f"request {user}"),
        sentry_sdk.isolation_scope(),
    ):
        if user:
            sentry_sdk.set_user({"id": user})
            sentry_sdk.set_tag("shop", user)
            structlog.contextvars.bind_contextvars(user=user, lock=threading.Lock())
        parent = sentry_sdk.get_traceparent()
        ours = f"{trace.get_current_span().get_span_context().trace_id:#034x}"
        return {"bound": await sync.ainvoke(60).work("hunter2"), "sentry": parent, "trace": ours}


@app.get("/batch")
async def batch():
    async def one(number):
        structlog.contextvars.bind_contextvars(number=number)
        with trace.get_tracer("web").start_as_current_span("member") as span:
            return f"{span.get_span_context().span_id:#018x}", await sync.ainvoke(60).double(number)

    return dict(await asyncio.gather(one(1), one(2)))


@app.get("/call/{action}")
async def call(action: str):
    try:
        await getattr(sync.ainvoke(60), action)(*["hunter2"] * (action == "fail"))
    except (ValueError, InvokeTimeout) as error:
        return type(error).__name__


@app.get("/ping")
async def ping():
    return "pong"
