"""The drop-in's queues beside forks, kills and slow readers. torch's own run the same programs and model."""

import array
import fcntl
import math
import multiprocessing.connection
import os
import pickle
import queue
import random
import termios
import threading
import time
from collections import deque
from multiprocessing.reduction import ForkingPickler

import pytest

from tests.support import PATIENCE, Loads, finish, kill, linger, receive, wait_until

torch = pytest.importorskip("torch")
import ipcmem.torch.multiprocessing as mp  # noqa: E402

pytestmark = pytest.mark.usefixtures("default_daemon")

fork = mp.get_context("fork")
pause_in_load = None  # in a worker, the pipe on which its next load waits


def load(number):
    if pause_in_load is not None:
        pause_in_load.send(number)
        pause_in_load.recv()
    return number


def bytes_in_pipe(q):
    fcntl.ioctl(q._reader, termios.FIONREAD, count := array.array("i", [0]))
    return count[0]


def put_all(q, numbers):
    """As many as fit. torch's has put an item only once its thread has, and must then have let go of its lock."""
    for count, number in enumerate(numbers):
        before = hasattr(q, "_wlock") and bytes_in_pipe(q)
        try:
            q.put_nowait(Loads(load, number)) if hasattr(q, "put_nowait") else q.put(Loads(load, number))
        except queue.Full:
            return count
        if hasattr(q, "_wlock"):
            while bytes_in_pipe(q) == before:
                time.sleep(0)
            with q._wlock:
                pass
    return len(numbers)


def obey(pipe, q):
    global pause_in_load
    while True:
        what, argument = pipe.recv()
        pause_in_load = pipe if what == "get slowly" else None
        if what == "put":
            pipe.send(put_all(q, argument))
        elif what == "look":
            pipe.send((q.empty(), *([q.qsize(), q.full()] if hasattr(q, "qsize") else ())))
        else:
            pipe.send([q.get() for _ in range(argument)])


class Program:
    """Each step is one worker's, so the outcome is fixed. The model is a deque."""

    def __init__(self, context, kind, maxsize, children):
        self.context, self.children, self.maxsize = context, children, maxsize
        self.q = getattr(context, kind)(*[maxsize] * (kind != "SimpleQueue"))
        self.waiting, self.count, self.idle, self.loading, self.failed = deque(), 0, [], [], set()
        self.fork()

    def fork(self):
        ours, theirs = multiprocessing.Pipe()
        (process := self.context.Process(target=obey, args=(theirs, self.q))).start()
        self.children.started.append(process)
        self.idle.append((process, ours))

    def ask(self, worker, what, argument=None):
        worker[1].send((what, argument))
        return receive(worker[1])

    def look(self, worker):
        size = len(self.waiting)
        return self.ask(worker, "look") in [(not size,), (not size, size, 0 < self.maxsize <= size)]

    def step(self, rng):
        worker, roll, many = rng.choice(self.idle), rng.random(), rng.choice([1, 1, 3, 70, 200])
        if roll < 0.3 and len(self.waiting) < 500:  # torch's pipe holds little more
            numbers, self.count = range(self.count, self.count + many), self.count + many
            fits = min(many, max(self.maxsize - len(self.waiting), 0)) if self.maxsize else many
            assert self.ask(worker, "put", numbers) == fits
            self.waiting += numbers[:fits]
        elif roll < 0.55:
            expected = [self.waiting.popleft() for _ in range(min(many, len(self.waiting)))]
            assert self.ask(worker, "get", len(expected)) == expected
        elif roll < 0.72 and self.waiting and len(self.idle) > 1:
            number = self.waiting.popleft()
            assert self.ask(worker, "get slowly", 1) == number
            self.idle.remove(worker)
            self.loading.append((worker, number))
        elif roll < 0.8 and self.loading:
            worker, number = self.loading.pop(rng.randrange(len(self.loading)))
            assert self.ask(worker, "go on") == [number]
            self.idle.append(worker)
        elif roll < 0.85 and self.loading and self.loading[0][1] not in self.failed:
            self.kill_in_load(*self.loading.pop(0))
        elif roll < 0.88 and len(self.idle) > 1:
            self.idle.remove(worker)
            kill(worker[0])
        elif len(self.idle) < 4:
            self.fork()
        assert self.look(rng.choice(self.idle))

    def kill_in_load(self, worker, number):
        """The one difference: torch loses that item."""
        kill(worker[0])
        if self.context is fork:
            self.waiting = deque(sorted([number, *self.waiting]))
            self.failed.add(number)
            wait_until(lambda: self.q._channel.qsize() == len(self.waiting))


@pytest.mark.parametrize(
    ("kind", "maxsize"), [("Queue", 0), ("Queue", 1), ("Queue", 5), ("JoinableQueue", 300), ("SimpleQueue", 0)]
)
def test_random_programs_see_a_plain_queue(either, children, kind, maxsize):
    for seed in range(int(os.environ.get("IPCMEM_PROGRAMS", 1))):
        rng, program = random.Random(f"{seed} {kind} {maxsize}"), Program(either, kind, maxsize, children)
        for _ in range(120):
            program.step(rng)
        assert program.ask(program.idle[0], "get", len(program.waiting)) == list(program.waiting)
        children.end()


def test_readers_that_sleep_follow_the_queue_past_any_number_of_slow_ones():
    q, gate, got = fork.Queue(), threading.Event(), queue.Queue()
    Gate.event, readers = gate, [threading.Thread(target=lambda: got.put(q.get())) for _ in range(150)]
    for reader in readers:
        reader.start()
    for _ in readers[1:]:
        q.put(Loads(Gate.wait))
    wait_until(q.empty)
    q.put("past them")
    try:
        assert got.get(timeout=PATIENCE) == "past them"
    finally:
        gate.set()
    assert [got.get(timeout=PATIENCE) for _ in readers[1:]] == [True] * 149


class Gate:
    @classmethod
    def wait(cls):
        return cls.event.wait(PATIENCE)


def race_to_fill(pipe, q, barrier, rounds):
    for _ in range(rounds):
        barrier.wait()
        try:
            while True:
                q.put_nowait(0)
        except queue.Full:
            barrier.wait()
    pipe.send(None)


@pytest.mark.parametrize(("maxsize", "rounds"), [(1, 100), (100, 30), (5000, 2)])
def test_writers_that_race_fill_a_queue_exactly(children, maxsize, rounds):
    q, barrier = fork.Queue(maxsize), multiprocessing.get_context("fork").Barrier(4, timeout=PATIENCE)
    writers = [children.talk(race_to_fill, q, barrier, rounds, method="fork") for _ in range(3)]
    for _ in range(rounds):
        barrier.wait()
        barrier.wait()
        assert q.qsize() == maxsize and [q.get_nowait() for _ in range(maxsize)] and q.empty()
    for writer, _ in writers:
        finish(writer)


def count_up(q, count):
    for number in range(count):
        q.put(number)


@pytest.mark.parametrize("maxsize", [1, 700])
def test_a_writer_that_waits_for_room_keeps_its_order(children, maxsize):
    children.start(count_up, q := fork.Queue(maxsize), 5000, method="fork")
    assert [q.get(timeout=PATIENCE) for _ in range(5000)] == list(range(5000))


def test_every_process_counts_a_long_queue_right(children):
    q = fork.Queue()
    finish(children.start(count_up, q, 30_000, method="fork"))
    for taken in (0, 1, 70, 5000, 13_000, 11_929):
        before = q.qsize()
        finish(children.start(lambda taken=taken: [q.get() for _ in range(taken)], method="fork"))
        assert q.qsize() == before - taken
    assert q.empty() and not q.qsize()


def test_readers_need_no_memory_to_drain_a_queue_that_could_not_grow(client, monkeypatch):
    full = client.register_pool("full", kind="host", capacity="1MiB")
    held = full.empty(full.capacity)
    q = fork.Queue()
    count_up(q, 100)
    monkeypatch.setattr("ipcmem.client.channels.channel.message_pool", lambda session: held.pool)  # for new links
    with pytest.raises(queue.Full):
        count_up(q, 10_000)
    count = q.qsize()
    assert count > 100 and [q.get_nowait() for _ in range(count)][-1] == count - 101 and q.empty()


def test_a_wait_on_the_descriptor_sleeps_after_another_process_has_drained_the_queue(children):
    count_up(q := fork.Queue(), 100)
    finish(children.start(lambda: [q.get() for _ in range(100)], method="fork"))
    started = time.monotonic()
    q._channel.await_item(math.inf)
    q._channel.await_item(math.inf)
    assert time.monotonic() - started > 0.1  # each is a nap, where a spin returns at once


def slow_len(item):
    time.sleep(0.001)
    return len(item)


@pytest.mark.parametrize("forked", ["workers", "others"])  # some releases of filelock refuse two forks at once
def test_a_pool_finishes_although_its_parent_forks_while_tasks_wait(children, forked):
    with fork.Pool(2, maxtasksperchild=20 if forked == "workers" else None) as pool:
        results = pool.imap(slow_len, (bytes(10_000) for _ in range(200)))
        for number in range(200):
            assert results.next(PATIENCE) == 10_000
            if forked == "others" and number % 50 == 0:
                children.start(linger, method="fork")


def test_a_closed_queue_cannot_say_whether_it_is_empty(either):
    for q in (either.SimpleQueue(), *[fork.Queue(), fork.JoinableQueue(2)] * (either is fork)):
        q.close()
        with pytest.raises(OSError, match="handle is closed"):
            q.empty()


@pytest.mark.parametrize("module", [mp, torch.multiprocessing])
def test_multiprocessings_processes_are_instances_of_its_classes(module):
    class Own(module.Process):
        pass

    assert isinstance(multiprocessing.Process(), module.Process) and isinstance(Own(), module.Process)
    assert isinstance(module.Process(), multiprocessing.Process) and not isinstance(multiprocessing.Process(), Own)
    for method in ("fork", "spawn", "forkserver"):
        theirs = multiprocessing.get_context(method).Process()
        assert isinstance(theirs, module.get_context(method).Process) and not isinstance(theirs, module.Process)


@pytest.mark.parametrize("is_chain", [False, True])
def test_a_bounded_queue_as_the_first_release_stored_it_keeps_its_items_and_its_bound(client, is_chain):
    stored = fork.Queue(2)
    stored._stored = fork.Queue()._channel if is_chain else client.queue(maxsize=2)
    first = pickle.loads(ForkingPickler.dumps(stored))
    second = pickle.loads(ForkingPickler.dumps(first))
    first.put(1), first.put(2)
    with pytest.raises(queue.Full):
        second.put(3, timeout=0)
    assert multiprocessing.connection.wait([second._reader], PATIENCE) and second.qsize() == 2
    assert [second.get(), second.get_nowait()] == [1, 2] and first.empty()
