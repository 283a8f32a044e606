"""A packed list of small dicts: its memory in all processes, reading and packing, and ten times as many."""

import functools
import multiprocessing
import pickle
import random
import re
import statistics
import time
import timeit
from pathlib import Path

from harness import KiB, MiB, Row, in_a_fresh_process, interleave, join_all
from memory import pids_of
from restarting import gap_milliseconds

import ipcmem
from ipcmem.protocol import GetAudit

COUNT, WORKERS, READS = 1_000_000, 4, 200_000


def rows(count):
    for number in range(count):
        path = f"train/n{number % 1000:08}/{number:09}.jpg"
        yield {"path": path, "label": number % 1000, "width": 500, "height": 375, "weight": 1 / (number + 1)}


def _kibibytes(path, *fields):
    text = Path(path).read_text()
    return sum(int(re.search(rf"(?m)^{field}: +(\d+)", text.expandtabs())[1]) for field in fields)


def _mebibytes(pids, pool):
    """Their shares of private pages, their page tables, and all that the pool has taken, mapped or not."""
    own = sum(
        _kibibytes(f"/proc/{pid}/smaps_rollup", "Pss_Anon") + _kibibytes(f"/proc/{pid}/status", "VmPTE") for pid in pids
    )
    return (own * KiB + pool.stats().reserved) / MiB


def _read_all(dataset, barrier):
    assert sum(dataset[index]["label"] for index in range(len(dataset))) == len(dataset) // 1000 * sum(range(1000))
    barrier.wait()
    barrier.wait()


def _growth(is_packed, results):
    """From workers that have read an empty dataset to workers that have read a full one."""
    fork, found = multiprocessing.get_context("fork"), []
    with ipcmem.Daemon() as daemon:
        client = ipcmem.connect(daemon.address)
        for count in (0, COUNT):
            dataset, barrier = (client.pack if is_packed else list)(rows(count)), fork.Barrier(WORKERS + 1)
            workers = [fork.Process(target=_read_all, args=(dataset, barrier)) for _ in range(WORKERS)]
            for worker in workers:
                worker.start()
            barrier.wait()
            found.append(_mebibytes(["self", *pids_of(daemon), *(each.pid for each in workers)], client.pool("host")))
            barrier.wait()
            join_all(workers)
    results.put(found[1] - found[0])


def memory(_client):
    pickled = sum(len(pickle.dumps(row)) for row in rows(COUNT)) / MiB
    ours, theirs = (in_a_fresh_process(_growth, is_packed) for is_packed in (True, False))
    path = f"{COUNT:,} dicts read by {WORKERS} workers: the growth of all processes"
    yield Row(path, ours, "their pickles", pickled, "MiB", ours / pickled, at_most=1.2)
    yield Row(path, ours, "a plain list", theirs, "MiB", ours / theirs)


def _shuffled(count):
    return random.Random(count).choices(range(count), k=READS)


def reading(dataset, indices):
    """A rival that gives the microseconds for each."""

    def read():
        started = time.perf_counter()
        for index in indices:
            dataset[index]
        return (time.perf_counter() - started) / len(indices) * 1e6

    return read


def _seconds(function):
    started = time.perf_counter()
    kept = function()
    return time.perf_counter() - started, kept


def speed(client):
    elements, indices, pool = list(rows(COUNT)), _shuffled(COUNT), client.pool("host")
    packed, pickles = client.pack(elements), [pickle.dumps(row, 5) for row in elements]
    assert all(packed[index] == elements[index] for index in indices)

    def load(loads=pickle.loads):
        started = time.perf_counter()
        for index in indices:
            loads(pickles[index])
        return (time.perf_counter() - started) / READS * 1e6

    def dump(dumps=pickle.dumps):
        for row in elements:
            dumps(row, 5)

    def pack():
        pool.trim()  # so that it pays for new memory each time
        return _seconds(lambda: client.pack(elements))[0]

    took = interleave(ours=reading(packed, indices), theirs=load)
    yield Row(
        "reading one, shuffled",
        took["ours"],
        "pickle.loads",
        took["theirs"],
        "us",
        took["ours"] / took["theirs"],
        None,
        1.3,
    )
    took = interleave(ours=pack, theirs=lambda: _seconds(dump)[0])
    yield Row(
        "packing them",
        took["ours"],
        "pickle.dumps of each",
        took["theirs"],
        "s",
        took["ours"] / took["theirs"],
        None,
        1.5,
    )


def _costs(daemon, count):
    """Rivals for a daemon that holds so many elements packed, and as many in a cache."""
    client, indices = ipcmem.connect(daemon.address), _shuffled(count)
    client.store["0"] = packed = client.pack(rows(count))
    cached = client.cache(packed, "4GiB", name="rows")
    sweep = functools.partial(client._session.link.call, GetAudit())  # which waits for one, and does nothing else
    assert sum(1 for _ in cached) == cached.stats().items == count
    return {
        ("a read of a Packed", "us"): reading(packed, indices),
        ("a hit", "us"): reading(cached, indices),
        ("a sweep", "ms"): lambda: statistics.median(timeit.repeat(sweep, number=1, repeat=200)) * 1000,
        ("from a server's kill to an answer", "ms"): lambda: gap_milliseconds(daemon, client.store),
    }


def scale(_client):
    with ipcmem.Daemon() as first, ipcmem.Daemon() as second:
        few, many = _costs(first, COUNT), _costs(second, 10 * COUNT)
        for path, unit in few:
            took = interleave(few=few[path, unit], many=many[path, unit])
            ratio = took["many"] / took["few"]
            yield Row(
                f"{path}, {10 * COUNT:,} elements", took["many"], f"{COUNT:,}", took["few"], unit, ratio, None, 1.1
            )
