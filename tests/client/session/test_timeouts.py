"""Timeouts and shutdowns end every wait, whatever the daemon is doing. Here it stays stopped until the call returns."""

import asyncio
import contextlib
import os
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ipcmem
from tests.support import PATIENCE, KiB, MiB, finish, holds, pattern, server_of, suspend, wait_until

BRIEF = 0.05


@contextlib.contextmanager
def stopped(daemon):
    server = server_of(daemon)
    try:
        suspend(server)
        yield
    finally:
        os.kill(server, signal.SIGCONT)


def claim(q):
    with q.claim(BRIEF):
        pass


def fill_queues(queues):
    for q in queues:
        q.put(pattern(1, 8 * MiB))


def test_each_call_raises_its_own_error_and_loses_nothing(own_daemon, children):
    client = ipcmem.connect(own_daemon.address)
    pool, q, topic, store = client.pool("host"), client.queue(), client.topic(), client.store
    full, large = [client.queue() for _ in range(4)], pattern(2, 20 * MiB)
    finish(children.start(fill_queues, full))  # in segments that we have not mapped
    calls = [
        (ipcmem.PoolExhausted, lambda: pool.empty(20 * MiB, timeout=BRIEF)),
        (ipcmem.PoolExhausted, lambda: pool.zeros(20 * MiB, timeout=BRIEF)),
        (ipcmem.PoolExhausted, lambda: pool.copy_from(large, timeout=BRIEF)),
        (ipcmem.PoolExhausted, lambda: client.share(large, timeout=BRIEF)),
        (ipcmem.PoolExhausted, lambda: store.put("late", 1, timeout=BRIEF)),
        (queue.Full, lambda: q.put(large, timeout=BRIEF)),
        (queue.Full, lambda: q.put_nowait(large)),
        (queue.Full, lambda: asyncio.run(q.aput(large, BRIEF))),
        (queue.Full, lambda: topic.publish(large, BRIEF)),
        (queue.Empty, lambda: full[0].get(timeout=BRIEF)),
        (queue.Empty, lambda: full[1].get_nowait()),
        (queue.Empty, lambda: asyncio.run(full[2].aget(BRIEF))),
        (queue.Empty, lambda: claim(full[3])),
        (TimeoutError, lambda: store.wait("nothing", BRIEF)),
        (TimeoutError, lambda: next(store.watch("nothing", timeout=BRIEF))),
    ]
    with ThreadPoolExecutor(len(calls)) as threads, stopped(own_daemon):
        errors = [future.exception(PATIENCE) for future in [threads.submit(call) for _, call in calls]]
    assert [type(error) for error in errors] == [expected for expected, _ in calls]
    assert all("did not answer in time" in str(error) for error in errors)
    assert all((each.get(timeout=PATIENCE) == pattern(1, 8 * MiB)).all() and not each.dropped for each in full)
    assert q.empty() and "late" not in store


def test_the_late_reply_to_a_call_that_timed_out_does_not_answer_the_next(own_daemon):
    store = ipcmem.connect(own_daemon.address).store
    store.update(first=1, second=2)
    with stopped(own_daemon), pytest.raises(TimeoutError, match="did not answer"):
        store.wait("first", BRIEF)
    assert [store["second"], store["first"]] == [2, 1]


def test_a_timeout_holds_behind_a_thread_that_has_none(own_daemon, children):
    client = ipcmem.connect(own_daemon.address)
    q = client.queue()
    finish(children.start(put_twice, q, client.pool("host")))
    with ThreadPoolExecutor(1) as threads:
        with stopped(own_daemon):
            patient = threads.submit(q.get)
            wait_until(lambda: q.qsize() == 1 and len(client._session.segments._turns) == 2)
            with pytest.raises(queue.Empty, match="did not answer"):
                q.get(timeout=BRIEF)
        assert (patient.result(PATIENCE) == q.get()).all()


def put_twice(q, pool):
    view = pool.copy_from(pattern(3)).numpy()
    q.put(view)
    q.put(view)


def test_a_put_on_the_drop_ins_queue_times_out(own_daemon, torch, monkeypatch):
    import ipcmem.torch.multiprocessing as mp

    monkeypatch.setenv("IPCMEM_ADDRESS", own_daemon.address)
    q = mp.Queue()
    with stopped(own_daemon), pytest.raises(queue.Full, match="did not answer"):
        q.put(torch.ones(MiB), timeout=BRIEF)
    assert q.empty()


@pytest.mark.parametrize("daemon_is", ["running", "stopped"])
def test_a_shutdown_ends_a_wait_for_memory(own_daemon, daemon_is):
    client = ipcmem.connect(own_daemon.address)
    pool = client.register_pool("p", kind="host", capacity=4 * MiB)
    held, q, topic, item = pool.empty(4 * MiB), client.queue(pool=pool), client.topic(pool=pool), pattern(4, MiB)
    calls = [lambda: q.put(item), lambda: asyncio.run(q.aput(item)), lambda: topic.publish(item)]
    trouble = stopped(own_daemon) if daemon_is == "stopped" else contextlib.nullcontext()
    with ThreadPoolExecutor(3) as threads, trouble:
        waiting = [threads.submit(call) for call in calls]
        with pytest.raises(TimeoutError):
            waiting[0].exception(0.3)
        q.shutdown()
        topic.shutdown()
        assert [type(future.exception(PATIENCE)) for future in waiting] == [ipcmem.ShutDown] * 3
    assert pool.stats().used == held.nbytes


def test_a_signal_handler_can_shut_a_queue_down_and_go_on_working(client):
    pool = client.register_pool("p", kind="host", capacity=MiB)
    held, q, last_words = pool.empty(MiB), client.queue(pool=pool), client.queue()

    def handler(*_):
        q.shutdown()
        last_words.put(pattern(5, 3 * MiB))

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        with pytest.raises(ipcmem.ShutDown):
            q.put(pattern(6, held.nbytes))
        assert (last_words.get(timeout=PATIENCE) == pattern(5, 3 * MiB)).all()
    finally:
        signal.signal(signal.SIGUSR1, previous)


SLOW_SEGMENTS = """
import os, pathlib, time
from ipcmem.backing.memfd import Memfd
create = Memfd.create
def slowly(self, size):
    if size >= {size}:
        pathlib.Path({gate!r}, f"making-{{os.urandom(4).hex()}}").touch()
        while not os.path.exists({gate!r} + "/open"):
            time.sleep(0.01)
    return create(self, size)
Memfd.create = slowly
"""


@pytest.fixture
def slow(start, tmp_path):
    """A client whose daemon finishes no large segment until `open` is called."""

    class Slow:
        client = start(SLOW_SEGMENTS.format(size=64 * MiB, gate=str(tmp_path))).client
        open = Path(tmp_path, "open").touch

        @staticmethod
        def await_making(count):
            wait_until(lambda: len(list(tmp_path.glob("making-*"))) == count)

    with ThreadPoolExecutor(8) as Slow.threads:
        yield Slow
        Slow.open()


def test_large_segments_in_the_making_delay_no_other_request(slow):
    pool = slow.client.pool("host")
    large = [slow.threads.submit(pool.empty, 64 * MiB, timeout=BRIEF) for _ in range(7)]
    slow.await_making(7)
    assert all(holds(pool.copy_from(pattern(7, size)), 7) for size in (4 * KiB, MiB, 16 * MiB))
    small = [pool.empty(4 * KiB) for _ in range(300)]
    assert len({buffer._reference.place[1] for buffer in small}) <= 2  # segments
    pool.trim()
    with pytest.raises(TimeoutError):
        large[0].result(1.5)  # a daemon that is at work on it is waited for, past the timeout
    slow.open()
    assert [future.result(PATIENCE).nbytes for future in large] == [64 * MiB] * 7


def test_a_segment_in_the_making_counts_against_the_capacity(slow):
    pool = slow.client.register_pool("p", kind="host", capacity=100 * MiB)
    first = slow.threads.submit(pool.empty, 64 * MiB)
    slow.await_making(1)
    with pytest.raises(ipcmem.PoolExhausted):
        pool.empty(64 * MiB, timeout=BRIEF)
    slow.open()
    assert first.result(PATIENCE).nbytes == pool.stats().reserved
