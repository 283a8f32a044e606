"""A daemon that holds so much that its sweep takes many steps. benchmarks/backlog.py has the times."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from pathlib import Path

import pytest

import ipcmem
from ipcmem import protocol
from ipcmem.cli import tables
from ipcmem.client.transport.link import Link
from tests.support import (
    PATIENCE,
    KiB,
    MiB,
    churn,
    cli,
    dumps,
    finish,
    hold,
    holds,
    kill,
    linger,
    pattern,
    receive,
    status_of,
    wait_until,
)
from tests.support.audit import assert_counts_balance, tallies

# While the file exists, no sweep gets past its first step.
HELD_UP = """
import os, time
from ipcmem.server.sweep.sweeper import Sweeper
work = Sweeper._work
def held_up(self):
    steps = work(self)
    while os.path.exists({path!r}):
        time.sleep(0.001)
        yield
    yield from steps
Sweeper._work = held_up
"""


@pytest.fixture
def crowded(own_daemon):
    client = ipcmem.connect(own_daemon.address)
    buffer, queues = client.pool("host").zeros(KiB), [client.queue(maxsize=1000) for _ in range(60)]
    for q in queues:
        for _ in range(1000):
            q.put(buffer)
    client.pool("host").stats()
    yield client
    assert client.pool("host").stats().in_transit == 60_000


def claim_and_linger(pipe, jobs):
    with jobs.claim(PATIENCE) as job:
        pipe.send(job)
        linger()


def test_only_those_who_need_the_sweep_wait_for_it(start, short_path, children):
    flag = Path(short_path, "held up")
    client = start(HELD_UP.format(path=str(flag))).client
    pool, jobs = client.register_pool("own", kind="host"), client.queue("jobs", max_deliveries=2)
    jobs.put("job")
    flag.touch()
    with concurrent.futures.ThreadPoolExecutor() as threads, contextlib.ExitStack() as undo:
        undo.callback(flag.unlink)
        figures = threads.submit(pool.stats)
        for _ in range(2):
            worker, pipe = children.talk(claim_and_linger, jobs)
            assert receive(pipe) == "job"
            kill(worker)
        owner, pipe = children.talk(own_and_let_go, client, "replies")
        replies = receive(pipe)
        kill(owner)
        with pytest.raises(ipcmem.ShutDown):
            replies.get(timeout=PATIENCE)
        client.queue("replies", owned=True).put("the name is free")
        assert jobs.dead_letter.get(timeout=PATIENCE) == "job" and jobs.stats().dropped == 1
        client.store["value"] = pool.copy_from(pattern(1, MiB))
        assert holds(client.store.pop("value"), 1) and not figures.done()
    assert figures.result().capacity == pool.capacity


def test_a_full_pool_waits_for_a_long_sweep_before_it_refuses(crowded, children):
    pool = crowded.register_pool("small", kind="host", capacity=MiB)
    for _ in range(3):
        holder, pipe = children.talk(hold, pool)
        receive(pipe)
        with pytest.raises(ipcmem.PoolExhausted, match=f"pid {holder.pid} holds 1 MiB"):
            pool.empty(MiB)
        kill(holder)
        assert pool.empty(MiB).nbytes == MiB


def pass_around(client, pool, seed):
    """Each reference keeps moving between records, cells, messages and names, and a queue holds the next."""
    outer = client.queue()
    outer.put(inner := client.queue())
    inner.put([pool.copy_from(pattern(seed)), outer])
    for _ in range(300):
        del inner
        inner = outer.get()
        buffer, outer = inner.get()
        client.store[str(seed)] = buffer, outer
        del buffer, outer
        churn(pool, count=2)
        buffer, outer = client.store.pop(str(seed))
        assert holds(buffer, seed)
        inner.put([buffer, outer])
        outer.put(inner)
        del buffer


def test_a_sweep_in_steps_frees_only_what_nobody_has_and_all_of_that(crowded, children):
    pool = crowded.register_pool("busy", kind="host")
    workers = [children.start(pass_around, crowded, pool, seed) for seed in range(2)]
    while any(worker.is_alive() for worker in workers):
        pool.stats()
    for worker in workers:
        finish(worker)
    wait_until(lambda: not pool.stats().used)


def test_a_long_queue_that_is_dropped_gives_everything_back(client, host):
    before, outer = tallies(client), client.queue(maxsize=20)
    for _ in range(20):
        outer.put(inner := client.queue(maxsize=2000))
        for _ in range(2000):
            inner.put(host.empty(1))
    del outer, inner
    assert not host.stats().used
    assert_counts_balance(client, before)


def own_and_let_go(pipe, client, name):
    pickled = dumps(client.queue(name, owned=True))
    pipe.send_bytes(pickled)
    linger()


def test_a_nameless_queue_ends_with_its_owner_although_that_had_let_go_of_it(client, children):
    owner, pipe = children.talk(own_and_let_go, client, None)
    replies = receive(pipe)
    kill(owner)
    with pytest.raises(ipcmem.ShutDown):
        replies.get(timeout=PATIENCE)
    assert not status_of(client.address).queues


@pytest.mark.parametrize("on_a_loop", [False, True])
def test_a_waiter_asks_again_only_for_its_own_name(client, monkeypatch, on_a_loop):
    asked, call, store = [], Link.call, client.store
    monkeypatch.setattr(Link, "call", lambda link, request: asked.append(request) or call(link, request))
    wait = (
        (lambda: asyncio.run(store.await_value("mine", PATIENCE)))
        if on_a_loop
        else lambda: store.wait("mine", PATIENCE)
    )
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiter = threads.submit(wait)
        wait_until(lambda: asked)
        for number in range(50):
            store[f"other {number}"] = number
        store.clear()
        store["mine"] = 1
        assert waiter.result() == 1
    assert asked.count(protocol.LookUp("store", "mine")) <= 2
    store.clear()


def test_a_thousand_dead_letters_all_arrive_or_are_all_discarded(client):
    jobs = client.queue(max_deliveries=1)
    for number in range(1000):
        jobs.put(number)
        with contextlib.suppress(OSError), jobs.claim():
            raise OSError
    assert [jobs.dead_letter.get_nowait() for _ in range(100)] == list(range(100))
    jobs.dead_letter.delete()
    assert jobs.dead_letter.empty()


def test_ls_lists_every_name_while_others_come_and_go(client):
    store, is_over = client.store, threading.Event()
    store.update({f"kept {number}": number for number in range(1500)})

    def come_and_go():
        while not is_over.is_set():
            store[name := os.urandom(4).hex()] = 1
            del store[name]

    with concurrent.futures.ThreadPoolExecutor() as threads:
        other = threads.submit(come_and_go)
        try:
            assert cli("ls", "--address", client.address).stdout.count("\nkept ") == 1500
        finally:
            is_over.set()
    other.result()
    store.clear()


def test_a_table_lines_up_wide_letters_and_folds_what_does_not_fit():
    table = "name,>size", [("日本語", 1), ("a rather long name", 1234567)]
    assert list(tables.lines(table, 80))[1:] == [
        "name                   size",
        "-" * 27,
        "日本語                    1",
        "a rather long name  1234567",
    ]
    assert list(tables.lines(table, 19))[3:] == ["日本語            1", "a rather l  1234567", "ong name"]
