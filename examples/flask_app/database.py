"""The shop's SQLite database, created and filled on first use."""

import contextlib
import os
import sqlite3
from dataclasses import dataclass

USERS = 5000
FIRST_NAMES = ["Ada", "Bo", "Chen", "Dara", "Emil", "Farah", "Goro", "Hana", "Ivo", "June"]

SCHEMA = [
    """CREATE TABLE IF NOT EXISTS users (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL, email TEXT, days_away INTEGER NOT NULL)""",
    "CREATE TABLE IF NOT EXISTS coupons (user_id INTEGER NOT NULL, coupon INTEGER NOT NULL)",
]


@dataclass
class User:
    id: int
    name: str
    email: str | None


def connect() -> sqlite3.Connection:
    db = sqlite3.connect(os.environ.get("USERS_DB", "users.db"), timeout=30)
    # With a write-ahead log, the campaign's writes do not hold up a look-up. The file keeps this
    # mode, so a worker that finds another one setting it can go on.
    with contextlib.suppress(sqlite3.OperationalError):
        db.execute("PRAGMA journal_mode = WAL")
    db.execute("PRAGMA synchronous = NORMAL")
    # Several workers start at once. The write lock lets one of them do the filling.
    with db:
        db.execute("BEGIN IMMEDIATE")
        for statement in SCHEMA:
            db.execute(statement)
        if db.execute("SELECT 1 FROM users").fetchone() is None:
            db.executemany(
                "INSERT INTO users VALUES (?, ?, ?, ?)", map(_made_up, range(1, USERS + 1))
            )
    return db


def _made_up(user_id: int) -> tuple[int, str, str | None, int]:
    name = f"{FIRST_NAMES[user_id % len(FIRST_NAMES)]} {user_id}"
    email = None if user_id % 250 == 0 else f"user{user_id}@example.com"
    return user_id, name, email, user_id % 90
