import asyncio
import functools
import json
import os

import asyncpg
import psycopg
import uvloop
from marks import mark
from pgqueuer import PgQueuer
from pgqueuer.db import AsyncpgDriver, SyncPsycopgDriver
from pgqueuer.queries import Queries, SyncQueries

url = json.loads(os.environ["QUEUE"])["url"].replace("+psycopg2", "")


async def main():
    queue = PgQueuer(AsyncpgDriver(await asyncpg.connect(url)))

    @queue.entrypoint("do")
    async def do(job):
        mark(int(job.payload))

    await queue.run()


def install():
    async def run():
        await Queries(AsyncpgDriver(connection := await asyncpg.connect(url))).install()
        await connection.close()

    asyncio.run(run())


@functools.cache
def connection():
    return psycopg.connect(url, autocommit=True)


@functools.cache
def _queries():
    return SyncQueries(SyncPsycopgDriver(connection()))


def submit(item):
    return _queries().enqueue("do", b"%d" % item)[0]


def is_done(job_id):
    return not connection().execute("SELECT 1 FROM pgqueuer WHERE id = %s", [job_id]).fetchone()


def is_empty():
    return not connection().execute("SELECT 1 FROM pgqueuer LIMIT 1").fetchone()


if __name__ == "__main__":
    uvloop.run(main())
