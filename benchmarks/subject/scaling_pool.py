"""A pool whose settings are in $POOL, as JSON."""

import json
import os
import time

from gsyncinvoke import Driver, SyncInvoker


class Scaling(Driver):
    def embed(self, text):
        import minilm

        return minilm.embed(text)

    def nap(self, seconds):
        time.sleep(seconds)
        return os.getpid()


sync = SyncInvoker(Scaling, **json.loads(os.environ["POOL"]))
