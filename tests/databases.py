"""Private PostgreSQL and MariaDB servers, on sockets in a temporary folder.

If $MYSQLD names MySQL's server program, it takes the place of MariaDB.
"""

import contextlib
import glob
import os
import pwd
import selectors
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest
import sqlalchemy as sa
from harness import need, wait_until

REMEDY = (
    "needs a database server: apt-get install postgresql pgbouncer mariadb-server libmariadb-dev"
)


def _program(name, *patterns):
    places = [os.environ["PATH"], *(d for pattern in patterns for d in sorted(glob.glob(pattern)))]
    return need(shutil.which(name, path=":".join(places)), REMEDY)


class DatabaseServer:
    """Neither server runs as root, so root hands the folder to nobody."""

    def __init__(self, top="/tmp"):
        self.home = Path(tempfile.mkdtemp(prefix="db", dir=top))
        self._user = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.home, nobody.pw_uid, nobody.pw_gid)
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid}
        self._count = 0

    def _spawn(self, *command):
        env = {"PATH": os.environ["PATH"]}
        with (self.home / "log").open("ab") as log:
            return subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self.home, env=env, **self._user
            )

    def _initialise(self, *command):
        assert self._spawn(*command).wait() == 0, (self.home / "log").read_text()

    def start(self):
        self._process = self._spawn(*self.command)
        wait_until(self._answers, "the database server")

    def stop(self):
        self._process.send_signal(self.stop_signal)
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, (self.home / "log").read_text()
        try:
            return execute(self.url(self.first_database), "SELECT 1")
        except sa.exc.OperationalError:
            return False

    def new_database(self, options=""):
        self._count += 1
        execute(self.url(self.first_database), f"CREATE DATABASE test{self._count} {options}")
        return self.url(f"test{self._count}")

    def remove(self):
        self.stop()
        shutil.rmtree(self.home)


class PostgreSQL(DatabaseServer):
    first_database = "postgres"
    stop_signal = signal.SIGINT

    def __init__(self):
        folder = Path(_program("initdb", "/usr/lib/postgresql/*/bin")).parent
        super().__init__()
        self._initialise(
            folder / "initdb", "-D", "data", "-U", "test", "-E", "UTF8", "-A", "trust", "-N"
        )
        self.command = (folder / "postgres", "-D", "data", "-k", self.home, "-h", "", "-F")
        self.socket = f"{self.home}/.s.PGSQL.5432"
        self.start()

    def url(self, database):
        return f"postgresql+psycopg2://test@/{database}?host={self.home}"


class PgBouncer(DatabaseServer):
    """In transaction mode, with fewer server connections than it has clients."""

    first_database = "postgres"
    stop_signal = signal.SIGQUIT

    def __init__(self, server):
        program = _program("pgbouncer", "/usr/sbin")
        super().__init__()
        (self.home / "settings").write_text(
            f"[databases]\n* = host={server.home} user=test\n[pgbouncer]\nauth_type = any\n"
            f"unix_socket_dir = {self.home}\nlisten_port = 5432\npool_mode = transaction\n"
            "default_pool_size = 3\nserver_round_robin = 1\n"
        )
        self.command = (program, "settings")
        self.start()

    def url(self, database):
        return f"postgresql+psycopg://test@/{database}?host={self.home}"


class MariaDB(DatabaseServer):
    first_database = "mysql"
    stop_signal = signal.SIGTERM

    def __init__(self, top="/tmp"):
        mysql = os.environ.get("MYSQLD")
        server = mysql or _program("mariadbd", "/usr/sbin")
        need(find_spec("MySQLdb"), f"{REMEDY}, then pip install mysqlclient")
        super().__init__(top)
        common = (
            "--no-defaults",
            f"--datadir={self.home}/data",
            f"--tmpdir={self.home}",
        )
        if mysql:
            common += ("--innodb-redo-log-capacity=8M", "--loose-mysqlx=OFF", "--skip-log-bin")
            self._initialise(mysql, *common, "--initialize-insecure")
        else:
            common += ("--innodb-log-file-size=8M",)
            self._initialise(
                _program("mariadb-install-db"), *common, "--auth-root-authentication-method=normal"
            )
        self.socket = f"{self.home}/socket"
        self.command = (
            server,
            *common,
            f"--socket={self.socket}",
            "--skip-networking",
            "--innodb-flush-log-at-trx-commit=2",
        )
        self.start()

    def url(self, database):
        return f"mysql+mysqldb://root@/{database}?unix_socket={self.socket}"


class Proxy:
    """From a port to a server's socket. `go_silent` drops all data on the present connections."""

    def __init__(self, path, host="127.0.0.1"):
        self._path, self._peers, self._silent = path, {}, set()
        self._listener = socket.create_server((host, 0))
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._is_open = True
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def url(self, url, driver):
        host, port = self._listener.getsockname()
        return str(sa.make_url(url).set(drivername=driver, host=host, port=port, query={}))

    def go_silent(self):
        self._silent = set(self._peers)

    def close(self):
        self._is_open = False
        self._thread.join()
        for each in (*self._peers, self._listener, self._selector):
            each.close()

    def _serve(self):
        while self._is_open:
            for key, _ in self._selector.select(0.05):
                if key.fileobj is self._listener:
                    self._accept()
                elif key.fileobj in self._peers:
                    self._forward(key.fileobj)

    def _accept(self):
        client, server = self._listener.accept()[0], socket.socket(socket.AF_UNIX)
        self._peers.update({client: server, server: client})
        for end in (client, server):
            self._selector.register(end, selectors.EVENT_READ)
        with contextlib.suppress(OSError):
            server.connect(self._path)

    def _forward(self, source):
        with contextlib.suppress(OSError):
            if data := source.recv(2**16):
                if source not in self._silent:
                    self._peers[source].sendall(data)
                return
        for end in (self._peers[source], source):
            self._selector.unregister(end)
            del self._peers[end]
            end.close()


def make_engine(url, **options):
    return sa.create_engine(url, poolclass=sa.NullPool, **options)


# For the present test's database. Tests poll it, and a new connection costs a server up to 8 ms.
_kept = {}


def execute(url, statement, **parameters):
    engine = _kept.get(url) or make_engine(url, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        result = connection.execute(sa.text(statement), parameters)
        return result.all() if result.returns_rows else None


@pytest.fixture(scope="session")
def postgresql():
    yield (server := PostgreSQL())
    server.remove()


@pytest.fixture(scope="session")
def mariadb():
    # It syncs each table and index that it creates, which takes three times as long on a disk.
    has_memory = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 2**32
    yield (server := MariaDB("/dev/shm" if has_memory else "/tmp"))
    server.remove()


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def database(request):
    """The server, or None for SQLite."""
    return None if request.param == "sqlite" else request.getfixturevalue(request.param)


@pytest.fixture
def url(database, sandbox):
    if database is None:
        yield f"sqlite:///{sandbox.path}/tasks.db"
        return
    url = database.new_database()
    _kept[url] = sa.create_engine(url, isolation_level="AUTOCOMMIT", pool_pre_ping=True)
    yield url
    _kept.pop(url).dispose()
