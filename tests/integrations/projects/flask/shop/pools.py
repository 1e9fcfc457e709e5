import os

import flask

from gsyncinvoke import Driver, SyncInvoker
from gsyncinvoke.tasks import Task, TaskQueue

from . import db
from .models import Row


def add():
    db.session.add(Row())
    db.session.commit()


class Rows(Driver):
    def on_worker_start(self, worker):
        self.started_in = flask.current_app.config["NAME"]

    def add(self):
        add()

    def describe(self):
        had, flask.g.mark = "mark" in flask.g, True
        name = flask.current_app.config["NAME"]
        return [name, self.started_in, had, flask.has_request_context()]


sync = SyncInvoker(Rows, workers=1, integrations=["flask", "sqlalchemy"])
tasks = TaskQueue(os.environ.get("TASKS", "sqlite:///tasks.db"), integrations=["flask"])


@tasks.register(threads=2)
class Add(Task):
    def on_worker_start(self, worker):
        assert flask.current_app

    def items(self):
        return range(2 + Row.query.count())

    def do(self, item):
        add()
