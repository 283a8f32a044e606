"""Ten times the load may cost ten times the time and the memory, and no more."""

import contextlib
import multiprocessing
import os
import signal
import statistics
import time

from harness import Row, spawn
from memory import cpu_seconds, pids_of, resident_mebibytes

import ipcmem
from ipcmem import protocol
from ipcmem.client.transport.link import Link
from ipcmem.settings.address import Address
from ipcmem.settings.sizes import KiB

_ROUNDS = 3
_AT_MOST = 15  # linear is 10 and quadratic 100; the rest is room for noise, and for tables that outgrow a cache


@contextlib.contextmanager
def _timed(figures, what, clock=time.perf_counter):
    started = clock()
    yield
    figures[what, "ms"] = (clock() - started) * 1000


def _work(address, ready):
    _held = ipcmem.connect(address).pool("host").empty(4 * KiB)
    ready.send(None)
    signal.pause()


def _clients(daemon, count):
    """Real processes, in the daemon's CPU time: their own would measure fork."""
    figures, workers, fork = {}, [], multiprocessing.get_context("fork")
    link = Link(Address.parse(daemon.address), float("inf"), protocol.Hello())  # nothing that a child inherits
    pool = link.call(protocol.FindPool("host")).id
    (arrivals, ready), pids = fork.Pipe(duplex=False), pids_of(daemon)
    before = resident_mebibytes(*pids)
    try:
        with _timed(figures, "daemon CPU while they connect and allocate", lambda: cpu_seconds(*pids)):
            for _ in range(count):
                if not (pid := os.fork()):
                    try:
                        _work(daemon.address, ready)
                    finally:
                        os._exit(1)
                workers.append(pid)
                if not arrivals.poll(60):
                    raise RuntimeError("a worker did not connect")
                arrivals.recv()
        figures["daemon memory", "MiB"] = resident_mebibytes(*pids) - before
        with _timed(figures, "daemon CPU while they are killed", lambda: cpu_seconds(*pids)):
            _kill(workers)
            while link.call(protocol.GetStats(pool)).used:
                time.sleep(0.05)
    finally:
        _kill(workers)
    return figures


def _kill(workers):
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    while workers:
        os.waitpid(workers.pop(), 0)


def _buffers(daemon, count):
    figures, pool, pids = {}, ipcmem.connect(daemon.address).pool("host"), pids_of(daemon)
    before = resident_mebibytes(*pids)
    with _timed(figures, "allocate"):
        held = [pool.empty(512) for _ in range(count)]
    with _timed(figures, "stats()"):
        pool.stats()
    figures["daemon memory", "MiB"] = resident_mebibytes(*pids) - before
    with _timed(figures, "drop and trim()"):
        held.clear()
        pool.trim()
    return figures


def _names(daemon, count):
    figures, store = {}, ipcmem.connect(daemon.address).store
    with _timed(figures, "store, replace and delete"):
        for number in [*range(count)] * 2:
            store[str(number)] = number
        store.clear()
    return figures


def _measure(load, count, results):
    ipcmem.connect  # noqa: B018  (imports the client once, and not in every worker)
    with ipcmem.Daemon() as daemon:
        results.send(load(daemon, count))


def _in_new_process(load, count):
    """With a new daemon, so that nothing is left from the last load."""
    ours, theirs = spawn.Pipe(duplex=False)
    process = spawn.Process(target=_measure, args=(load, count, theirs))
    process.start()
    theirs.close()
    figures = ours.recv()
    process.join()
    return figures


def growth(_client):
    for load, noun, usual in (_clients, "clients", 100), (_buffers, "buffers", 100_000), (_names, "names", 500):
        rounds = [[_in_new_process(load, count) for count in (usual, 10 * usual)] for _ in range(_ROUNDS)]
        for what, unit in rounds[0][0]:
            low, high = (statistics.median(pair[side][what, unit] for pair in rounds) for side in (0, 1))
            yield Row(
                f"{10 * usual:,} {noun}: {what}", high, f"{usual:,} {noun}", low, unit, high / low, None, _AT_MOST
            )
