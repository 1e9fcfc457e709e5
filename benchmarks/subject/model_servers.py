"""The example's model in two workers, behind each server. Each takes {"text": ...} by POST."""

import os
import random
import statistics
import sys
import time

MAX_BATCH = 16
# In seconds. Both peers wait this long to fill a batch.
MAX_WAIT = float(os.environ.get("MAX_WAIT", 0))
SERVER = os.environ["SERVER"]


def embed(texts):
    import weights

    return weights.embed(texts)


if SERVER == "gsyncinvoke":
    from flask import Flask, request

    import gsyncinvoke

    class Embedder(gsyncinvoke.Driver):
        def on_worker_start(self, worker):
            self.batches = []

        @gsyncinvoke.batched(max_size=MAX_BATCH)
        def batched(self, texts):
            self.batches.append(texts)
            return embed(texts)

        def run_again(self):
            """The latest batches' mean size, and the model's CPU time for each text in them."""
            latest, began = self.batches[-60:], time.process_time()
            texts = sum(len(embed(batch)) for batch in latest)
            return texts / len(latest), (time.process_time() - began) / texts

        def unbatched(self, text):
            return embed([text])[0]

    model = gsyncinvoke.SyncInvoker(Embedder, workers=2, preload=True)
    app = Flask(__name__)
    any_vector = [random.gauss(0, 0.05) for _ in range(384)]

    @app.get("/model-alone")
    def model_alone():
        sizes, seconds = zip(*model.broadcast(60).run_again(), strict=True)
        return {"batch size": statistics.mean(sizes), "seconds": statistics.mean(seconds)}

    @app.post("/bare")
    def bare():
        return {"vector": request.json["text"] and any_vector}

    @app.post("/<action>")
    def predict(action):
        return {"vector": getattr(model.invoke(), action)(request.json["text"])}

elif SERVER == "mosec":
    import mosec

    class Worker(mosec.Worker):
        def forward(self, requests):
            return [{"vector": each} for each in embed([one["text"] for one in requests])]

    if __name__ == "__main__":
        server = mosec.Server()
        wait = round(MAX_WAIT * 1000)
        server.append_worker(Worker, num=2, max_batch_size=MAX_BATCH, max_wait_time=wait)
        server.run()

elif SERVER == "litserve":
    import litserve

    class Api(litserve.LitAPI):
        def decode_request(self, request):
            return request["text"]

        def predict(self, texts):
            return embed(texts)

        def encode_response(self, vector):
            return {"vector": vector}

    if __name__ == "__main__":
        api = Api(max_batch_size=MAX_BATCH, batch_timeout=MAX_WAIT)
        server = litserve.LitServer(api, accelerator="cpu", workers_per_device=2, fast_queue=True)
        server.run(
            "127.0.0.1",
            sys.argv[1],
            num_api_servers=1,
            log_level="warning",
            generate_client_file=False,
        )
