import contextlib
import json
import os
from http.client import HTTPConnection

from gsyncinvoke.tasks import SlowDown, Task, TaskQueue

tasks = TaskQueue(**json.loads(os.environ["QUEUE"]))


@tasks.register(threads=25, rate=100, retries=5)
class Campaign(Task):
    def items(self):
        return range(*self.params["mails"])

    def do(self, item):
        with contextlib.closing(HTTPConnection("127.0.0.1", self.params["port"], 10)) as provider:
            provider.request("POST", f"/{item}")
            reply = provider.getresponse()
        if reply.status == 429:
            raise SlowDown(float(reply.headers["Retry-After"]))
        if reply.status != 200:
            raise ConnectionError(f"the provider answered {reply.status}")
