"""Connections to a database, and all waiting for it. The statements are in `_db`."""
