import work
from gunicorn.dirty import DirtyApp


class Work(DirtyApp):
    def __call__(self, action, *args):
        return getattr(work, action)(*args)
