"""A text embedding service. From this folder:

pip install "../..[model-example]"
hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir minilm
gunicorn -k gevent -c gsyncinvoke.conf app:app
curl 'localhost:8000/similarity?a=Where+is+my+parcel&b=My+order+has+not+arrived'
"""

from drivers import model
from flask import Flask, abort, request
from werkzeug.exceptions import HTTPException

from gsyncinvoke import InvokeError

BUDGET = 5  # seconds
LONGEST_TEXT = 2000  # characters

app = Flask(__name__)


@app.get("/embed")
def embed():
    return {"vector": embed_parameter("text")}


@app.get("/similarity")
def similarity():
    first, second = embed_parameter("a"), embed_parameter("b")
    return {"similarity": sum(x * y for x, y in zip(first, second, strict=True))}


def embed_parameter(name):
    text = request.args.get(name, "").strip()
    # Checked here, so that one bad text cannot fail the others in its batch.
    if not 0 < len(text) <= LONGEST_TEXT:
        abort(400, f"Pass a text of 1 to {LONGEST_TEXT} characters as ?{name}=")
    return model.invoke(BUDGET).embed(text)


@app.errorhandler(HTTPException)
def bad_request(error):
    return {"error": error.description}, error.code


@app.errorhandler(InvokeError)
def model_failed(error):
    app.logger.warning("The model did not answer: %s", error)
    return {"error": "The model is busy or restarting. Try again."}, 503, {"Retry-After": "1"}
