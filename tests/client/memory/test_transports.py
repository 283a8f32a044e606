"""Buffers, pools and clients through everything that pickles."""

import concurrent.futures
import multiprocessing
import pickle
import sys

import pytest

import ipcmem
from tests.support import PATIENCE, dumps, finish, holds, pattern, python

METHODS = pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])


def answer(parcel):
    """Uses all three, and sends one of each back."""
    buffer, pool, client = parcel
    assert holds(buffer, 1)
    assert client is ipcmem.connect(client.address) and client.pool(pool.uuid) is pool is buffer.pool
    return pool.copy_from(pattern(2)), pool, client


def check(reply, client, pool):
    assert holds(reply[0], 2)
    assert reply[1] is pool and reply[2] is client


def answer_on_queues(requests, replies):
    replies.put(answer(requests.get()))


def answer_on_pipe(pipe):
    pipe.send(answer(pipe.recv()))


def answer_arguments(pipe, *parcel):
    pipe.send(answer(parcel))


@METHODS
@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue"])
def test_queues(client, host, children, method, kind):
    requests, replies = (getattr(multiprocessing.get_context(method), kind)() for _ in range(2))
    worker = children.start(answer_on_queues, requests, replies, method=method)
    requests.put((host.copy_from(pattern(1)), host, client))
    finish(worker)
    check(replies.get(), client, host)
    requests.close()


@METHODS
def test_pipe(client, host, children, method):
    worker, pipe = children.talk(answer_on_pipe, method=method)
    pipe.send((host.copy_from(pattern(1)), host, client))
    finish(worker)
    check(pipe.recv(), client, host)


@METHODS
def test_process_arguments(client, host, children, method):
    worker, pipe = children.talk(answer_arguments, host.copy_from(pattern(1)), host, client, method=method)
    finish(worker)
    check(pipe.recv(), client, host)


@METHODS
def test_multiprocessing_pool(client, host, method):
    with multiprocessing.get_context(method).Pool(2) as workers:
        parcels = [(host.copy_from(pattern(1)), host, client) for _ in range(6)]
        replies = workers.map_async(answer, parcels).get(PATIENCE)
    for reply in replies:
        check(reply, client, host)


@METHODS
def test_process_pool_executor(client, host, method):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as workers:
        reply = workers.submit(answer, (host.copy_from(pattern(1)), host, client)).result(PATIENCE)
    check(reply, client, host)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_plain_pickle(client, host, protocol):
    parcel = dumps((host.copy_from(pattern(1)), host, client), protocol)
    check(answer(pickle.loads(parcel)), client, host)


def test_a_pickle_is_small_whatever_the_size(host):
    ticket = dumps(host.empty((1080, 1920, 3)))
    assert len(ticket) < 150
    pickle.loads(ticket)


def test_an_unrelated_program_needs_only_the_pickle(client, pool):
    code = """
import multiprocessing.reduction, pickle, sys
buffer = pickle.load(sys.stdin.buffer)
multiprocessing.reduction.dump(buffer.pool.copy_from(buffer.copy_to_host()[::-1]), sys.stdout.buffer)
"""
    reply = python(code, input=dumps(pool.copy_from(pattern(1)[::-1])), text=False).stdout
    assert holds(pickle.loads(reply), 1)


def look(buffer):
    return buffer.numpy()


def test_a_stale_pickle_fails_its_task_and_does_not_hang_the_workers(host):
    ticket = dumps(host.empty(10))
    pickle.loads(ticket)
    stale = pickle.loads(ticket)
    assert stale.shape == (10,) and stale.ready and "StaleBuffer" in repr(stale)
    with (
        multiprocessing.get_context("spawn").Pool(1) as workers,
        pytest.raises(ipcmem.StaleBuffer, match="gone"),
    ):
        workers.apply_async(look, (stale,)).get(PATIENCE)


@pytest.mark.gpu
@METHODS
def test_gpu_buffers_through_every_start_method(client, gpu_pool, method):
    """The parent only names the pool and passes buffers on, so it can still fork."""
    code = f"""
import multiprocessing, pickle, sys
sys.path[:] = {sys.path!r}
import ipcmem
from tests.client.memory import test_transports
client = ipcmem.connect(sys.argv[1])
assert client.pool("cuda:0").name == "cuda:0"
buffer = pickle.load(sys.stdin.buffer)
with multiprocessing.get_context({method!r}).Pool(1) as workers:
    reply = workers.apply(test_transports.answer, ((buffer, buffer.pool, client),))
    workers.close()
    workers.join()
assert "libcuda" not in open("/proc/self/maps").read()
multiprocessing.reduction.dump(reply, sys.stdout.buffer)
"""
    reply = python(code, client.address, input=dumps(gpu_pool.copy_from(pattern(1))), text=False).stdout
    check(pickle.loads(reply), client, gpu_pool)
