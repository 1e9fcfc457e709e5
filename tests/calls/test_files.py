"""Open files as arguments and results."""
# ruff: noqa: SIM115

import contextlib
import gzip
import io
import os
import signal
import socket
import sys
import tempfile

import pytest
import tools
from django.conf import settings as django_settings
from django.core.files import File
from django.core.files.uploadedfile import InMemoryUploadedFile, TemporaryUploadedFile
from harness import freeze, wait_until
from manual import write_code
from starlette.datastructures import UploadFile
from werkzeug.datastructures import FileStorage

from gsyncinvoke import InvokeTimeout, MessageTooLarge, SerializationError, WorkerLost
from gsyncinvoke._caller.invoker import client_of
from gsyncinvoke._protocol import codec, slots
from gsyncinvoke._protocol.files import MAX_FILES

LIMIT = 200_000


@pytest.fixture
def sync(shared_or_inline, monkeypatch):
    monkeypatch.setenv("POOL", f'{{"max_message_size": {LIMIT}}}')
    return shared_or_inline("batching", max_message_size=LIMIT, kill_after=1000)


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda file: stack.enter_context(contextlib.closing(file))


def filled(file, data):
    file.write(data)
    file.seek(3)
    return file


def temporary(data):
    return filled(tempfile.TemporaryFile(), data)


def holders(file, *pids):
    """How many descriptors of that file those processes have."""
    found = os.fstat(file.fileno())
    count = 0
    for pid in pids:
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                count += os.path.samestat(found, os.stat(f"/proc/{pid}/fd/{fd}"))
    return count


def django_upload(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(django_settings), "FILE_UPLOAD_TEMP_DIR", None)
        patch.setitem(vars(django_settings), "_wrapped", django_settings)
        return filled(TemporaryUploadedFile("é.png", "image/png", len(data), None), data)


def spooled(data):
    return filled(tempfile.SpooledTemporaryFile(1000), data)


def on_disk(data, **options):
    with open(path := f"{os.environ['SANDBOX']}/photo.png", "wb") as file:
        file.write(data)
    (file := open(path, "rb", **options)).read(3)
    return file


KINDS = {
    "open": on_disk,
    "unbuffered": lambda data: on_disk(data, buffering=0),
    "temporary": temporary,
    "named": lambda data: filled(tempfile.NamedTemporaryFile(), data),
    "spooled": spooled,
    "spooled in memory": lambda data: filled(tempfile.SpooledTemporaryFile(), data),
    "starlette": lambda data: UploadFile(spooled(data)).file,
    "werkzeug": lambda data: FileStorage(spooled(data), "é.png", "photo", "image/png"),
    "werkzeug in memory": lambda data: FileStorage(filled(io.BytesIO(), data), "é.png"),
    "django": lambda data: File(on_disk(data), "é.png"),
    "django upload": django_upload,
    "django in memory": lambda data: InMemoryUploadedFile(
        filled(io.BytesIO(), data), "photo", "é.png", "image/png", len(data), None
    ),
}


@pytest.mark.parametrize("size", [100, 2 * LIMIT])
def test_each_kind_comes_back_in_its_wrapper_and_at_its_position(sync, closing, size):
    def describe(file):
        names = [getattr(file, name, None) for name in ("name", "filename", "content_type")]
        return type(file), [each for each in names if isinstance(each, str)], file.tell()

    data = os.urandom(size)
    for kind, make in KINDS.items():
        sent = closing(make(data))
        back = closing(sync.invoke().echo({"files": [sent]})["files"][0])
        assert (describe(back), back.read()) == (describe(sent), data[3:]), kind
        assert sync.invoke().apply(lambda _, file=sent: file.read()[-9:]) == data[-9:], kind
        back.seek(0)
        assert (sent.read(2), back.read(2)) == (data[3:5], data[:2]), kind


def test_a_text_file_is_a_stringio_if_it_fits_and_else_a_file(sync, closing):
    def text(make, size, **options):
        return closing(filled(make("w+", encoding="latin-1", **options), "é\r\n" * size))

    assert type(sync.invoke().echo(text(tempfile.TemporaryFile, 10))) is io.StringIO
    for sent in (
        text(tempfile.TemporaryFile, LIMIT),
        text(tempfile.TemporaryFile, LIMIT, newline=""),
        text(tempfile.NamedTemporaryFile, 10, newline=""),
    ):
        back = closing(sync.invoke().echo(sent))
        assert (type(back), back.read()) == (type(sent), sent.read())
    both = [text(tempfile.TemporaryFile, LIMIT // 4) for _ in range(2)]
    assert [closing(each).read() for each in sync.invoke().echo(both)] == [both[0].read()] * 2


def text_on_disk(data):
    with open(path := f"{os.environ['SANDBOX']}/rows.csv", "wb") as file:
        file.write(data)
    return open(path, encoding="utf-8")


@pytest.mark.parametrize("rows", [1, LIMIT])
@pytest.mark.parametrize("header", ["id\n", "id\r\n", "номер\n"])
def test_a_text_file_goes_on_after_the_line_that_was_read(sync, closing, header, rows):
    sent = closing(text_on_disk((header + "123\n" * rows).encode()))
    sent.readline()
    assert closing(sync.invoke().echo(sent)).read() == sent.read() == "123\n" * rows


@pytest.mark.parametrize("rows", [5000, LIMIT])
def test_a_text_file_that_is_being_iterated_is_refused_and_stays_where_it_was(sync, closing, rows):
    def skip_header(file):
        next(getattr(file, "file", file))
        return file

    sent = closing(text_on_disk(b"id\n" + b"123\n" * rows))
    with pytest.raises(SerializationError, match="use readline"):
        sync.invoke().echo(skip_header(sent))
    assert sent.read() == "123\n" * rows
    with pytest.raises(SerializationError, match=r"result .* use readline"):
        sync.offload(skip_header)(closing(filled(tempfile.NamedTemporaryFile("w+"), "1\n" * rows)))


def test_text_that_cannot_be_decoded_is_an_error_and_not_an_empty_file(sync, closing):
    sent = closing(text_on_disk("René\n".encode("latin-1")))
    with pytest.raises(UnicodeDecodeError):
        closing(sync.invoke().echo(sent)).read()
    assert sent.tell() == 0


@pytest.mark.parametrize(("mode", "data"), [("w+b", b"report"), ("w+", "report")])
def test_writes_to_an_argument_are_on_disk_when_the_call_returns(sync, closing, mode, data):
    def write(file):
        sys.kept_file = file  # As a reference cycle would keep it.
        file.write(data)

    sent = closing(tempfile.NamedTemporaryFile(mode))
    sync.offload(write)(sent)
    written = sent.read()
    sync.offload(lambda: vars(sys).pop("kept_file").close())()
    assert written == data


def test_files_travel_in_every_kind_of_call(sync, closing):
    def parts(file):
        for byte in file.read(2):
            yield temporary(bytes([0, 0, 0, byte]))

    sent = closing(temporary(b"...abc"))
    assert [closing(each).read() for each in sync.offload(parts)(sent)] == [b"a", b"b"]
    assert closing(sync.invoke().each(sent)).read() == b"abc"
    assert [closing(each).read() for each in sync.broadcast().echo(sent)] == [b"abc"]
    with sync.session() as session:
        back, large = session.echo((sent, bytes(LIMIT // 2)))
        assert (closing(back).read(), len(large)) == (b"abc", LIMIT // 2)


def test_each_worker_of_a_broadcast_reads_the_whole_file(shared, closing):
    sent = closing(temporary(b"...abc"))
    assert shared().broadcast().apply(lambda _: sent.read()) == [b"abc"] * 2


def test_each_caller_of_a_batch_has_its_own_files(shared, closing, sandbox, gate, background):
    sync = shared("batching", max_message_size=LIMIT, kill_after=1000)
    background(sync.invoke(60).hold, gate.path)
    gate.wait_for()
    counts = (1, 2, MAX_FILES, 0)
    sent = [[closing(temporary(b"...%d" % count)) for _ in range(count)] for count in counts]
    calls = [background(sync.invoke(60).each, files) for files in sent]
    sandbox.wait_for_waiting(4)
    gate.open()
    for count, call in zip(counts, calls, strict=True):
        assert [closing(each).read() for each in call.result()] == [b"%d" % count] * count


def test_what_is_not_a_regular_file_is_refused(sync, closing, sandbox):
    ends = [closing(each) for each in socket.socketpair()]
    pipe = [closing(open(fd, mode)) for fd, mode in zip(os.pipe(), ("r", "wb"), strict=True)]
    (closed := temporary(b"")).close()
    sandbox.write("rows.gz", "")
    for value, words in (
        (ends[0], "socket"),
        (closing(ends[0].makefile("rb")), "only a regular file travels, not a socket"),
        (pipe[0], "not a pipe"),
        (pipe[1], "not a pipe"),
        (closing(gzip.open(sandbox.path / "rows.gz")), "GzipFile"),
        (closed, "closed file"),
    ):
        with pytest.raises(SerializationError, match=words) as caught:
            sync.invoke().echo(value)
        assert not caught.value.may_have_run


def test_more_files_than_the_limit_are_refused(sync, closing):
    files = [closing(temporary(b"")) for _ in range(MAX_FILES + 1)]
    with pytest.raises(MessageTooLarge, match=f"more than {MAX_FILES} open files") as kept:
        sync.invoke().echo(files)
    assert (holders(files[0], os.getpid()), kept.value.may_have_run) == (1, False)
    assert (
        sync.invoke().apply(lambda _, fewer=(files[1:], bytes(10**5)): len(fewer[0])) == MAX_FILES
    )


def test_a_huge_result_takes_no_memory_and_no_worker(shared):
    def export(_):
        (file := tempfile.TemporaryFile()).truncate(2**31)
        return file

    sync = shared(workers=1, kill_after=1000)
    with sync.invoke().apply(export) as file:
        (worker,) = sync.worker_info()
        assert (file.seek(0, os.SEEK_END), os.fstat(file.fileno()).st_blocks) == (2**31, 0)
        assert (worker.state, holders(file, os.getpid())) == ("idle", 1)
        wait_until(lambda: not holders(file, worker.pid))


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (lambda file: 1 / 0, ZeroDivisionError),
        (lambda file: tools.time_out(), InvokeTimeout),
        (lambda file: tools.segfault(), WorkerLost),
        (lambda file: (file, (n for n in ())), SerializationError),
    ],
)
def test_a_failed_call_leaves_no_descriptor_though_its_error_is_kept(
    shared, closing, ending, error
):
    sync, sent = shared(workers=1, kill_after=1000), closing(temporary(b""))
    with pytest.raises(error) as kept:
        sync.offload(ending)(sent)
    worker = sync.invoke(60).identity()["pid"]
    assert (holders(sent, worker, os.getpid()), kept.type) == (1, error)


def test_a_file_in_a_cycle_is_closed_by_an_idle_worker(shared, closing):
    def keep_in_a_cycle(file):
        (cycle := [file]).append(cycle)
        return os.getpid()

    sent = closing(temporary(b""))
    worker = shared(workers=1, kill_after=1000).offload(keep_in_a_cycle)(sent)
    wait_until(lambda: not holders(sent, worker))


def test_a_call_that_is_sent_again_has_its_file_though_the_caller_closed_it(serve, background):
    sync = serve(workers=1, kill_after=1000)
    freeze(pid := sync.invoke().identity()["pid"])
    with temporary(b"...abc") as sent:
        call = background(sync.offload(lambda file, _: file.read(), timeout=60), sent, bytes(10**5))
        wait_until(lambda: slots.stalled_claim(client_of(sync).table, 0, float("inf")))
    os.kill(pid, signal.SIGKILL)
    assert call.result() == b"abc"


def test_without_proc_a_file_is_copied(monkeypatch, closing):
    def no_proc(path, mode):
        if isinstance(path, str):
            raise FileNotFoundError(path)
        return real(path, mode)

    sent = closing(temporary(b"...abc"))
    packed, real = codec.pack(codec.encode(sent, LIMIT, "echo")), io.FileIO
    monkeypatch.setattr(io, "FileIO", no_proc)
    assert (closing(codec.unpack(*packed)).read(), sent.tell()) == (b"abc", 3)


PACK = """
import gzip, io, flask
from archives import pack

app = flask.Flask("logs")
app.post("/")(lambda: flask.send_file(pack(flask.request.files["log"]), download_name="log.gz"))
for size in (10, 10**6):
    reply = app.test_client().post("/", data={"log": (io.BytesIO(bytes(size)), "log")})
    print(len(gzip.decompress(reply.data)))
"""


def test_the_manuals_upload_and_download(sandbox):
    write_code(sandbox, "docs/reference/calls.rst")
    result = sandbox.run(sys.executable, "-c", PACK)
    assert result.stdout.split() == ["10", "1000000"], result.stderr
