"""Quick items and jobs. The first that is in the middle of a group does what $STRIKE names."""

import contextlib
import json
import os
import signal
import sys
import time

import psutil
import tools

from gsyncinvoke.tasks import Task, TaskQueue, current_job
from gsyncinvoke.tasks._worker import board, drivers

tasks = TaskQueue(**json.loads(os.environ["QUEUE"]))


def kill_the_runner(_):
    titles = "gsyncinvoke: job runner", "gsyncinvoke: task"
    for each in psutil.process_iter(["cmdline", "environ"]):
        is_ours = (each.info["environ"] or {}).get("SANDBOX") == os.environ["SANDBOX"]
        if is_ours and " ".join(each.info["cmdline"]).startswith(titles):
            each.kill()
    time.sleep(1000)


def die_before_the_next_starts(_):
    def die_when_marked(self, position, until):
        self._cells[board._POSITION] = position
        board._wake(self.to_runner)
        while self.awaits_mark() and board.await_byte(self._to_worker, 1):
            pass
        os.kill(os.getpid(), signal.SIGKILL)

    board.Board.begin = die_when_marked


def nothing(_):
    pass


def fail(_):
    raise ValueError("bad item")


def catch_the_timeout(_):
    with contextlib.suppress(BaseException):
        tools.time_out()


def fork(_):
    """The child returns from the job too."""
    if pid := os.fork():
        os.waitpid(pid, 0)


def wait(_):
    tools.wait_at("gate")


def cancel_the_next(following):
    tasks.cancel(following)


def pause_the_next(following):
    tasks.pause(following)


def run(task_id, item):
    tools.note("done", f"{task_id} {item}")
    frame = sys._getframe()
    while frame.f_code is not drivers.ItemDriver.run.__code__:
        frame = frame.f_back
    group, position = frame.f_locals["new"], frame.f_locals["chosen"]
    if 2 <= position < len(group) - 2 and not tools.exists("struck"):
        tools.note("struck", item)
        globals()[os.environ["STRIKE"]](group[position + 1][0] if current_job() else task_id)


@tasks.job
def note(item):
    run(0, item)
    return f"{item}\n=" if item % 2 else None


@tasks.register
class Note(Task):
    def items(self):
        return range(self.params["n"])

    def do(self, item):
        run(self.id, item)


@tasks.register(idempotent=True)
class Growing(Task):
    """Groups double in length, so all the large items would come in the tenth."""

    def items(self):
        return [*range(511), *["x" * 1_000_000] * 70]

    def do(self, item):
        pass
