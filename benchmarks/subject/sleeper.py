"""A pool that runs one statement, on the database that $QUEUE names."""

import json
import os

import sqlalchemy as sa

from gsyncinvoke import Driver, SyncInvoker


class Sleeper(Driver):
    def on_worker_start(self, worker):
        self.engine = sa.create_engine(json.loads(os.environ["QUEUE"])["url"])

    def run(self, sql):
        with self.engine.connect() as connection:
            connection.execute(sa.text(sql))


sync = SyncInvoker(Sleeper, workers=1, integrations=["sqlalchemy"])
