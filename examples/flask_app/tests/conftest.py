import pytest
from app import app
from drivers import sync

from gsyncinvoke.testing import inline


@pytest.fixture(autouse=True)
def fresh_database(tmp_path, monkeypatch):
    monkeypatch.setenv("USERS_DB", str(tmp_path / "users.db"))


@pytest.fixture
def users():
    """The Users pool, run in this process: mocks and breakpoints work."""
    with inline(sync):
        yield sync.invoke()


@pytest.fixture
def client():
    return app.test_client()
