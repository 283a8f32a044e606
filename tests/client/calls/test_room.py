"""Calls go on whatever room the pool has, be they a service's or an executor's."""

import functools
import multiprocessing
import threading
import weakref

import numpy as np
import pytest

import ipcmem
from tests.support import PATIENCE, MiB, audit, fill, wait_until

CAPACITY = 32 * MiB


@pytest.fixture(scope="module")
def tight_daemon():
    with ipcmem.Daemon() as daemon:
        yield daemon


@pytest.fixture
def client(tight_daemon, monkeypatch):
    monkeypatch.setenv("IPCMEM_ADDRESS", tight_daemon.address)
    (client := ipcmem.connect()).register_pool("host", capacity=CAPACITY)
    yield client
    audit.check(client)


def add_one(array):
    return array + 1


@pytest.fixture(params=["service", "executor"])
def submit(request, client, serve_here):
    if request.param == "service":
        yield weakref.proxy(submit := serve_here(client.service(), add_one).submit)  # pytest keeps it past the audit
    else:
        with ipcmem.ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as executor:
            yield weakref.proxy(submit := functools.partial(executor.submit, add_one))
    del submit


def assert_right(futures, size):
    for number, future in enumerate(futures):
        assert np.array_equal(future.result(PATIENCE), np.full(size, number + 1, np.uint8))


def test_a_program_keeps_more_results_than_the_pool_holds_and_leaves_room_for_others(client, submit):
    futures = [submit(np.full(5 * MiB, number, np.uint8)) for number in range(20)]
    assert_right(futures, 5 * MiB)
    wait_until(lambda: 0 < client.pool("host").stats().used <= CAPACITY // 2)


def test_results_that_are_dropped_make_room_for_later_ones(client, submit):
    for number in range(10):
        result = submit(np.full(5 * MiB, number, np.uint8)).result(PATIENCE)
    wait_until(lambda: client.pool("host").stats().used == result.nbytes)


def test_an_array_may_be_larger_than_the_pool(client, submit):
    assert_right(futures := [submit(np.full(CAPACITY + MiB, number, np.uint8)) for number in range(2)], CAPACITY + MiB)
    wait_until(lambda: client.pool("(messages)").stats().used < MiB)
    assert futures


def test_others_may_have_filled_the_pool(client, submit):
    held = fill(lambda _: client.pool("host").empty(MiB))
    assert_right([submit(np.full(MiB, number, np.uint8)) for number in range(8)], MiB)
    assert len(held) == 32


def test_a_submitter_is_held_back_at_its_share_of_the_pool(client, serve_here):
    service, futures = client.service(), []
    thread = threading.Thread(target=lambda: futures.extend(service.submit(np.full(MiB, n, "u1")) for n in range(40)))
    thread.start()
    wait_until(lambda: service.stats().items == 8)
    thread.join(0.1)
    assert service.stats().items == 8
    serve_here(service, add_one)
    thread.join(PATIENCE)
    assert_right(futures, MiB)
    assert len(futures) == 40
