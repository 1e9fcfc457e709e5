from flask import Flask

from gsyncinvoke import SyncInvoker

app = Flask(__name__)
# Without the report, a server needs a pool.
unused = SyncInvoker(workers=1)


@app.get("/")
def hello():
    return [1]
