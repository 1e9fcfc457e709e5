"""Every contender's job notes the time of some items, so that nobody need poll its database."""

import os
import time

EVERY = 100


def mark(item):
    if item % EVERY == 0 and (path := os.environ.get("MARKS")):
        with open(path, "a") as file:
            file.write(f"{time.monotonic()}\n")
