"""A pool whose settings are in $POOL, as JSON."""

import json
import os
import time

from gsyncinvoke import Driver, SyncInvoker


class Scaling(Driver):
    def embed(self, text):
        import weights

        return weights.embed([text])[0]

    def nap(self, seconds):
        time.sleep(seconds)
        return os.getpid()


sync = SyncInvoker(Scaling, **json.loads(os.environ["POOL"]))
