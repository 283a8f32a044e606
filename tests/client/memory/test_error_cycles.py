"""An error that has been handled keeps no buffer of its callers, with no help from the garbage collector."""

import asyncio
import gc
import pickle
import queue

import pytest

import ipcmem
from ipcmem.client.session import session
from ipcmem.system import driver
from tests.support import KiB, MiB, pattern, wait_until


def stale(client):
    data = pickle.dumps(client.share({"a": client.pool("host").zeros(KiB)}))
    pickle.loads(data)
    return pickle.loads(data)


def use_a_stale_pickle(client, monkeypatch):
    stale(client)["a"].numpy()


def use_a_stale_pickle_that_was_passed_on(client, monkeypatch):
    pickle.loads(pickle.dumps(client.share(stale(client))))["a"].numpy()


def be_refused_by_a_pickles_daemon(client, monkeypatch):
    def refuse(*arguments):
        raise ipcmem.AccessDenied("not for this user")

    monkeypatch.setattr(session, "Link", refuse)
    session.find(bytes(16), b"/nowhere")


def name_no_pool(client, monkeypatch):
    client.pool("none")


def overfill(client, monkeypatch):
    pool = client.register_pool("small", kind="host", capacity=2 * MiB)
    return [pool.empty(MiB) for _ in range(3)]


def get_nothing(client, monkeypatch):
    client.queue().get(timeout=0.01)


def put_too_much_from_a_loop(client, monkeypatch):
    async def put():
        held = client.pool("host").empty(KiB)
        with pytest.raises(ipcmem.PoolExhausted):
            await small.aput(pattern(1, 4 * MiB))
        return held.nbytes

    small = client.queue(pool=client.register_pool("small", kind="host", capacity=2 * MiB))
    asyncio.run(put())
    small.get_nowait()


def fail_in_the_driver(client, monkeypatch):
    with driver.context(0):
        driver.call("cuMemHostUnregister", 4096)


@pytest.mark.parametrize(
    ("provoke", "error"),
    [
        (use_a_stale_pickle, ipcmem.StaleBuffer),
        (use_a_stale_pickle_that_was_passed_on, ipcmem.StaleBuffer),
        (be_refused_by_a_pickles_daemon, ipcmem.AccessDenied),
        (name_no_pool, ipcmem.PoolNotFound),
        (overfill, ipcmem.PoolExhausted),
        (get_nothing, queue.Empty),
        (put_too_much_from_a_loop, queue.Empty),
        pytest.param(fail_in_the_driver, ipcmem.CudaUnavailable, marks=pytest.mark.gpu),
    ],
)
def test_a_handled_error_keeps_no_buffer(client, host, monkeypatch, provoke, error):
    def attempt(buffer):
        try:
            provoke(client, monkeypatch)
        except error:
            return True

    gc.disable()
    try:
        assert attempt(host.empty(MiB))
        wait_until(lambda: not host.stats().used, seconds=20)
    finally:
        gc.enable()
