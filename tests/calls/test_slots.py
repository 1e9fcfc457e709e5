"""Callers, workers and the supervisor on one table, with no process and no clock.

Each is a greenlet that gives way before every read or write of a cell, so that a seeded scheduler
interleaves their steps, and can freeze or kill any of them in the middle of a transition.
"""

import itertools
import random
from collections import Counter

import pytest
from greenlet import getcurrent, greenlet

from gsyncinvoke._caller.call import ANSWERED, DISCONNECTED, SENT, UNSENT, Call
from gsyncinvoke._core.settings import Settings
from gsyncinvoke._protocol import slots
from gsyncinvoke._protocol.codec import NOTHING
from gsyncinvoke._protocol.frames import STALE, VALUE
from gsyncinvoke._protocol.table import State, Table

WORKERS = 2
SEEDS = 60


def give_way():
    if (scheduler := getcurrent().parent) is not None:
        scheduler.switch()


class Column:
    def __init__(self, cells):
        self.cells = cells

    def __getitem__(self, at):
        give_way()
        return self.cells[at]

    def __setitem__(self, at, value):
        give_way()
        self.cells[at] = value


class SteppedTable:
    def __init__(self, table):
        self.real, self.locked, self.lock_conflicts = table, set(), 0

    def __getattr__(self, name):
        return Column(getattr(self.real, name))

    def find_idle(self, start, end):
        give_way()
        return self.real.find_idle(start, end)

    def lock(self, byte):
        give_way()
        if byte in self.locked:
            self.lock_conflicts += 1
            raise BlockingIOError
        self.locked.add(byte)

    def unlock(self, byte):
        give_way()
        self.locked.remove(byte)


class Connection:
    def __init__(self, name, ticket):
        self.name, self.ticket, self.reply, self.is_reset = name, ticket, None, False

    def answer(self, kind):
        give_way()
        # The call's name stands in the place of the magic.
        self.reply = (self.name, 0, kind, self.ticket, 0, 0)


class World:
    def __init__(self, path, seed):
        self.table = SteppedTable(Table(path, create=True))
        self.random = random.Random(seed)
        self.runs, self.events = Counter(), Counter()
        self.inboxes = [None] * WORKERS
        self.workers = [None] * WORKERS
        self.connections = [[] for _ in range(WORKERS)]
        # Kept, because a greenlet that is collected runs its `finally` blocks.
        self.dead = []
        self.is_recording = False

    def caller(self, names):
        for name in names:
            call = Call(Settings("pool"), name, True, NOTHING, None, 0.0, 1.0)
            while call.stage is UNSENT:
                if claim := slots.claim_any(self.table, self.random.randrange(WORKERS)):
                    self.send(call, *claim)
            self.events[call.stage.name] += 1
            if call.stage is ANSWERED:
                assert (call.reply[0], self.runs[name]) == (name, 1)

    def send(self, call, slot, ticket):
        table, connection = self.table, Connection(call.action, ticket)
        incarnation = table.incarnation[slot]
        give_way()
        if self.inboxes[slot] is None:
            return
        self.inboxes[slot].append(connection)
        self.connections[slot].append(connection)
        if slots.is_passed_over(table, slot, ticket) and not (
            connection.reply or connection.is_reset
        ):
            self.events["passed over"] += 1
            return
        # Every worker has the same pid, as if the kernel reused it at once.
        call.sent(ticket, 1, 1.0)
        while call.stage is SENT:
            give_way()
            if connection.reply:
                self.events["stale"] += connection.reply[2] == STALE
                call.received(connection.reply)
            elif connection.is_reset:
                call.disconnected(0.0, table.started[slot])
                self.events["unstarted at a death"] += call.stage is UNSENT
        while call.stage is DISCONNECTED:
            if record := slots.find_exit(table, incarnation):
                call.exit_recorded(record)

    def worker(self, slot):
        cells, inbox = slots.WorkerSlot(self.table, slot), []
        self.inboxes[slot] = inbox
        cells.free()
        while True:
            give_way()
            if not inbox:
                if self.random.random() < 0.05 and slots.is_idle_and_due(self.table, slot, 1.0):
                    cells.free()
            elif (connection := inbox.pop(0)).ticket == self.table.ticket[slot]:
                cells.begin(connection.ticket, 0.0, 1.0)
                self.runs[connection.name] += 1
                cells.free()
                connection.answer(VALUE)
            else:
                connection.answer(STALE)

    def supervisor(self, slot):
        cells = slots.SupervisorSlot(self.table, slot)
        while True:
            cells.begin_start(0.0, 1.0)
            self.workers[slot] = greenlet(lambda: self.worker(slot), getcurrent().parent)
            while self.random.random() > 0.004:
                give_way()
            self.dead.append(self.workers[slot])
            self.workers[slot] = self.inboxes[slot] = None
            while self.connections[slot]:
                self.connections[slot].pop().is_reset = True
            # The real supervisor is one process, so it writes one exit record at a time.
            while self.is_recording:
                give_way()
            self.is_recording = True
            cells.record_exit(-9)
            self.is_recording = False

    def run(self):
        names = (f"call {number}" for number in itertools.count())
        callers = [greenlet(lambda: self.caller(itertools.islice(names, 5))) for _ in range(4)]
        supervisors = [greenlet(lambda slot=slot: self.supervisor(slot)) for slot in range(WORKERS)]
        frozen_until = {}
        for step in range(200_000):
            if all(each.dead for each in callers):
                return
            actors = [each for each in (*callers, *supervisors, *self.workers) if each is not None]
            actor = self.random.choice(actors)
            if actor in callers and self.random.random() < 0.02:
                frozen_until[actor] = step + self.random.randrange(800)
            if self.random.random() < 0.0003 and actor in callers and len(callers) > 1:
                # It dies where it is, perhaps inside the lock, which it then never gives up.
                callers.remove(actor)
                self.dead.append(actor)
            elif not actor.dead and frozen_until.get(actor, 0) <= step:
                actor.switch()
        raise AssertionError("a caller is stuck")


def test_no_interleaving_runs_a_call_twice_or_strands_a_caller(tmp_path):
    events = Counter()
    for seed in range(SEEDS):
        (world := World(str(path := tmp_path / "table"), seed)).run()
        path.unlink()
        assert set(world.runs.values()) == {1}, seed
        events += world.events + Counter(conflicts=world.table.lock_conflicts)
    # The races that the protocol exists for must have happened.
    assert set(events) == {
        *("ANSWERED", "FAILED", "conflicts", "stale", "passed over", "unstarted at a death")
    }


@pytest.mark.parametrize("state", State)
def test_only_the_listed_transitions_are_made(tmp_path, state):
    table = Table(str(tmp_path / "table"), create=True)
    worker, supervisor = slots.WorkerSlot(table, 0), slots.SupervisorSlot(table, 0)
    moves = {
        "free": worker.free,
        "begin": lambda: worker.begin(1, 0, 0),
        "stop": lambda: worker.begin_stop(0, 0),
        "rebuild": lambda: worker.begin_rebuild(0, 0),
        "start": lambda: supervisor.begin_start(0, 0),
        "exit": lambda: supervisor.record_exit(0),
    }
    reached = {}
    for name, move in moves.items():
        table.state[0] = state
        try:
            move()
            reached[name] = State(table.state[0]).name
        except AssertionError:
            assert table.state[0] == state
    assert (
        reached
        == {
            "EMPTY": {"start": "STARTING"},
            "STARTING": {"free": "IDLE", "exit": "EMPTY"},
            "IDLE": {"free": "IDLE", "begin": "BUSY", "stop": "STOPPING", "exit": "EMPTY"},
            "BUSY": {"free": "IDLE", "stop": "STOPPING", "exit": "EMPTY"},
            "STOPPING": {"rebuild": "STARTING", "exit": "EMPTY"},
        }[state.name]
    )
