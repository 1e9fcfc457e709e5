"""An exception reaches its caller as itself, and every error says whether the call may have run."""

import builtins
import contextlib
import http.server
import pickle
import socket
import sys
import threading
import traceback
import urllib.error
import urllib.request

import psycopg2.errors
import pydantic
import pytest
import requests
import tools

from gsyncinvoke import (
    ActionNotFound,
    InvokeError,
    MessageTooLarge,
    PoolBusy,
    RemoteError,
    SerializationError,
)
from gsyncinvoke._protocol import codec, remote_errors


@pytest.fixture
def catch(shared):
    """Runs a function in a worker, and returns what that raises here."""
    sync = shared(workers=1, max_message_size=10**6)

    def run(function):
        try:
            sync.invoke().apply(lambda _: function())
        except Exception as error:
            assert sync.worker_info()[0].restarts == 0
            return error
        raise AssertionError("nothing was raised")

    return run


def raising(make):
    def fail():
        raise make()

    return fail


def functions(error):
    return [frame.name for frame in traceback.extract_tb(error.__traceback__)]


def test_an_exception_arrives_as_itself(catch):
    for make in (
        lambda: ValueError("plain"),
        lambda: tools.TwoArguments(7, "no"),
        lambda: tools.KeywordOnly(code=7),
        lambda: tools.Frozen(7),
        lambda: tools.FrozenWithSlots(7),
        lambda: FileNotFoundError(2, "gone", "a.txt"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: TimeoutError("the vendor's own"),
        lambda: StopIteration(3),
    ):
        expected, error = make(), catch(raising(make))
        assert (type(error), str(error), repr(error)) == (
            type(expected),
            str(expected),
            repr(expected),
        )
        assert vars(error) == vars(expected)
        assert functions(error)[-3:] == ["apply", "<lambda>", "fail"]


def test_a_database_error_keeps_its_read_only_attributes(catch, postgresql):
    def query():
        with contextlib.closing(psycopg2.connect(**arguments)) as connection:
            connection.cursor().execute("SELECT 1 / 0")

    arguments = {"host": str(postgresql.home), "user": "test", "dbname": "postgres"}
    error = catch(query)
    assert (type(error), error.pgcode) == (psycopg2.errors.DivisionByZero, "22012")


def test_an_exception_that_must_not_be_raised_here_has_a_stand_in(catch):
    error = catch(raising(KeyboardInterrupt))
    assert (type(error), str(error), functions(error)[-1]) == (
        RemoteError,
        "KeyboardInterrupt",
        "fail",
    )


def test_causes_arrive_even_in_a_cycle(catch):
    def chained():
        outer, inner = ValueError("outer"), tools.Frozen(7)
        BaseException.__setattr__(inner, "__cause__", outer)
        raise outer from inner

    error = catch(chained)
    assert (repr(error), repr(error.__cause__)) == ("ValueError('outer')", "Frozen(code=7)")


def test_a_part_that_cannot_travel_is_dropped_alone_and_named(catch):
    class Unloadable:
        def __reduce__(self):
            return sys.exit, ()

    def make():
        error = tools.TwoArguments(7, "no")
        error.details = {"user": 3, "locks": [1, threading.Lock()], "odd": Unloadable()}
        return error

    error = catch(raising(make))
    assert (type(error), str(error), error.code) == (tools.TwoArguments, "7: no", 7)
    assert (error.details["user"], error.details["locks"][0]) == (3, 1)
    assert "details['locks'][1] (_thread.lock), details['odd']" in error.__notes__[0]
    with pytest.raises(AttributeError, match=r"_thread\.lock stayed in the worker"):
        error.details["locks"][1].acquire()

    error = catch(raising(lambda: ValueError("cannot use", sys.stderr.buffer)))
    assert (type(error), error.args[0]) == (ValueError, "cannot use")
    assert str(error).startswith("('cannot use', <_io.")

    error = catch(raising(tools.ReadsItsFile))
    assert (isinstance(error, tools.ReadsItsFile), str(error)) == (True, "cannot write in mode wb")


class Provider(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(200 if self.path == "/torn" else 503)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Retry-After", "7")
        self.end_headers()
        self.wfile.write(b"2\r\nab\r\nnot a length\r\n")
        self.close_connection = True


def test_the_errors_of_http_libraries_can_be_caught(catch):
    def direct(url):
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)

    def through_requests(url):
        (session := requests.Session()).trust_env = False
        return session.get(url)

    with http.server.HTTPServer(("127.0.0.1", 0), Provider) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            refused, torn = (
                catch(lambda: direct(url)),
                catch(lambda: through_requests(f"{url}/torn")),
            )
        finally:
            server.shutdown()
    assert (type(refused), refused.code, refused.headers["Retry-After"]) == (
        urllib.error.HTTPError,
        503,
        "7",
    )
    assert "HTTP Error 503: Service Unavailable" in "".join(traceback.format_exception(refused))
    assert type(torn) is requests.exceptions.ChunkedEncodingError
    assert "InvalidChunkLength(got length b'not a length" in str(torn)


def test_a_refused_connection_keeps_its_host(catch):
    def get():
        (session := requests.Session()).trust_env = False
        session.get(f"http://127.0.0.1:{port}")

    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        port = unlistening.getsockname()[1]
        error = catch(get)
    assert type(error) is requests.ConnectionError
    assert str(error).startswith(f"HTTPConnectionPool(host='127.0.0.1', port={port}): Max retries")


def test_a_validation_error_arrives_whatever_its_input_was(catch):
    for make in (lambda: "x", lambda: threading.Lock()):
        error = catch(lambda make=make: pydantic.TypeAdapter(int).validate_python(make()))
        assert (type(error), error.errors()[0]["type"][:4]) == (pydantic.ValidationError, "int_")


def test_a_groups_members_keep_their_tracebacks_and_causes(catch):
    if (group := getattr(builtins, "ExceptionGroup", None)) is None:
        from exceptiongroup import ExceptionGroup as group

    def member(make):
        try:
            raise make() from KeyError("inner")
        except Exception as error:
            return error

    error = catch(
        raising(lambda: group("all", [member(ValueError), group("few", [member(tools.HoldsLock)])]))
    )
    first, (second,) = error.exceptions[0], error.exceptions[1].exceptions
    assert (type(error), error.message, type(first), type(second)) == (
        group,
        "all",
        ValueError,
        tools.HoldsLock,
    )
    for each in (first, second):
        assert (functions(each), repr(each.__cause__)) == (["member"], "KeyError('inner')")


@pytest.mark.parametrize("limit", [5000, 10**6])
@pytest.mark.parametrize("count", [1, 11, 3000])
def test_a_chain_of_large_exceptions_keeps_within_the_limit(limit, count):
    error = None
    for number in range(count):
        error, cause = ValueError(number, "x" * (900_000 if count < 100 else 900)), error
        error.__cause__ = cause
    data, _ = codec.pack(remote_errors.encode(error, limit, may_have_run=True))
    arrived = remote_errors.decode(pickle.loads(data))
    assert len(data) <= limit
    assert (type(arrived), arrived.args[0]) == (ValueError, count - 1)
    if limit == 10**6:
        assert arrived.args == error.args
        assert count == 1 or arrived.__cause__.args[0] == count - 2


@pytest.mark.parametrize(
    ("rebuild", "words"),
    [
        ((int, ("x",)), "must be importable"),
        ((sys.exit, (3,)), "SystemExit: 3"),
        ((bytearray, (2**60,)), "out of memory"),
    ],
)
def test_what_cannot_be_rebuilt_is_an_error(shared, rebuild, words):
    class Fragile:
        def __reduce__(self):
            return rebuild

    sync = shared(workers=1, kill_after=1000)
    pid = sync.worker_info()[0].pid
    with pytest.raises(
        SerializationError, match=f"An argument of the call to 'echo'.*{words}"
    ) as sent:
        sync.invoke().echo(Fragile())
    with pytest.raises(SerializationError, match=f"The result of 'apply'.*{words}") as returned:
        sync.invoke().apply(lambda _: Fragile())
    assert (sent.value.may_have_run, returned.value.may_have_run) == (False, True)
    assert sync.invoke().identity()["pid"] == pid


def test_may_have_run_speaks_of_the_callers_own_call(serve, wide_margin):
    class TimesOutOnArrival:
        def __reduce__(self):
            return tools.time_out, ()

    def inner_pool_is_busy(_):
        raise PoolBusy("another pool")

    def outcome(call, *args):
        with pytest.raises(InvokeError) as caught:
            call(*args)
        return type(caught.value).__name__, caught.value.may_have_run

    proxy = serve(workers=1, max_message_size=5000, kill_after=1000).invoke()
    assert outcome(proxy.missing) == (ActionNotFound.__name__, False)
    assert outcome(proxy.echo, threading.Lock()) == ("SerializationError", False)
    assert outcome(proxy.apply, lambda _: threading.Lock()) == ("SerializationError", True)
    assert outcome(proxy.echo, bytes(6000)) == (MessageTooLarge.__name__, False)
    assert outcome(proxy.apply, lambda _: bytes(6000)) == (MessageTooLarge.__name__, True)
    assert outcome(proxy.apply, inner_pool_is_busy) == ("PoolBusy", True)
    assert outcome(proxy.time_out) == ("InvokeTimeout", True)
    assert outcome(proxy.crash) == ("WorkerLost", True)
    with pytest.raises(TimeoutError, match="'echo' ran past") as caught:
        proxy.echo(TimesOutOnArrival())
    assert caught.value.may_have_run is False
