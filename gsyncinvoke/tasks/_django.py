"""A queue in one of Django's databases: ``django://`` or ``django://alias``."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.db.models.signals import post_migrate

from .._core.errors import ConfigError, quote
from .._core.late_imports import import_lock
from .._integrations import django_project, django_tests
from ._access import Access, Purpose
from ._config import QueueConfig
from ._model import TaskNotFound

if TYPE_CHECKING:
    from ._store.store import Store

T = TypeVar("T")


class DjangoAccess(Access):
    """Inside a transaction of Django's, all work but `wait` is a part of that transaction."""

    def __init__(self, config: QueueConfig, check: Callable[[], None]) -> None:
        super().__init__(config, check)
        self._alias = config.url.partition("://")[2].strip("/") or DEFAULT_DB_ALIAS
        # By the database's name, which the test runner changes.
        self._urls: dict[object, str] = {}
        django_project.has_task_modules = True
        post_migrate.connect(self._empty_for_next_test)

    def config(self) -> QueueConfig:
        wrapper = self._wrapper()
        django_project.import_task_modules()
        if django_tests.is_test_run():
            # A test or worker that must not reach the database is refused here, as the ORM is.
            wrapper.cursor().close()
        if (name := wrapper.settings_dict["NAME"]) not in self._urls:
            with import_lock:
                from ._store.django import url_of
            self._urls[name] = url_of(wrapper).render_as_string(hide_password=False)
        return replace(self._config, url=self._urls[name], given_url=self._config.url)

    def run(self, purpose: Purpose, work: "Callable[[Store], T]") -> T:
        wrapper = self._wrapper()
        if _is_in_memory(wrapper):
            is_open = _is_in_transaction(wrapper)
            with contextlib.nullcontext() if is_open else transaction.atomic(self._alias):
                return self._run_within(wrapper, purpose, work)
        with self._closing_in_tests():
            if not _is_in_transaction(wrapper):
                return super().run(purpose, work)
            if purpose != "wait":
                return self._run_within(wrapper, purpose, work)
            try:
                return super().run(purpose, work)
            except TaskNotFound as error:
                raise TaskNotFound(
                    f"{error} If this transaction has submitted it, it cannot start before the "
                    "commit. Call wait() after transaction.atomic has ended."
                ) from None

    def submit(self, row: dict[str, Any], connection: Any = None) -> int:
        wrapper = self._wrapper()
        if _is_in_memory(wrapper):
            return self.run("write", lambda store: store.submit(row))
        if connection is None and _is_in_transaction(wrapper):
            connection = wrapper
        with self._closing_in_tests():
            return super().submit(row, connection)

    def _wrapper(self) -> Any:
        if self._alias not in connections:
            raise ConfigError(
                f"The TaskQueue's URL names the database {quote(self._alias)}, and DATABASES has "
                f"only {', '.join(connections)}. Write django:// or django://ALIAS."
            )
        return connections[self._alias]

    def _run_within(self, wrapper: Any, purpose: Purpose, work: "Callable[[Store], T]") -> T:
        config = self.config()
        with import_lock:
            from ._store.django import BorrowedDatabase, BorrowedStore, borrowing
        namespace = None
        if wrapper.vendor != "sqlite":
            # On a connection of ours, because MySQL would commit Django's to create a table.
            if not (ours := self._open().shared.database).is_current:
                ours.run(lambda _: None)
            namespace = ours.namespace
        with borrowing(wrapper) as connection:
            database = BorrowedDatabase(config, connection, namespace)
            database.prepare(will_write=purpose == "write")
            return work(BorrowedStore(database, is_test_run=django_tests.is_test_run()))

    @contextlib.contextmanager
    def _closing_in_tests(self) -> Iterator[None]:
        """Django cannot drop a test database while we have a connection to it."""
        try:
            yield
        finally:
            if django_tests.is_test_run():
                self.close()

    def _empty_for_next_test(self, app_config: Any, using: str, **_: object) -> None:
        """Django sends this for each application after it has made or emptied a test database."""
        first = next(each for each in apps.get_app_configs() if each.models_module)
        if using == self._alias and app_config is first and django_tests.is_test_run():
            from ._db.schema import metadata, versions

            deletes = [each.delete() for each in metadata.sorted_tables if each is not versions]
            self.run("write", lambda s: s.database.write(lambda c: [*map(c.execute, deletes)]))


def find_in_task_modules(name: str) -> None:
    """For a submit by name, in a process that has not imported them yet."""
    django_project.import_task_modules()


def _is_in_transaction(wrapper: Any) -> bool:
    return bool(wrapper.in_atomic_block or (wrapper.connection and not wrapper.autocommit))


def _is_in_memory(wrapper: Any) -> bool:
    """As the test database is by default. Only Django's own connection can reach it."""
    return bool(wrapper.vendor == "sqlite" and wrapper.is_in_memory_db())
