"""`Client.cache`."""

import copy
import json
import mmap
import multiprocessing
import os
import pickle
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ipcmem
from ipcmem.backing import headroom, pages
from ipcmem.client.datasets import filling
from ipcmem.client.session import fork
from ipcmem.protocol import CACHE_POOL
from ipcmem.settings.sizes import format_size
from tests.client.datasets.sources import Patterns, index_of, indices_of
from tests.support import (
    PATIENCE,
    GiB,
    KiB,
    Loads,
    MiB,
    cli,
    dumps,
    finish,
    free_port,
    in_a_child,
    kill,
    kill_server,
    linger,
    receive,
    scrape,
    server_of,
    status_of,
    succeeds,
    suspend,
    wait_until,
)


def file_of(samples):
    """Its own descriptor for the cache's memory, which tells how much of that there is."""
    return open(os.dup(samples._reference.session.segments.file_of(samples._reference.place[1]).fd), "r+b")


def taken(file):
    return os.fstat(file.fileno()).st_blocks * 512


def test_the_source_is_asked_once_for_each_sample_and_the_transform_runs_each_time(client):
    source, runs = Patterns(100), []
    samples = client.cache(source, "1 mb", transform=lambda sample: runs.append(1) or index_of(sample))
    assert samples.stats() == ipcmem.CacheStats(items=0, nbytes=0, capacity=MiB, hits=0, misses=0)
    assert samples[np.int64(-1)] == 99 and list(samples) == list(samples) == list(range(100))
    assert source.asked == [99, *range(99)] and {*map(type, source.asked)} == {int} and len(runs) == 201
    stats = samples.stats()
    assert (stats.items, stats.hits, stats.misses) == (100, 101, 100) and 100 * KiB < stats.nbytes < 110 * KiB


@pytest.mark.parametrize("length", [1, 2, 64, 65, 4096, 4097, 10**8, sys.maxsize])
def test_no_two_indices_share_a_place(client, length):
    near = {power + step for power in (0, *(1 << bits for bits in range(63)), length) for step in (-1, 0, 1)}
    indices = random.Random(1).sample(inside := sorted(n for n in near if 0 <= n < length), len(inside))
    samples = client.cache(range(length), "1MiB")
    assert samples[indices] == samples[indices] == indices
    assert samples.stats().items == samples.stats().hits == len(indices)


def test_memory_is_taken_as_it_fills_and_never_beyond_the_capacity(client):
    source = Patterns(60, MiB // 2)
    samples = client.cache(source, 21 * MiB)
    with file_of(samples) as file:
        assert taken(file) == mmap.PAGESIZE
        assert indices_of(samples[:10]) == list(range(10)) and 5 * MiB < taken(file) <= 8 * MiB
        assert indices_of(samples) == indices_of(samples) == list(range(60))
        assert taken(file) <= 21 * MiB + mmap.PAGESIZE and samples.stats().nbytes <= 21 * MiB
    assert samples.stats().items == 41 and source.asked == [*range(60), *range(41, 60)]  # none was evicted


def test_a_sample_that_is_too_large_leaves_the_room_to_others(client, caplog):
    samples = client.cache([bytes(MiB), "small"], "64KiB")
    assert list(samples) == [bytes(MiB), "small"] and samples.stats().items == 1
    assert caplog.messages == ["a nameless cache can never hold a sample of 1 MiB: its capacity is 64 KiB"]


def test_it_takes_nothing_from_the_host_pool_and_may_exceed_the_machine(client, host):
    samples = client.cache(Patterns(3), "2TiB")
    assert indices_of(samples) == [0, 1, 2] and not host.stats().reserved
    assert CACHE_POOL not in [pool.name for pool in client.pools()]


@pytest.mark.parametrize("why", ["nearly full", "refused"])
def test_on_a_full_machine_misses_are_right_and_it_fills_later(client, monkeypatch, caplog, why):
    def refuse(*_, **__):
        raise OSError("the kernel refused")

    samples = client.cache(Patterns(10, MiB), "1GiB", name="crowded")
    monkeypatch.setattr(filling, "_PAUSE_SECONDS", 0)
    with monkeypatch.context() as patch:
        assert index_of(samples[0]) == 0
        if why == "refused":
            patch.setattr(pages, "fill", refuse)
        else:
            patch.setattr(headroom, "limits", lambda: [(100 * GiB, 10 * GiB)])
        assert indices_of(samples) == list(range(10)) and samples.stats().items == 1
    (warning,) = caplog.messages
    assert warning.startswith('cache "crowded" stays at 2 MiB') and why in warning
    assert indices_of(samples) == list(range(10)) and samples.stats().items == 10
    samples.delete()


@pytest.mark.parametrize("error", [OSError("unreadable"), IndexError("inside"), KeyboardInterrupt()])
def test_an_exception_from_the_source_reaches_the_caller_and_is_not_stored(client, error):
    class Flaky(Patterns):
        def __getitem__(self, index):
            if errors and index == 1:
                raise errors.pop()
            return super().__getitem__(index)

    errors = [copy.copy(error)]
    samples = client.cache(Flaky(3), "1MiB")
    with pytest.raises(type(error)) as caught:
        list(samples)
    assert caught.value.args == error.args and samples.stats().items == 1 and indices_of(samples) == [0, 1, 2]


def test_a_sample_that_does_not_load_is_not_stored(client):
    samples = client.cache([Loads(int, "no number")], "1MiB")
    with pytest.raises(ValueError, match="no number"):
        samples[0]
    assert samples.stats().items == 0


def test_bad_arguments_are_refused(client, torch):
    class Streaming(torch.utils.data.IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter("abc")

    for source in iter("abc"), {1, 2}, torch.utils.data.Dataset(), Streaming(), None, Patterns:
        with pytest.raises(TypeError, match=r"source must have a length and take an index.*client\.pack"):
            client.cache(source, "1MiB")
    for capacity, said in {0: "at least 1 B", "lots": "not a size", "3TiB": "2 TiB at most", None: "whole"}.items():
        with pytest.raises((TypeError, ValueError), match=said):
            client.cache("abc", capacity)
    with pytest.raises(TypeError, match="transform must be callable"):
        client.cache("abc", "1MiB", transform=[abs])
    with pytest.raises(ValueError, match="cache name"):
        client.cache("abc", "1MiB", name="two\nlines")
    with pytest.raises(AttributeError):
        client.cache("abc", "1MiB").transform = abs


def fill_by_name(address):
    assert indices_of(ipcmem.connect(address).cache(Patterns(30), "1MiB", name="v1")) == list(range(30))


def test_a_named_one_outlives_its_job_and_the_server(mortal, children):
    finish(children.start(fill_by_name, mortal.address))
    kill_server(mortal)
    client, source = ipcmem.connect(mortal.address), Patterns(30)
    samples = client.cache(source, MiB, name="v1", transform=index_of)
    assert list(samples) == list(range(30)) and not source.asked and samples.stats().hits == 30
    with pytest.raises(ipcmem.SettingsConflict, match='cache "v1" exists with length 30, not 31'):
        client.cache(Patterns(31), MiB, name="v1")
    with pytest.raises(ipcmem.SettingsConflict, match=r"exists with capacity 1 MiB.*not 2 MiB"):
        client.cache(source, 2 * MiB, name="v1")


def test_deleting_gives_the_memory_back_and_leaves_its_users_the_source(client):
    source = Patterns(10, MiB)
    samples, other = (client.cache(source, "1GiB", name="old") for _ in range(2))
    with file_of(samples) as file:
        assert indices_of(samples) == list(range(10))
        samples.delete()
        assert indices_of(other) == list(range(10)) and len(source.asked) == 20
        assert taken(file) <= 2 * MiB and other.stats().items == other.stats().nbytes == 0
    successor = client.cache("abc", "1MiB", name="old")
    other.delete()
    assert list(successor) == list("abc") and client.cache("abc", "1MiB", name="old").stats().items == 3
    successor.delete()


def fill_and_hang(pipe, samples):
    pipe.send(indices_of(samples))
    linger()


def test_a_nameless_one_ends_with_its_last_user(client, children):
    samples = client.cache(Patterns(10, MiB), "1GiB")
    worker, pipe = children.talk(fill_and_hang, samples)
    with file_of(samples) as file:
        assert receive(pipe) and samples.stats().items == 10
        del samples
        assert client.pool(CACHE_POOL).stats().buffers == 1 and taken(file) > 10 * MiB
        kill(worker)
        wait_until(lambda: not taken(file))


def test_a_new_one_has_nothing_of_those_before_it_which_have_gone_back(client):
    for number in range(30):
        samples = client.cache([number] * 3, "1MiB")
        assert list(samples) == [number] * 3 and len(status_of(client.address).caches) == 1
    assert client.pool(CACHE_POOL).stats().reserved < 10 * MiB


def test_a_child_that_could_not_become_a_client_uses_it_for_as_long_as_it_lasts(own_daemon, children):
    worker, pipe = children.talk(fork_beside_a_stopped_server, own_daemon.address, server_of(own_daemon))
    assert receive(pipe) == [1] and receive(pipe) == [1, 0, 1]
    finish(worker)


def fork_beside_a_stopped_server(pipe, address, server):
    def read():
        for _ in range(2):
            assert indices_of(samples) == [0, 1]
            pipe.send(source.asked[1:])
            ours.send("read")
            ours.recv()

    client, source, (ours, theirs) = ipcmem.connect(address), Patterns(2), multiprocessing.Pipe()
    samples, fork._ANSWER_SECONDS, fork._LAST_TRY_SECONDS = client.cache(source, MiB), 0.1, 0.1
    assert index_of(samples[0]) == 0
    suspend(server)
    child = in_a_child(read)
    receive(theirs)
    os.kill(server, signal.SIGCONT)
    with file_of(samples) as file:
        samples = None
        others = [client.cache(["another's"] * 2, MiB) for _ in range(3)]
        assert all(list(other) for other in others)
        wait_until(lambda: not taken(file))
    theirs.send("again")
    receive(theirs)
    theirs.send("end")
    assert succeeds(child)


class Rendezvous:
    """Nobody gets a sample until everybody has missed it. Each gets another."""

    def __init__(self, length, barrier):
        self.length, self.barrier = length, barrier

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.barrier.wait(PATIENCE)
        return np.full(20_000, os.getpid()), index


def miss_together(samples):
    assert all((array == os.getpid()).all() and label == index for index, (array, label) in enumerate(samples))


def test_processes_that_miss_the_same_index_all_get_a_right_value_and_one_is_kept(client, children):
    samples = client.cache(Rendezvous(150, multiprocessing.Barrier(3)), "1GiB")
    workers = [children.start(miss_together, samples, method="fork") for _ in range(3)]
    for worker in workers:
        finish(worker)
    assert (samples.stats().items, samples.stats().misses) == (150, 450)
    for index, (array, label) in enumerate(samples):
        assert label == index and array.min() == array.max() in [worker.pid for worker in workers]


def test_a_deletion_in_the_middle_of_a_miss_leaves_no_memory(client, monkeypatch):
    samples, fill = client.cache(Patterns(1, 8 * MiB), "1GiB"), pages.fill
    monkeypatch.setattr(pages, "fill", lambda *a, **k: samples.delete() or fill(*a, **k))
    with file_of(samples) as file:
        assert index_of(samples[0]) == 0 and taken(file) <= 2 * MiB


def test_threads_read_right_samples_while_it_fills_and_is_deleted(client):
    def read(samples, seed):
        indices = random.Random(seed).choices(range(20), k=60)
        return indices_of(samples[indices]) == indices

    def delete(samples):
        wait_until(lambda: samples.stats().hits > 20)
        return not samples.delete()

    with ThreadPoolExecutor(4) as threads:
        for turn in range(5):
            samples = client.cache(Patterns(20, MiB), "1GiB")
            jobs = [threads.submit(read, samples, 3 * turn + n) for n in range(3)]
            assert all(job.result() for job in [threads.submit(delete, samples), *jobs])


def test_one_that_is_out_of_reach_still_gives_its_sources_samples(client, caplog):
    data = dumps(client.cache(Patterns(3), "1MiB"))
    pickle.loads(data)
    stale = pickle.loads(data)
    assert indices_of(stale) == [0, 1, 2] and len(caplog.messages) == 1 and "out of reach" in caplog.text
    for call in stale.stats, stale.delete:
        with pytest.raises(ipcmem.StaleBuffer):
            call()


def test_garbage_in_its_memory_crashes_nobody(daemon, client):
    samples, rng = client.cache(range(5000), "1MiB"), np.random.default_rng(1)
    assert samples[::7] == list(range(0, 5000, 7))
    with file_of(samples) as file:
        words = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint64)
    links = np.flatnonzero((words > 4096) & (words < MiB))
    words[rng.choice(links[links > 512], 200)] = rng.choice(np.array([1, 4097, 2 * MiB, 2**63, 2**64 - 8], "u8"), 200)
    words[8] = 2**64 - 8  # where the next sample goes
    assert list(samples) == list(range(5000)) and len(status_of(daemon.address).caches) == 1


def test_an_operator_sees_it_and_removes_it(address, serve):
    serve(address, "--metrics", f":{(port := free_port())}")
    client, at = ipcmem.connect(address), ("--address", address)
    samples, nameless = client.cache(Patterns(8, 256 * KiB), "1GiB", name="[bold]v1"), client.cache("abc", "1MiB")
    assert indices_of(samples[[0, 1, 0, 0, 1, 1, 1, 1]]) and nameless
    rows = [" ".join(line.split()) for line in cli("ls", *at).stdout.splitlines()]
    assert f"[bold]v1 2/8 {format_size(samples.stats().nbytes)} 1 GiB 6 2 75.0%" in rows
    assert any(row.startswith("(nameless") for row in rows)
    assert not any(CACHE_POOL in row for row in rows)
    listed = json.loads(cli("ls", "--json", *at).stdout)["caches"]
    assert {cache["name"]: cache["hits"] for cache in listed} == {"[bold]v1": 6, None: 0}
    assert scrape(port)["ipcmem_cache_hits_total", frozenset({"name": "[bold]v1", "id": ""}.items())] == 6
    client.store["[bold]v1"] = samples
    assert status_of(address).values[0].bytes == 0
    assert "is a cache and a value" in cli("rm", "[bold]v1", *at, check=False).stderr
    assert cli("rm", "[bold]v1", "--type", " Cache", *at).stdout == 'deleted the cache "[bold]v1"\n'
    assert [cache.name for cache in status_of(address).caches] == [None] and index_of(samples[0]) == 0
