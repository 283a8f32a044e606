"""A daemon that holds much, while many of its clients die. What has no part in that must not wait for it."""

import asyncio
import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import sys
import time

from harness import Row, interleave, join_all, spawn

import ipcmem
from ipcmem.settings.sizes import KiB, MiB

_QUEUES, _EACH = 250, 4000
_NAMES = 99_700  # and those of the queues, up to the limit of 100,000
_WAITERS, _WAITING_PROCESSES = 1000, 10
_VICTIMS = 200
_ROUNDS = 5


def _fill(client):
    """Every item refers to a buffer, so none can be passed over."""
    buffer = client.pool("host").zeros(KiB)
    for number in range(_QUEUES):
        queue = client.queue(f"backlog {number}", maxsize=_EACH)
        for _ in range(_EACH):
            queue.put(buffer)
    for number in range(_NAMES):
        client.store[f"value {number}"] = number


def _wait(address, first, ready):
    async def wait_for_all():
        store, count = ipcmem.connect(address).store, _WAITERS // _WAITING_PROCESSES
        tasks = [asyncio.create_task(store.await_value(f"never {first} {number}")) for number in range(count)]
        await asyncio.sleep(1)
        ready.release()
        await asyncio.gather(*tasks)

    asyncio.run(wait_for_all())


def _requests(client):
    """Each asks the daemon, and concerns none of the backlog."""
    store, pool, numbers = client.store, client.register_pool("own", kind="host", capacity=64 * MiB), itertools.count()
    jobs = client.queue("own", max_deliveries=1)

    def fail():
        jobs.put(1)
        with contextlib.suppress(ZeroDivisionError), jobs.claim():
            raise ZeroDivisionError
        assert jobs.dead_letter.get_nowait() == 1

    def read():
        assert store["own"] >= 0

    def grow():
        if len(held) < 2000:
            held.append(pool.empty(512 * (1 + len(held) % 64)))

    held = []
    return {
        "store a value": lambda: store.put("own", next(numbers)),
        "read a value": read,
        "open a queue": lambda: client.queue("own"),
        "a queue's stats()": jobs.stats,
        "a dead letter": fail,
        "allocate": grow,
    }


def _probe(address, pipe):
    """Between two words from the pipe, makes requests without a pause. Answers with the longest of each kind."""
    import logging

    logging.disable(logging.WARNING)
    requests = _requests(ipcmem.connect(address))
    for request in requests.values():
        request()
    while pipe.recv():
        longest = dict.fromkeys(requests, 0.0)
        pipe.send(None)
        while not pipe.poll():
            for name, request in requests.items():
                started = time.perf_counter()
                request()
                longest[name] = max(longest[name], time.perf_counter() - started)
        pipe.recv()
        pipe.send(longest)


def _be_victims(address, pipe):
    """Forks clients that hold every queue and a buffer, and kills them all at the word."""
    client = ipcmem.connect(address)
    _queues = [client.queue(f"backlog {number}") for number in range(_QUEUES)]
    (arrivals, ready), pids = spawn.Pipe(duplex=False), []
    try:
        for _ in range(_VICTIMS):
            if not (pid := os.fork()):
                try:
                    _held = client.pool("host").empty(4 * KiB)
                    ready.send(None)
                    signal.pause()
                finally:
                    os._exit(1)
            pids.append(pid)
            arrivals.recv()
        pipe.send(None)
        pipe.recv()
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)


def _seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def _ls(address):
    command = [sys.executable, "-m", "ipcmem", "ls", "--address", address]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class _Scene:
    """A daemon, with a process that makes unrelated requests of it."""

    def __init__(self, client, stack):
        self.client, (self._pipe, theirs) = client, spawn.Pipe()
        self.figures = []
        prober = spawn.Process(target=_probe, args=(client.address, theirs))
        prober.start()
        stack.callback(prober.kill)

    def longest_wait(self, has_queues):
        """While the clients die, their memory comes back, and somebody lists everything."""
        pool, (ours, theirs) = self.client.pool("host"), spawn.Pipe()
        if not has_queues:
            for number in range(_QUEUES):
                self.client.queue(f"backlog {number}")
        before = pool.stats().buffers
        killer = spawn.Process(target=_be_victims, args=(self.client.address, theirs))
        killer.start()
        theirs.close()
        ours.recv()
        self._pipe.send(True)
        self._pipe.recv()
        ours.send(None)
        join_all([killer])
        while pool.stats().buffers > before:
            time.sleep(0.05)
        figures = {"stats": _seconds(pool.stats), "ls": _seconds(_ls, self.client.address)}
        self._pipe.send(None)
        longest = self._pipe.recv()
        self.figures.append(figures | longest | {"wait": max(longest.values())})
        return self.figures[-1]["wait"]

    def median(self, what):
        return statistics.median(figures[what] for figures in self.figures)


def _return_seconds(client):
    """Until a dropped buffer's memory is back with the machine."""
    pool = client.register_pool("idle", kind="host", capacity=256 * MiB)
    pool.zeros(128 * MiB)
    started = time.monotonic()
    time.sleep(29)  # stats() looks at the blocks, and so would do the daemon's work for it
    while pool.stats().reserved:
        time.sleep(0.25)
    return time.monotonic() - started


def backlog(client):
    _fill(client)
    with ipcmem.Daemon() as other, contextlib.ExitStack() as stack:
        ready = spawn.Semaphore(0)
        for first in range(_WAITING_PROCESSES):
            (waiter := spawn.Process(target=_wait, args=(client.address, first, ready))).start()
            stack.callback(waiter.kill)
            ready.acquire()
        full, empty = _Scene(client, stack), _Scene(ipcmem.connect(other.address), stack)
        interleave(_ROUNDS, full=lambda: full.longest_wait(True), empty=lambda: empty.longest_wait(False))
        assert _ls(client.address).count("\nvalue ") == _NAMES
    worst, usual = (max(figures["wait"] for figures in scene.figures) * 1000 for scene in (full, empty))
    yield Row("the longest unrelated request", worst, "an empty daemon", usual, "ms", worst / usual)
    yield Row("the longest unrelated request", worst, "the limit", 50, "ms", worst / 50, None, 1)
    yield Row("`ipcmem ls`", full.median("ls"), "the limit", 3, "s", full.median("ls") / 3, None, 1)
    stats, usual = (scene.median("stats") * 1000 for scene in (full, empty))
    yield Row("a pool's `stats()`", stats, "an empty daemon", usual, "ms", stats / usual)
    seconds = _return_seconds(client)
    yield Row("idle memory goes back after", seconds, "the promise", 30, "s", seconds / 30, None, 1.1)
