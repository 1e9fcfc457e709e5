import shop
from gunicorn.dirty import DirtyApp


class Shop(DirtyApp):
    def init(self):
        self.connection = shop.connect()

    def __call__(self, kind, user_id):
        return shop.query(self.connection, kind, user_id)
