"""The site of `web` as a Flask application, to which a test may add views."""

import web
from flask import Flask

app = Flask(__name__)
app.add_url_rule("/<path:path>", "web", lambda path: web.app)
