import json
import sys

import pytest
from harness import lines, wait_until
from manual import write_code


@pytest.fixture
def read(sandbox, copy):
    copy("apps/traced.py")
    copy("apps/traced_web.py")
    return lambda name: [json.loads(line) for line in lines(sandbox.path / name)]


@pytest.fixture
def server(sandbox, read):
    sandbox.write(
        "pools.py", "import gsyncinvoke as g\ng.attach(globals(), 'traced', run_tasks=False)"
    )
    return sandbox.gunicorn(
        "-k", "uvicorn_worker.UvicornWorker", app="traced_web:app", config="pools.py"
    )


def named(spans, name):
    return [span for span in spans if span["name"].startswith(name)]


def test_one_trace_runs_from_a_fastapi_request_to_its_sql(sandbox, server, read, gate, background):
    held = background(server.get, "/call/hold")
    gate.wait_for()
    waiting = background(server.get, "/work", user="ada")
    sandbox.wait_for_waiting(1)
    assert server.get("/ping").json == "pong"
    gate.open()
    first, second = waiting.result().json, server.get("/work").json
    assert held.result().status == 200
    assert server.get("/call/fail").json == "ValueError"
    assert first["bound"]["user"] == "ada"
    assert "lock object" in first["bound"]["lock"]
    assert second["bound"] == {}
    members = server.get("/batch").json
    assert list(members.values()) == [[2, {}], [4, {}]]
    # Nothing is sent before the processes stop.
    assert read("spans") == read("sentry-event") == []
    server.stop()

    spans = read("spans")
    call, sql, (hold,) = (
        named(spans, "Traced.work")[0],
        named(spans, "SELECT")[0],
        named(spans, "Traced.hold"),
    )
    assert call["parent_id"] is not None
    assert sql["parent_id"] == call["context"]["span_id"]
    assert sql["context"]["trace_id"] == call["context"]["trace_id"] == first["trace"]
    assert call["start_time"] < hold["end_time"] < call["events"][0]["timestamp"]
    assert call["attributes"]["gsyncinvoke.wait_seconds"] > 0
    assert call["attributes"]["gsyncinvoke.run_seconds"] > 0
    (failed,) = named(spans, "Traced.fail")
    assert failed["status"]["status_code"] == "ERROR"
    assert failed["attributes"]["error.type"] == "ValueError"
    assert failed["context"]["trace_id"] != first["trace"]
    assert "hunter2" not in json.dumps(spans)
    (batch,) = named(spans, "Traced.double")
    assert batch["parent_id"] is None
    assert {link["context"]["span_id"] for link in batch["links"]} == set(members)

    with_user, without = read("sentry-event")
    assert (with_user["user"], with_user["tags"]) == ({"id": "ada"}, {"shop": "ada"})
    assert with_user["contexts"]["trace"]["trace_id"] == first["sentry"].split("-")[0]
    assert with_user["transaction"] == "Traced.work"
    assert not any([without.get("user"), without.get("tags"), without["breadcrumbs"]["values"]])
    sent = json.dumps(read("sentry-span") + read("sentry-transaction"))
    assert "Traced.work" in sent
    assert "hunter2" not in sent


def test_a_worker_that_is_replaced_after_a_timeout_sends_what_it_has(server, read):
    assert server.get("/call/time_out").json == "InvokeTimeout"
    (span,) = wait_until(lambda: named(read("spans"), "Traced.time_out"))
    assert span["attributes"]["error.type"] == "InvokeTimeout"
    assert wait_until(lambda: read("sentry-event"))[0]["message"] == "last words"
    server.stop()


def test_a_task_has_spans_and_its_faults_reach_sentry(sandbox, read):
    assert sandbox.cli("tasks", "-A", "traced", "submit", "Count").returncode == 0
    sandbox.cli("tasks", "-A", "traced", "run", "1")
    spans = named(read("spans"), "Count")
    errors = [span["attributes"].get("error.type") for span in spans]
    assert errors == [None, "ZeroDivisionError", None, "ItemFailed"]
    assert len({span["context"]["trace_id"] for span in spans}) == 4
    (event,) = read("sentry-event")
    assert event["exception"]["values"][0]["type"] == "ZeroDivisionError"


def test_the_manuals_script_has_one_trace(sandbox):
    write_code(sandbox, "docs/reference/observability.rst")
    result = sandbox.run(sys.executable, "main.py")
    assert result.returncode == 0, result.stderr
    traces = dict(line.split()[1:] for line in result.stdout.splitlines() if line[:5] == "span ")
    assert traces["request"] == traces["Billing.charge"]
    assert "request_id='a1b2'" in result.stdout
