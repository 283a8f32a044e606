"""This checkout beside an earlier one, which $IPCMEM_RELEASE names and which is built in place.

Each has a daemon and processes of its own, and the two take turns at every measurement.
"""

import inspect
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import payloads
import pickling
from gpu_hops import DropIn, Pooled, PooledInAPickle, Tensor
from harness import GiB, KiB, MiB, Row, Way, contest, spawn
from payloads import sized
from pipelines import OverManyQueues
from queues import Dict, Host, OverQueues

import ipcmem

VARIABLE = "IPCMEM_RELEASE"
_READERS, _READS, _SETS = 4, 9, 5
_LACKS_VALUES = "writable" not in inspect.signature(ipcmem.Client.share).parameters  # as 0.1 does


class Turn:
    """Waits for a byte in one named pipe, and then passes it on to the other."""

    def __init__(self, own, other):
        self._own, self._other = own, other

    def __enter__(self):
        with open(self._own, "r+b", 0) as pipe:
            pipe.read(1)

    def __exit__(self, *exception):
        with open(self._other, "r+b", 0) as pipe:
            pipe.write(b".")


class Private(OverQueues):
    def open(self, side):
        super().open(side)
        self.array = np.zeros(self.size, "uint8")

    def make(self, number):
        self.array[0] = self.array[-1] = number & 255
        return self.array

    def check(self, message, number):
        assert message[0] == message[-1] == number & 255


class Published(payloads.HostBuffer, Way):
    bounded = True

    def __init__(self, client):
        self.topics = client.topic(), client.topic()

    def open(self, side):
        self.get, self.put = self.topics[1 - side].subscribe().get, self.topics[side].publish
        self.topics[side].wait_for_subscribers()


class Claiming:
    """In 0.1, a claim that is to keep its writes to itself `copies` by hand."""

    options, copies = None, False

    def open(self, side):
        super().open(side)
        self.source, self.get = self.queues[1 - side], self.claim

    def claim(self):
        with self.source.claim(**self.options) as item:
            return item if not self.copies else item.copy() if isinstance(item, np.ndarray) else item.clone()


class ClaimedArray(Claiming, Private):
    pass


class ClaimedTensor(Claiming, Tensor):
    pass


def _ways(client, where):
    if where == "host":
        pool, claimed = client.pool("host"), ClaimedArray
        ways = {
            "pooled 4 KiB, ipcmem queue": sized(Host(client), 4 * KiB, pool),
            "pooled 1 MiB, ipcmem queue": sized(Host(client), MiB, pool),
            "dict with a view of 1 MiB": sized(Dict(client), MiB, pool),
            "pooled 1 MiB, multiprocessing.Queue": sized(pickling.Host(), MiB, pool),
            "private 1 KiB": sized(Private(client), KiB),
            "private 64 KiB": sized(Private(client), 64 * KiB),
            "private 1 MiB": sized(Private(client), MiB),
            "pooled 4 KiB, topic": sized(Published(client), 4 * KiB, pool),
            "an integer, through wait on 64 queues": OverManyQueues(client),
            "a tensor of 1 MiB, the drop-in": sized(pickling.DropInHost(client), MiB),
        }
    else:
        pool, claimed = client.pool("cuda:0"), ClaimedTensor
        ways = {
            "pooled 1 MiB, ipcmem queue": sized(Pooled(client), MiB, pool),
            "pooled 1 MiB, multiprocessing.Queue": sized(PooledInAPickle(), MiB, pool),
            "private 1 MiB": sized(Tensor(client), MiB),
            "a tensor of 1 MiB, the drop-in": sized(DropIn(client), MiB),
        }
    own, lent = sized(claimed(client), MiB), sized(claimed(client), MiB)
    own.options, own.copies, lent.options = {}, _LACKS_VALUES, {} if _LACKS_VALUES else {"writable": False}
    own.streams = lent.streams = False
    return ways | {"claim of 1 MiB, beside a claim and a copy": own, "claim of 1 MiB, writable=False": lent}


def _private_mebibytes():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / KiB


def _read(pipe):
    while True:
        before, array = _private_mebibytes(), pipe.recv()
        assert array.sum() == len(array)
        pipe.send(_private_mebibytes() - before)
        del array


def _read_shared(client, turn):
    """Milliseconds until all the readers have summed it, and the most that one of them has grown."""
    array, pipes, figures = np.ones(GiB // 8, "int64"), [spawn.Pipe() for _ in range(_READERS)], {}
    readers = [spawn.Process(target=_read, args=(theirs,), daemon=True) for _, theirs in pipes]
    for reader in readers:
        reader.start()
    for name, options in ("default", {}), ("writable=False", {} if _LACKS_VALUES else {"writable": False}):
        shared, times, growths = client.share(array, **options), [], []
        for _ in range(_READS + 1):
            with turn:
                started = time.perf_counter()
                for ours, _ in pipes:
                    ours.send(shared)
                growths.append(max(ours.recv() for ours, _ in pipes))
                times.append((time.perf_counter() - started) * 1000)
        figures[name], figures[f"{name} growth"] = statistics.median(times[1:]), max(growths[1:])
        del shared
    for reader in readers:
        reader.kill()
    return figures


def _allocation(pool, turn):
    """Microseconds for `empty` and the drop."""
    times = []
    for _ in range(20):
        with turn:
            times.append(timeit.timeit("pool.empty(4096)", number=50_000, globals={"pool": pool}) * 20)
    return statistics.median(times)


def _play(where, own, other):
    with ipcmem.Daemon() as daemon:
        client, turn = ipcmem.connect(daemon.address), Turn(own, other)
        if where == "shared":
            return _read_shared(client, turn)
        hops, rates = contest(_ways(client, where), turn)
        allocation = _allocation(client.pool("host" if where == "host" else "cuda:0"), turn)
    figures = {f"{name}, hop": hop for name, hop in hops.items()} | {"empty and drop": allocation}
    return figures | {f"{name}, streaming": rate for name, rate in rates.items() if rate}


def _both(where):
    """The figures of this checkout, and those of the release."""
    with tempfile.TemporaryDirectory() as directory:
        pipes, players = [f"{directory}/{number}" for number in range(2)], []
        for pipe in pipes:
            os.mkfifo(pipe)
        with open(pipes[0], "r+b", 0) as first, open(pipes[1], "r+b", 0):
            first.write(b".")
            for number, root in enumerate((Path(__file__).resolve().parent.parent, os.environ[VARIABLE])):
                env = os.environ | {"PYTHONPATH": os.pathsep.join([str(root), os.environ.get("PYTHONPATH", "")])}
                command = [sys.executable, __file__, where, pipes[number], pipes[1 - number]]
                players.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE))
            try:
                while not any(codes := [player.poll() for player in players]) and None in codes:
                    time.sleep(0.5)
                if any(codes):
                    raise RuntimeError(f"the two sides ended with {codes}")
                return [json.loads(player.stdout.read()) for player in players]
            finally:
                for player in players:
                    player.kill()


def _medians(where, repeats):
    """Over several sets of processes, since where they happen to run matters more than 5%."""
    runs = [_both(where) for _ in range(repeats)]
    return [{name: statistics.median(run[side][name] for run in runs) for name in runs[0][0]} for side in (0, 1)]


def hops(where):
    def benchmark(_client):
        ours, theirs = _medians(where, _SETS)
        for name in sorted(ours):
            is_rate, ratio = name.endswith("streaming"), ours[name] / theirs[name]
            bounds = (0.95, None) if is_rate else (None, 1.05)
            yield Row(f"{where} {name}", ours[name], "release", theirs[name], "/s" if is_rate else "us", ratio, *bounds)

    return benchmark


def shared(_client):
    ours, theirs = _medians("shared", 1)
    for name, most in ("default", None), ("writable=False", 1.2):
        path, grown = f"{_READERS} readers of a 1 GiB Shared, {name}", ours[f"{name} growth"]
        yield Row(path, ours[name], "release", theirs[name], "ms", ours[name] / theirs[name], at_most=most)
        yield Row(f"{path}: a reader's private memory grows by", grown, "limit", 1, "MiB", grown, at_most=1)


if __name__ == "__main__":
    print(json.dumps(_play(*sys.argv[1:])))
