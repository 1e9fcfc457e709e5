import importlib

import pytest

from gsyncinvoke import ConfigError, SyncInvoker, _integrations


@pytest.mark.parametrize(
    ("name", "package", "too_old", "oldest"),
    [
        ("flask", "Flask", "2.1.3", "2.2"),
        ("django", "Django", "4.1.13", "4.2"),
        ("sqlalchemy", "SQLAlchemy", "1.4.9", "1.4.24"),
        ("opentelemetry", "opentelemetry-api", "1.9.1", "1.12"),
        ("sentry", "sentry-sdk", "2.9.0", "2.12"),
        ("structlog", "structlog", "21.1.0", "21.2"),
    ],
)
def test_a_library_that_is_too_old_is_refused_by_name(
    tmp_path, monkeypatch, name, package, too_old, oldest
):
    # First, because a library may read its own metadata when it is imported.
    importlib.import_module(f"{_integrations.__name__}.{name}")
    (record := tmp_path / f"{package.replace('-', '_')}-0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_integrations, "in_use", set())
    (record / "METADATA").write_text(f"Name: {package}\nVersion: {too_old}\n")
    with pytest.raises(ConfigError, match=f"needs {package} {oldest} or later.* {too_old}. Run"):
        SyncInvoker(name=name, integrations=[name])
    (record / "METADATA").write_text(f"Name: {package}\nVersion: {oldest}\n")
    SyncInvoker(name=name, integrations=[name])
