"""These tests run the real model in real workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from app import app
from drivers import model

import gsyncinvoke


@pytest.fixture(scope="module", autouse=True)
def pool():
    with gsyncinvoke.serving("drivers", "weights"):
        yield


def get(path, **query):
    return app.test_client().get(path, query_string=query)


def test_similar_meanings_score_higher():
    close, far = (
        get("/similarity", a="Where is my parcel?", b=other).json["similarity"]
        for other in ("My package has not arrived", "The soup needs more salt")
    )
    assert close > 0.5 > 0.2 > far


def test_a_text_has_the_same_vector_in_any_batch():
    texts = [f"{'very ' * number}late 包裹" for number in range(40)]
    alone = [model.invoke().embed(text) for text in texts]
    with ThreadPoolExecutor(len(texts)) as threads:
        together = list(threads.map(model.invoke().embed, texts))
    for expected, vector in zip(alone, together, strict=True):
        assert vector == pytest.approx(expected, abs=1e-4)


def test_the_longest_text_fits_the_model():
    assert len(get("/embed", text="a " * 1000).json["vector"]) == 384


@pytest.mark.parametrize("query", [{}, {"text": " "}, {"text": "a" * 2001}])
def test_a_bad_text_is_refused(query):
    reply = get("/embed", **query)
    assert reply.status_code == 400
    assert "?text=" in reply.json["error"]
