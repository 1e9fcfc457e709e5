import os

import gsyncinvoke
from gsyncinvoke import Driver, SyncInvoker


class Embedder(Driver):
    def on_worker_start(self, worker):
        # Not at the top, because the web workers import this module too.
        import weights

        self.weights = weights

    @gsyncinvoke.batched(max_size=16)
    def embed(self, texts: list[str]) -> list[list[float]]:
        return self.weights.embed(texts)


model = SyncInvoker(Embedder, workers=1, max_workers=min(os.cpu_count() or 1, 8), preload=True)
