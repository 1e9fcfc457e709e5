"""Making Django projects for the tests."""

import sqlalchemy as sa


def django_database(url):
    """The entry of DATABASES for one of the tests' URLs."""
    url = sa.make_url(url)
    return {
        "ENGINE": f"django.db.backends.{url.get_backend_name().replace('sqlite', 'sqlite3')}",
        "NAME": url.database,
        "USER": url.username or "",
        "HOST": url.query.get("host") or url.query.get("unix_socket") or "",
    }
