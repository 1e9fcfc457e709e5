"""The two queries, and gsyncinvoke's pool for them."""

import os

import psycopg2

from gsyncinvoke import Driver, SyncInvoker

CONNECTIONS = 10
QUERIES = {
    "look-up": "SELECT id, name, email FROM users WHERE id = %s",
    "5ms": "SELECT id, name, email FROM users, pg_sleep(0.005) WHERE id = %s",
}


def connect():
    connection = psycopg2.connect(os.environ["SHOP_DATABASE"])
    connection.autocommit = True
    return connection


def query(connection, kind, user_id):
    with connection.cursor() as cursor:
        cursor.execute(QUERIES[kind], (user_id,))
        return dict(zip(("id", "name", "email"), cursor.fetchone(), strict=True))


class Shop(Driver):
    def on_worker_start(self, worker):
        self.connection = connect()

    def query(self, kind, user_id):
        return query(self.connection, kind, user_id)


sync = SyncInvoker(Shop, workers=CONNECTIONS)
