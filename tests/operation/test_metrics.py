"""What PoolCollector reports."""

import os
import re
import sys

import pytest
from harness import Server, need, wait_until
from manual import write_code
from prometheus_client import CollectorRegistry
from prometheus_client.openmetrics.exposition import generate_latest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

import gsyncinvoke.metrics
from gsyncinvoke._caller.invoker import client_of
from gsyncinvoke._protocol.counters import Counters
from gsyncinvoke.metrics import PoolCollector


def test_metrics_are_the_same_from_every_web_worker(sandbox, background):
    server = sandbox.gunicorn("-w", "2", pool={"kill_after": 1000})
    assert [server.value("echo", n) for n in range(2)] == [0, 1]
    assert server.get("/call/echo", args="[]", timeout=30).status == 500
    assert server.call("time_out")["error"] == "InvokeTimeout"
    assert server.call("crash")["error"] == "WorkerLost"
    wait_until(lambda: sum(worker["restarts"] for worker in sandbox.workers("idle")) == 1)
    sandbox.wait_for_workers("idle", 2)
    texts = {}

    def both_are_scraped():
        for reply in [background(server.get, "/metrics") for _ in range(8)]:
            texts[reply.result().json["pid"]] = reply.result().json["text"]
        return len(texts) == 2

    wait_until(both_are_scraped)
    (text,) = set(texts.values())
    for line in (
        'calls_total{outcome="ok",pool="Kit"} 2.0',
        'calls_total{outcome="error",pool="Kit"} 1.0',
        'calls_total{outcome="timeout",pool="Kit"} 1.0',
        'calls_total{outcome="lost",pool="Kit"} 1.0',
        'run_seconds_count{pool="Kit"} 4.0',
        'wait_seconds_count{pool="Kit"} 4.0',
        'busy_workers{pool="Kit"} 0.0',
        'waiting_callers{pool="Kit"} 0.0',
        'restarts_total{pool="Kit"} 1.0',
        'wanted_workers{pool="Kit"} 2.0',
        'action_calls_total{action="echo",outcome="ok",pool="Kit"} 2.0',
        'action_calls_total{action="echo",outcome="error",pool="Kit"} 1.0',
        'action_calls_total{action="time_out",outcome="timeout",pool="Kit"} 1.0',
        'action_calls_total{action="crash",outcome="error",pool="Kit"} 1.0',
    ):
        assert f"gsyncinvoke_{line}" in text


def reader(sync):
    (registry := CollectorRegistry()).register(PoolCollector(sync))
    return lambda name, **labels: registry.get_sample_value(
        f"gsyncinvoke_{name}", {"pool": "Kit", **labels}
    )


def test_a_calls_time_counts_as_run_time(serve):
    read = reader(sync := serve())
    sync.invoke().sleep(0.3)
    assert read("action_run_seconds_total", action="sleep") == read("run_seconds_sum") >= 0.3
    assert (read("run_seconds_bucket", le="0.25"), read("run_seconds_count")) == (0, 1)


def test_histograms_add_up_over_buckets_and_workers(serve):
    read = reader(sync := serve())
    for row, waited, ran in ((0, 0, 0.25), (1, 0.5, 0.375), (1, 2, 100)):
        Counters(client_of(sync).table, row).record_times(waited, ran)
    bounds = ("0.1", "0.25", "0.5", "50.0", "+Inf")
    assert [read("wait_seconds_bucket", le=bound) for bound in bounds] == [1, 1, 2, 3, 3]
    assert [read("run_seconds_bucket", le=bound) for bound in bounds] == [0, 1, 2, 2, 3]
    assert (read("wait_seconds_sum"), read("run_seconds_sum")) == (2.5, 100.625)


def test_the_public_names():
    assert gsyncinvoke.metrics.__all__ == ["PoolCollector", "TaskCollector"]


def test_one_name_can_be_asked_for(serve):
    (registry := CollectorRegistry()).register(PoolCollector(sync := serve()))
    sync.invoke().echo(1)
    (family,) = registry.restricted_registry(["gsyncinvoke_calls_total"]).collect()
    assert sum(sample.value for sample in family.samples) == 1


def test_a_registry_takes_a_collector_for_each_pool():
    def pools(source):
        families = text_string_to_metric_families(generate_latest(source).decode())
        (up,) = [family for family in families if family.name == "gsyncinvoke_up"]
        return sorted(sample.labels["pool"] for sample in up.samples)

    registry, other = CollectorRegistry(), CollectorRegistry()
    a, b = (gsyncinvoke.SyncInvoker(name=name) for name in "ab")
    first, second = PoolCollector(a), PoolCollector(b)
    for collector in (first, second, both := PoolCollector(a, b)):
        registry.register(collector)
    other.register(second)
    assert pools(registry) == pools(registry.restricted_registry(["gsyncinvoke_up"])) == ["a", "b"]
    assert pools(other) == pools(second) == ["b"]
    for collector in (first, both):
        registry.unregister(collector)
    assert pools(registry) == ["b"]


def test_no_counter_falls_at_any_step_of_a_calls_end(serve):
    def read(frame, event, argument):
        """Runs before each line of the writer."""
        (family,) = registry.restricted_registry(["gsyncinvoke_action_calls_total"]).collect()
        readings.append([sample.value for sample in family.samples])
        return read

    (registry := CollectorRegistry()).register(PoolCollector(sync := serve(workers=1)))
    counters, readings = Counters(client_of(sync).table, 0), []
    counters.begin_call(b"act")
    counters.end_call("ok", 0)
    sys.settrace(read)
    try:
        for outcome in ("error", "timeout", "lost", "ok"):
            counters.end_call(outcome, 0)
    finally:
        sys.settrace(None)
    assert (readings[0], readings[-1]) == ([1, 0, 0], [2, 2, 1])
    assert all(list(series) == sorted(series) for series in zip(*readings, strict=True))


def test_the_manuals_registration_works_in_multiprocess_mode(sandbox):
    write_code(sandbox, "docs/reference/calls.rst")
    write_code(sandbox, "docs/reference/running.rst")
    write_code(sandbox, "docs/reference/metrics.rst")
    command = ("gunicorn", "monitoring:metrics_app", "-b")
    env = {"PROMETHEUS_MULTIPROC_DIR": str(sandbox.temp)}
    server = Server(sandbox, lambda fd: (*command, f"fd://{fd}"), env=env)
    assert b"gsyncinvoke_calls_total{" in server.get("/").body
    chosen = server.get("/", **{"name[]": "gsyncinvoke_up"}).body.decode().splitlines()
    (sample,) = [line for line in chosen if not line.startswith("#")]
    assert re.fullmatch(r'gsyncinvoke_up{pool="\w+"} 1.0', sample)


def test_actions_past_the_cap_are_counted_together(serve):
    read = reader(sync := serve(workers=1))
    for number in range(70):
        with pytest.raises(gsyncinvoke.ActionNotFound):
            getattr(sync.invoke(), f'a"{number}')()
    names = ('a"62', 'a"63', "<other>")
    counts = [read("action_calls_total", action=name, outcome="error") for name in names]
    assert counts == [1, None, 7]


def test_records_that_a_full_disk_drops_are_counted(sandbox):
    need(os.path.exists("/dev/full"), "needs /dev/full")
    server = sandbox.gunicorn("--error-logfile", "/dev/full", "--log-level", "error")
    for _ in range(2):
        server.call("crash")
    line = 'gsyncinvoke_dropped_log_records_total{pool="Kit"} 2.0'
    wait_until(lambda: line in server.get("/metrics").json["text"])
