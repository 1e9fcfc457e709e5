import flask

from .pools import sync

pages = flask.Blueprint("pages", __name__)


@pages.get("/ping")
def describe():
    flask.g.mark = True
    return sync.invoke(60).describe()
