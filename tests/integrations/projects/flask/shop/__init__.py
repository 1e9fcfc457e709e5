"""A factory application whose pool and queue only the factory imports."""

import os

import tools
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

db = SQLAlchemy()


def create_app(name="dev", **config):
    tools.note("factory", f"{os.getpid()} {name}")
    app = Flask(__name__)
    url = f"sqlite:///{os.environ['SANDBOX']}/{name}.db"
    app.config.update(NAME=name, TESTING=name == "test", SQLALCHEMY_DATABASE_URI=url)
    app.config.update(config)
    db.init_app(app)
    from .views import pages

    app.register_blueprint(pages)
    with app.app_context():
        db.create_all()
    return app
