"""The log: its format, and what happens when it takes no more."""

import json
import logging
import os
import socket
import sys

import pytest
from harness import Server, wait_until

FORMATTERS = {
    "a class in the configuration": """
class Json(logging.Formatter):
    def format(self, record):
        where = {"logger": record.name, "pid": record.process}
        stamp = datetime.datetime.now().isoformat()
        level = record.levelname.lower()
        return json.dumps({"at": stamp, "level": level, "text": record.getMessage(), "of": where})
formatter = {"()": Json}
""",
    "a format string": """
formatter = {"format": '{"at": "%(asctime)s", "level": "%(levelname)s", "text": "%(message)s", '
                       '"of": {"logger": "%(name)s", "pid": %(process)d}}'}
""",
}
CONFIGURATION = """
import datetime, gsyncinvoke, json, logging
{formatter}
logconfig_dict = {{
    "formatters": {{"json": formatter}},
    "handlers": {{"out": {{"formatter": "json", **{handler}}}}},
    "root": {{"handlers": []}},
    "loggers": {{"gunicorn.error": {{"level": "INFO", "handlers": ["out"]}}}},
}}
gsyncinvoke.attach(globals())
"""
TO_FILE = {"class": "logging.FileHandler", "filename": "json.log"}
TO_STDOUT = {"class": "logging.StreamHandler", "stream": "ext://sys.stdout"}


@pytest.mark.parametrize(
    ("formatter", "handler"), [*zip(FORMATTERS, (TO_FILE, TO_STDOUT), strict=True)]
)
def test_a_json_log_stays_json(sandbox, formatter, handler):
    sandbox.write("conf.py", CONFIGURATION.format(formatter=FORMATTERS[formatter], handler=handler))
    gunicorn = ("sh", "-c", 'exec gunicorn "$@" >>json.log', "sh", "-c", "conf.py")
    server = Server(sandbox, lambda fd: (*gunicorn, "-b", f"fd://{fd}", "web:app"))
    server.value("speak", '100% "é"\x1b')
    server.call("crash")
    wait_until(lambda: "SIGSEGV" in (sandbox.path / "json.log").read_text())
    server.stop()
    written = (sandbox.path / "json.log").read_text().splitlines()
    records = [json.loads(line) for line in written if not line.startswith("printed")]
    assert {tuple(record) for record in records} == {("at", "level", "text", "of")}
    (spoken,) = [record for record in records if record["of"]["logger"] == "shop"]
    (crash,) = [record for record in records if "SIGSEGV" in record["text"]]
    assert spoken["text"] == 'logged 100% "é"\x1b'
    assert (crash["level"].lower(), crash["of"]["logger"]) == ("error", "gsyncinvoke")
    assert "in segfault" in crash["text"]
    assert spoken["of"]["pid"] != crash["of"]["pid"]
    assert spoken["at"] <= crash["at"]


SCRIPT = """
import logging, os, sys, gsyncinvoke, kit, tools
os.dup2(int(sys.argv[1]), 2)
def say(count, text):
    kit.sync.invoke().apply(lambda _: [logging.error(text) for _ in range(count)])
with gsyncinvoke.serving("kit"):
    say(1000, "x" * 1000)
    try:
        kit.sync.invoke().crash()
    except gsyncinvoke.WorkerLost:
        say(10, "x" * 10000)
    tools.wait_at("gate")
    say(1, "again")
"""


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_log_that_nobody_reads_drops_and_counts_records(sandbox, gate, kind):
    ours, theirs = os.pipe() if kind == "pipe" else map(socket.socket.detach, socket.socketpair())
    env = {"POOL": '{"workers": 1}'}
    process = sandbox.start(sys.executable, "-c", SCRIPT, theirs, pass_fds=[theirs], env=env)
    gate.wait_for()
    status = ("status", "--temp-dir", sandbox.temp)
    (pool,) = json.loads(sandbox.cli(*status, "--json").stdout)["pools"]
    assert "log records, because" in sandbox.cli(*status).stdout
    assert os.get_blocking(theirs)
    os.close(theirs)
    os.set_blocking(ours, False)
    kept = os.read(ours, 2**20).decode()
    # The supervisor has three records to write: two starts and the crash.
    whole = kept.count("x" * 1000 + "\n") + kept.count("gsyncinvoke: Pool")
    assert whole + pool["dropped_log_records"] == 1010 + 3
    gate.open()
    assert process.wait() == 0
    later = os.read(ours, 2**20).decode().splitlines()
    os.close(ours)
    assert "10 log records were dropped" in later[-2]
    assert later[-1].endswith("root: again")


LOGGING = """
import logging, gsyncinvoke, urllib3, vendored
sync = gsyncinvoke.SyncInvoker(workers=1)
logging.getLogger("quiet").setLevel(logging.WARNING)
@sync.offload
def work():
    for name in (__name__, f"{__name__}.part", "any name", "email", "quiet.part"):
        logging.getLogger(name).info("INFO of %s", name)
        logging.getLogger(name).debug("DEBUG of %s", name)
    logging.info("INFO of root")
    library = logging.getLogger("urllib3.poolmanager")
    library.info("?api_key=secret")
    library.warning("WARNING of the library")
    source = 'import logging; logging.getLogger("unrelated").info("?api_key=secret")'
    exec(compile(source, urllib3.__file__, "exec"), {})
    vendored.fetch()
    levels = library.getEffectiveLevel(), library.isEnabledFor(logging.INFO)
    logging.getLogger().setLevel(logging.ERROR)
    logging.info("INFO after the application chose a level")
    return levels
"""


@pytest.mark.quick
def test_only_the_applications_own_code_logs_at_the_servers_level(sandbox, serve, capfd):
    sandbox.write("speaking.py", LOGGING)
    # As `pip install --target .` leaves it.
    fetch = "import logging\ndef fetch(): logging.getLogger(__name__).info('?api_key=secret')"
    sandbox.write("vendored/__init__.py", fetch)
    sandbox.write("a_library-1.0.dist-info/RECORD", "vendored/__init__.py,,")
    serve("speaking")
    assert sys.modules["speaking"].work() == (logging.WARNING, False)
    records = [line.partition("] ")[2] for line in capfd.readouterr().err.splitlines()]
    names = ("speaking", "speaking.part", "any name", "email", "root")
    assert [each.partition(": ")[2] for each in records if "gsyncinvoke" not in each] == [
        *(f"INFO of {name}" for name in names),
        "WARNING of the library",
    ]
