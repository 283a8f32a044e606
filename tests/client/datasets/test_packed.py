"""`Client.pack`."""

import gc
import itertools
import os
import pickle
import signal
import threading
import weakref

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ipcmem
from ipcmem.client.session import session
from tests.client.datasets.sources import Patterns, indices_of, private_bytes
from tests.support import (
    PATIENCE,
    MiB,
    dumps,
    finish,
    kill,
    kill_server,
    linger,
    pattern,
    receive,
    server_of,
    suspend,
    wait_until,
)


class Row:
    def __init__(self, number):
        self.number = number


def test_it_reads_its_iterable_once_and_keeps_no_element(client):
    alive, most = weakref.WeakSet(), []

    def rows():
        for number in range(3000):
            most.append(len(alive))
            alive.add(row := Row(number))
            yield row

    assert [row.number for row in client.pack(rows())] == list(range(3000)) and max(most) == 1


def test_a_map_style_dataset_ends_at_its_length(client):
    assert indices_of(client.pack(Patterns(5))) == [0, 1, 2, 3, 4]
    with pytest.raises(TypeError, match="'int' object is not iterable"):
        client.pack(5)


def test_an_element_is_kept_as_it_was_when_it_came(client):
    def reusing(row=np.zeros(3)):  # noqa: B008
        for _ in range(3):
            yield row
            row += 1

    assert [row[0] for row in client.pack(reusing())] == [0, 1, 2]


def test_elements_of_any_size_lie_in_a_few_blocks(client, host):
    sizes = [0, 5, 9 * MiB, 3 * MiB, 3 * MiB, 3 * MiB, 20 * MiB, *[1000] * 5000]
    rows = client.pack((pattern(index, size), index) for index, size in enumerate(sizes))
    assert indices_of(rows) == list(range(len(sizes))) and [len(array) for array, _ in rows] == sizes
    assert host.stats().buffers <= 6 and host.stats().used < 1.125 * sum(sizes)


SLICES = st.builds(slice, *[st.none() | st.integers(-45, 45)] * 2, st.sampled_from([None, 1, 2, 7, -1, -9, 10**30]))


def test_slices_of_slices_are_those_of_a_list(client):
    rows = client.pack((bytes(MiB), number) for number in range(40))

    @settings(suppress_health_check=[HealthCheck.too_slow])
    @given(SLICES, SLICES)
    def check(first, second):
        part = pickle.loads(dumps(rows[first]))[second]
        assert type(part) is ipcmem.Packed and [number for _, number in part] == list(range(40))[first][second]

    check()
    rows = None


def test_a_slice_keeps_only_its_own_chunks(client, host):
    rows = client.pack(Patterns(40, MiB))
    whole, part = host.stats().used, rows[18:20]
    del rows
    assert indices_of(part) == [18, 19] and host.stats().used < whole / 4


def read_all(pipe, rows):
    assert rows[0]["id"] == 0
    gc.disable()  # in a forked child, that writes to every object of the parent's
    before = private_bytes()
    pipe.send((sum(row["id"] for row in rows), private_bytes() - before))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_reading_all_of_it_grows_no_workers_private_memory(client, children, method):
    rows = client.pack({"id": number, "text": f"{number:0200}"} for number in range(200_000))
    worker, pipe = children.talk(read_all, rows, method=method)
    total, growth = receive(pipe)
    assert total == sum(range(200_000)) and growth < 2 * MiB  # of 45
    finish(worker)


def pack_and_store(address):
    client = ipcmem.connect(address)
    client.store["rows"] = client.pack(Patterns(20, MiB))


def test_a_stored_one_is_no_copy_and_outlives_its_maker_and_the_server(mortal, children):
    finish(children.start(pack_and_store, mortal.address))
    kill_server(mortal)
    client = ipcmem.connect(mortal.address)
    assert indices_of(client.store["rows"]) == list(range(20)) and client.pool("host").stats().used < 23 * MiB


def pack_and_hang(pipe, client):
    def stalling():
        yield from (bytes(MiB) for _ in range(20))
        pipe.send("half-way")
        linger()

    client.pack(stalling())


def test_a_packer_that_is_killed_leaves_nothing(client, host, children):
    packer, pipe = children.talk(pack_and_hang, client)
    assert receive(pipe) and host.stats().used
    kill(packer)
    wait_until(lambda: not host.stats().used)


def test_an_error_of_the_iterable_comes_as_it_is_and_keeps_no_memory(client, host):
    def failing():
        yield from (bytes(MiB) for _ in range(20))
        raise OSError("the disk")

    with pytest.raises(OSError, match="the disk") as caught:
        client.pack(failing())
    assert caught.value and not host.stats().used


def test_ctrl_c_ends_an_endless_one(client):
    former = signal.signal(signal.SIGALRM, signal.default_int_handler)
    remaining = signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            client.pack(itertools.count(), pool=client.register_pool("bounded", kind="host", capacity="2GiB"))
    finally:
        signal.signal(signal.SIGALRM, former)
        signal.setitimer(signal.ITIMER_REAL, *remaining)


def test_it_goes_into_any_pool_on_the_host(client, pool):
    if pool.kind == "device":
        with pytest.raises(ValueError, match="elements are host objects"):
            client.pack([1], pool=pool)
    else:
        rows = client.pack(Patterns(10), pool=pool)
        assert indices_of(rows) == list(range(10)) and pool.stats().buffers == 1


def test_it_waits_for_others_memory_and_never_for_its_own(client):
    pool = client.register_pool("small", kind="host", capacity=16 * MiB)
    with pytest.raises(ipcmem.PoolExhausted, match="its whole capacity is 16 MiB"):
        client.pack(Patterns(30, MiB), pool="small", timeout=None)
    held = [pool.empty(16 * MiB)]
    with pytest.raises(ipcmem.PoolExhausted, match="16 MiB in use"):
        client.pack([1], pool=pool)
    threading.Timer(0.1, held.clear).start()
    assert list(client.pack([1], pool=pool, timeout=PATIENCE)) == [1]
    with pytest.raises(ValueError, match="timeout must be"):
        client.pack([], timeout=-1)


def load_and_count_searches(pipe, data):
    session._FIND_SECONDS, searches, real = 0.1, [], session.Link
    session.Link = lambda *arguments: searches.append(1) or real(*arguments)
    with pytest.raises(ipcmem.StaleBuffer, match="did not answer in time"):
        pickle.loads(data)[-1]
    pipe.send(len(searches))


def test_a_new_process_waits_for_a_stopped_server_once_and_not_for_each_chunk(daemon, client, children):
    data, server = dumps(client.pack(Patterns(30, MiB))), server_of(daemon)
    suspend(server)
    try:
        assert receive(children.talk(load_and_count_searches, data)[1]) == 2  # at its address, and at the user's own
    finally:
        os.kill(server, signal.SIGCONT)
    assert len(pickle.loads(data)) == 30


def test_a_used_up_pickle_raises_at_the_first_read(client):
    data = dumps(client.pack("abc"))
    assert list(pickle.loads(data)) == list("abc")
    stale = pickle.loads(data)
    with pytest.raises(ipcmem.StaleBuffer):
        stale[0]
