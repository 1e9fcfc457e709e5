"""A pool with batched methods, whose driver a function makes. An input may be a function to run."""

import itertools
import json
import os

import numpy
import tools
from kit import Kit

from gsyncinvoke import SyncInvoker, batched


class Model(Kit):
    def _run(self, inputs):
        tools.note("batches", len(inputs))
        return [each() if callable(each) else each for each in inputs]

    @batched(max_size=4)
    def each(self, inputs):
        return self._run(inputs)

    @batched(max_size=3, max_wait=10_000)
    def patient(self, inputs):
        return self._run(inputs)

    @batched(max_size=4)
    def double(self, rows):
        return numpy.stack(rows) * 2

    @batched(max_size=4)
    def drop_one(self, inputs):
        return inputs[1:]

    @batched(max_size=4)
    def endless(self, inputs):
        return itertools.cycle(inputs)


settings = {"name": "Model", "workers": 1, **json.loads(os.environ.get("POOL", "{}"))}
sync = SyncInvoker(lambda: Model(), **settings)
