import ctypes
import os

import work

import gsyncinvoke
from gsyncinvoke import Driver, SyncInvoker


class Work(Driver):
    plus = staticmethod(work.plus)
    echo = staticmethod(work.echo)
    nap = staticmethod(work.nap)

    @gsyncinvoke.batched(max_size=32)
    def plus_each(self, pairs):
        return [work.plus(*pair) for pair in pairs]

    def hold_the_gil(self):
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)

    def export(self, megabytes):
        import sqlite3

        query = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT ?) "
        cursor = sqlite3.connect(":memory:").execute(
            f"{query} SELECT zeroblob(1024) FROM n", [megabytes * 1024]
        )
        while rows := cursor.fetchmany(256):
            yield b"".join(blob for (blob,) in rows)


sync = SyncInvoker(Work, workers=int(os.environ["PROCESSES"]))
