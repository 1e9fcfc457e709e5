"""A gevent web worker's use of a queue. Each function is run in a fresh, patched process."""

from gevent import monkey

monkey.patch_all()

import contextlib  # noqa: E402
import json  # noqa: E402
import os  # noqa: E402
import sys  # noqa: E402

import gevent  # noqa: E402
import psutil  # noqa: E402

from gsyncinvoke._os import native  # noqa: E402
from gsyncinvoke.tasks import TaskQueue, _access  # noqa: E402

tasks = TaskQueue(sys.argv[1])
_access._SPARE_FOR = 0.1


@tasks.job
def note(token):
    pass


def submit_and_read(token):
    job_id = tasks.submit(note, {"token": token}, key=str(token), owner="é")
    assert tasks.get(job_id).params == {"token": token}
    assert tasks.search(owner="é", limit=1) and tasks.stats()
    return job_id


def at_once(count, work=submit_and_read):
    greenlets = [gevent.spawn(work, token) for token in range(count)]
    return [each.get() for each in greenlets]


def usage():
    process = psutil.Process()
    return process.num_fds(), process.num_threads()


@contextlib.contextmanager
def all_writers_busy():
    release = native.allocate_lock()

    def hold(store):
        store.get(1)
        with release:
            pass

    with release:
        holders = [gevent.spawn(tasks._access.run, "write", hold) for _ in range(8)]
        gevent.sleep(0)
        yield
    gevent.joinall(holders, raise_error=True)


def first_use():
    """From greenlets and the application's threads at once. Ours may import nothing."""
    imported = []

    class Finder:
        def find_spec(name, *_):
            frame = sys._getframe()
            while frame := frame.f_back:
                if frame.f_code is _access._Stores._serve.__code__:
                    imported.append(name)

    sys.meta_path.insert(0, Finder)
    in_threads = [gevent.get_hub().threadpool.spawn(submit_and_read, -n) for n in range(1, 4)]
    ids = at_once(20) + [each.get() for each in in_threads]
    return {"ids": len(set(ids)), "imported": sorted(set(imported))}


def bursts():
    """What a burst took is given back while single requests go on."""
    gevent.get_hub().threadpool.kill()
    with gevent.Timeout(30):
        while len(tasks._access._stores._all) > 2:
            submit_and_read("first")
            gevent.sleep(0.01)
    before, most = usage(), []
    for _ in range(2):
        with all_writers_busy():
            most.append(usage()[1] - before[1])
        at_once(12)
        with gevent.Timeout(30, AssertionError(f"{before} before the burst")):
            while any(now > then for now, then in zip(usage(), before, strict=True)):
                note.submit("light")
                gevent.sleep(0.01)
    return {"threads": min(most), "hubs": tasks._access.run("read", lambda _: native.current_hub())}


def giving_up():
    """A submit that has not been sent when its caller gives up is never sent."""
    note.submit("first")
    with all_writers_busy():
        gevent.with_timeout(0.01, note.submit, "interrupted", timeout_value=None)
        _access._LONGEST_WAIT_FOR_THREAD = 0.01
        refused = gevent.spawn(note.submit, "refused")
        refused.join()
        _access._LONGEST_WAIT_FOR_THREAD = 30
        assert tasks.get(1)
    note.submit("last")
    return {"error": str(refused.exception), "stored": [t.params["token"] for t in tasks.search()]}


def waiting():
    """This greenlet ends the job only when it has run during another's pause."""
    job_id, sleep, pausing = note.submit("awaited"), tasks._access.sleep, []

    def pause(seconds):
        pausing.append(seconds)
        sleep(seconds)
        pausing.pop()

    tasks._access.sleep = pause
    waiters = [gevent.spawn(tasks.wait, job_id, 30) for _ in range(50)]
    while not (pausing or waiters[0].dead):
        gevent.sleep(0.001)
    tasks.cancel(job_id)
    return [each.get().status for each in waiters]


if __name__ == "__main__":
    print(
        json.dumps([globals()[name]() for name in sys.argv[2:]], default=lambda _: True), flush=True
    )
    os._exit(0)
