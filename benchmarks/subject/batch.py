from gsyncinvoke.tasks import Task, TaskQueue

tasks = TaskQueue("sqlite:///tasks.db")


@tasks.register
class Once(Task):
    concurrency = 2

    def items(self):
        return range(self.params["items"])

    def do(self, item):
        pass


@tasks.register
class Idempotent(Once):
    idempotent = True
