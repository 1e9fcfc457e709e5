"""A mock mail provider with a real one's habits: it is slow, limits its rate, and sometimes fails.

It sends nothing. It notes each mail in the table `mails`, which all of its clients share.
"""

import contextlib
import os
import random
import sqlite3
import time

SECONDS_A_MAIL = 0.2
MAILS_A_SECOND = 110
FAILING_SHARE = 0.01


def post(email: str, text: str) -> int:
    """Returns an HTTP status. Only 200 means that the mail was taken."""
    status = 503 if random.random() < FAILING_SHARE else _take(email, text)
    time.sleep(SECONDS_A_MAIL)
    return status


def _take(email: str, text: str) -> int:
    path = os.environ.get("MAILS_DB", "mails.db")
    with contextlib.closing(sqlite3.connect(path, timeout=30)) as db, db:
        db.execute("PRAGMA synchronous = OFF")
        db.execute("BEGIN IMMEDIATE")
        db.execute("CREATE TABLE IF NOT EXISTS mails (email TEXT, text TEXT, at REAL)")
        db.execute("CREATE INDEX IF NOT EXISTS mails_at ON mails (at)")
        now = time.time()
        query = "SELECT count(*) FROM mails WHERE at BETWEEN ? AND ?"
        if db.execute(query, (now - 1, now)).fetchone()[0] >= MAILS_A_SECOND:
            return 429
        db.execute("INSERT INTO mails VALUES (?, ?, ?)", (email, text, now))
    return 200
