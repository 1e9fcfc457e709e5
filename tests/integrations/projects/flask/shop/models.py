from . import db


class Row(db.Model):
    id = db.Column(db.Integer, primary_key=True)
