"""3,000 mails through a mock that takes 200 ms, allows 100 a second and sometimes fails."""

import contextlib
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic

import psutil
from servers import family
from task_servers import chosen_databases, database_server, dispatcher, imported, wait_for_task

MAILS = 3000
RATE = 100
BURST = 10
# Besides the 429 for each mail over the rate.
RANDOM_REPLIES = {503: 0.01, 429: 0.002, 200: 0.988}


class Provider(ThreadingHTTPServer):
    """Counts its rate with a token bucket, and notes when it takes each mail."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.taken, self.over_the_rate = [], 0
        self._chance, self._lock = random.Random(1), threading.Lock()
        self._tokens, self._counted = BURST, monotonic()

    def take(self, mail):
        with self._lock:
            now = monotonic()
            self._tokens = min(BURST, self._tokens + (now - self._counted) * RATE)
            self._counted = now
            if self._tokens < 1:
                self.over_the_rate += 1
                return 429
            self._tokens -= 1
            (status,) = self._chance.choices(list(RANDOM_REPLIES), list(RANDOM_REPLIES.values()))
            if status == 200:
                self.taken.append((now, mail))
            return status


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status = self.server.take(int(self.path[1:]))
        time.sleep(0.2)
        self.send_response_only(status)
        self.send_header("Retry-After", str(BURST / RATE))
        self.end_headers()


def _send(url, hosts):
    """As many tasks as dispatchers, each with its part of the mails. Returns the figures."""
    with contextlib.ExitStack() as stack:
        provider = stack.enter_context(Provider())
        threading.Thread(target=provider.serve_forever).start()
        stack.callback(provider.shutdown)
        # With one process each, the dispatchers cannot both leave the tasks to one of them.
        tasks = stack.enter_context(imported("campaign_batch", url=url, processes=1)).tasks
        pids = [stack.enter_context(dispatcher("campaign_batch")).pid for _ in range(hosts)]
        sizes = []

        def measure():
            with contextlib.suppress(psutil.Error):
                processes = [each for pid in pids for each in (psutil.Process(pid), *family(pid))]
                sizes.append(sum(each.memory_full_info().pss for each in processes))

        parts = [
            {"port": provider.server_port, "mails": [first, MAILS, hosts]} for first in range(hosts)
        ]
        for task_id in [tasks.submit("Campaign", part) for part in parts]:
            wait_for_task(tasks, task_id, 1, measure)
    times, mails = zip(*provider.taken, strict=True)
    assert sorted(mails) == list(range(MAILS)), "a mail was lost or sent twice"
    return {
        "mails/s": MAILS / (times[-1] - times[0]),
        "mails refused for the rate": provider.over_the_rate,
        "MB of all our processes (PSS)": max(sizes) / 1e6,
    }


def campaign(results):
    """One round: each run takes half a minute."""
    for database in chosen_databases():
        with database_server(database) as server:
            for hosts, name in ((1, database), (2, f"{database}, two tasks")):
                for measure, value in _send(server.new_database(), hosts).items():
                    results.add(f"The campaign, {measure}", name, value)
