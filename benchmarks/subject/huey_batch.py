import json
import os

from huey import SqliteHuey
from marks import mark

# The same durability as ours: write-ahead log, and a sync at each commit.
path = json.loads(os.environ["QUEUE"])["url"].removeprefix("sqlite:///")
huey = SqliteHuey(filename=path, fsync=True, timeout=60)


@huey.task()
def do(item):
    """huey stores a result only if it is not None, and without one cannot say that a job ended."""
    mark(item)
    return True if item < 0 else None


submit = do


def is_done(result):
    return result.get()


def is_empty():
    return not huey.pending(limit=1)
