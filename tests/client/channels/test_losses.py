"""No item vanishes, nothing leaks, and nothing waits for ever without a word."""

import asyncio
import contextlib
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import time

import pytest

import ipcmem
from ipcmem.client.memory import pool as pools
from ipcmem.protocol import MESSAGE_POOL
from tests.support import (
    PATIENCE,
    KiB,
    Loads,
    MiB,
    dumps,
    fail,
    failing,
    finish,
    holds,
    linger,
    pattern,
    receive,
    status_of,
    wait_until,
)


@pytest.mark.parametrize("way", ["put", "several arrays", "aput", "empty"])
def test_a_long_wait_for_memory_says_once_who_holds_it(client, monkeypatch, caplog, way):
    monkeypatch.setattr(pools, "LONG_WAIT_SECONDS", 1.1 if way == "several arrays" else 0.3)
    pool = client.register_pool("small", kind="host", capacity=2 * MiB)
    jobs, held = client.queue(pool=pool), [pool.empty(MiB), pool.empty(MiB)]

    def let_go():
        wait_until(lambda: caplog.records)
        time.sleep(0.5)
        held.clear()

    threading.Thread(target=let_go).start()
    {
        "put": lambda: jobs.put(pattern(1, MiB)),
        "several arrays": lambda: jobs.put([pattern(1, MiB), pattern(2, MiB)]),
        "aput": lambda: asyncio.run(jobs.aput(pattern(1, MiB))),
        "empty": lambda: pool.empty(MiB, timeout=None),
    }[way]()
    (said,) = caplog.messages
    assert "for memory" in said and f"pid {os.getpid()} holds 2 MiB" in said


# Loops


def loop(jobs):
    return list(jobs)


def async_loop(jobs):
    async def read():
        return [item async for item in jobs]

    return asyncio.run(read())


def own_a_queue(pipe, client, count):
    pipe.send(jobs := client.queue(owned=True))
    for number in range(count):
        jobs.put(number)
    pipe.recv()


@pytest.mark.parametrize("read", [loop, async_loop])
@pytest.mark.parametrize("count", [0, 3])
def test_a_loop_ends_quietly_only_if_nothing_was_discarded(client, children, read, count):
    deleted = client.queue()
    for number in range(count):
        deleted.put(number)
    deleted.delete()
    owner, pipe = children.talk(own_a_queue, client, count, method="fork")
    orphaned = receive(pipe)
    pipe.send("leave")
    finish(owner)
    wait_until(lambda: status_of(client.address).clients == 1)  # its burial is over
    for jobs in (deleted, orphaned):
        with pytest.raises(ipcmem.ShutDown, match=r"3 item\(s\) were discarded") if count else contextlib.nullcontext():
            assert not read(jobs)


def test_a_deletion_discards_a_claimed_item_but_not_one_that_a_get_is_loading(client):
    claimed, taken = client.queue(), client.queue()
    claimed.put(1)
    with claimed.claim():
        claimed.delete()
    with pytest.raises(ipcmem.ShutDown, match="1 item"):
        list(claimed)
    taken.put(Loads(ipcmem.Queue.delete, taken))
    assert list(taken) == [None]


def test_a_deletion_while_a_batch_lingers_counts_its_items(client):
    (jobs := client.queue()).put(1)
    threading.Thread(target=lambda: wait_until(jobs.empty) and jobs.delete()).start()
    with contextlib.suppress(OSError), jobs.claim_batch(8, linger=PATIENCE):
        raise OSError
    with pytest.raises(ipcmem.ShutDown, match="discarded"):
        list(jobs)


# Tickets


def send_queues(pipe, client, pools):
    for pool in pools:
        (jobs := client.queue()).put(pool.copy_from(pattern(1)))
        pipe.send_bytes(dumps(jobs))


def test_a_full_pool_voids_the_expired_pickle_of_a_queue_that_holds_its_memory_and_no_other(client, children):
    full, roomy = (client.register_pool(name, kind="host", capacity=4 * KiB, ticket_ttl=0) for name in "ab")
    sender, pipe = children.talk(send_queues, client, [full, roomy], method="fork")
    _, kept = pipe.recv_bytes(), pipe.recv_bytes()
    finish(sender)
    assert full.empty(4 * KiB, timeout=PATIENCE) and holds(pickle.loads(kept).get(), 1)


def send_three(pool, results):
    for seed in range(3):
        results.put(pool.copy_from(pattern(seed)))


def test_a_slow_reader_loses_nothing_while_the_pool_has_room(client, children):
    results = multiprocessing.get_context("fork").Queue()
    finish(children.start(send_three, client.register_pool("p", kind="host", ticket_ttl=0), results, method="fork"))
    time.sleep(1.2)  # two of the daemon's rounds
    assert all(holds(results.get(), seed) for seed in range(3))


def test_a_pickle_that_fails_gives_its_tickets_back(client, host):
    ours, _theirs = multiprocessing.Pipe()
    message = [host.empty(MiB), client.share(pattern(1, MiB)), client.queue(), lambda: 0]
    worker = multiprocessing.get_context("spawn").Process(target=print, args=message)
    for send in (dumps, ours.send, multiprocessing.SimpleQueue().put, lambda _: worker.start()):
        with pytest.raises((pickle.PicklingError, AttributeError)):
            send(message)
    assert not host.stats().in_transit and not client.pool(MESSAGE_POOL).stats().in_transit


def test_a_broken_pipe_gives_its_tickets_back_and_a_whole_one_does_not(host):
    ours, theirs = multiprocessing.Pipe()
    ours.send(host.copy_from(pattern(1)))
    with pytest.raises((pickle.PicklingError, AttributeError)):
        ours.send([host.empty(MiB), lambda: 0])
    assert holds(theirs.recv(), 1)
    theirs.close()
    (simple := multiprocessing.SimpleQueue())._reader.close()
    for send in (ours.send, simple.put):
        with pytest.raises(BrokenPipeError):
            send(host.empty(MiB))
    assert not host.stats().used


def test_a_put_that_fails_gives_back_its_tickets_of_another_daemon(client, own_daemon):
    far, jobs = ipcmem.connect(own_daemon.address).pool("host"), client.queue(maxsize=1)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        jobs.put([far.empty(MiB), lambda: 0])
    jobs.put(far.copy_from(pattern(1)))
    with pytest.raises(queue.Full):
        jobs.put(far.empty(MiB), timeout=0.01)
    assert holds(jobs.get(), 1)
    wait_until(lambda: not far.stats().used)


def test_a_failed_send_of_the_drop_in_frees_its_tensor(daemon, host, torch, monkeypatch):
    import ipcmem.torch.multiprocessing as mp

    monkeypatch.setenv("IPCMEM_ADDRESS", daemon.address)
    ours, _theirs = mp.Pipe()
    for send in (ours.send, mp.Queue().put):
        with pytest.raises((pickle.PicklingError, AttributeError)):
            send((torch.zeros(MiB), lambda: 0))
    wait_until(lambda: not host.stats().used)


def first_at_once(task):
    return task[0] and linger()


def test_leaving_imap_early_frees_the_tasks_that_nobody_has_read(host):
    with multiprocessing.get_context("fork").Pool(1) as workers:
        for _ in workers.imap(first_at_once, ((number, host.empty(KiB)) for number in range(50))):
            wait_until(lambda: host.stats().in_transit == 48)
            break
    wait_until(lambda: not host.stats().used)


# Queues that hold each other


def test_queues_that_only_hold_each_other_are_freed(client, host):
    first, second, third = client.queue(), client.queue(), failing(client, *range(10))
    first.put((second, host.empty(MiB)))
    second.put(first)
    third.put((third, host.empty(MiB)))
    fail(third)  # it waits in the daemon, for room among the dead letters
    del first, second, third
    wait_until(lambda: not host.stats().used)


@pytest.mark.parametrize("holder", ["process", "pickle", "store", "queue", "dead letter"])
def test_a_circle_that_can_be_reached_stays(client, host, holder):
    first, second, outer = client.queue(), client.queue(), failing(client, *range(10))
    first.put((second, host.copy_from(pattern(1))))
    second.put(first)
    kept = second if holder == "process" else dumps(second) if holder == "pickle" else None
    client.store["kept"] = second if holder == "store" else None
    outer.put(second if holder in ("queue", "dead letter") else None)
    fail(outer, holder == "dead letter")
    del first, second
    assert host.stats().used
    found = pickle.loads(kept) if holder == "pickle" else kept
    found = client.store.pop("kept") or found or (outer.get() if holder == "queue" else None)
    found = found or [outer.dead_letter.get() for _ in range(11)][-1]
    assert holds(found.get().get()[1], 1)


def juggle(pipe, client):
    """The only way into the circle keeps moving between records, tickets and cells."""
    inner, outer, way = client.queue(), client.queue(), client.queue()
    inner.put((inner, outer))
    outer.put(inner)
    del inner
    pipe.send("juggling")
    while not pipe.poll():
        for _ in range(100):
            way.put([outer])
            del outer
            data = dumps(way.get()[0])
            outer = pickle.loads(data)
    pipe.send(outer.get_nowait().qsize())


def test_a_circle_whose_only_reference_keeps_moving_is_never_deleted(client, host, children):
    ballast = [host.empty(1) for _ in range(20_000)]  # so that a look at the records takes a while
    _, pipe = children.talk(juggle, client, method="fork")
    receive(pipe)
    for _ in range(150):
        host.stats()
    pipe.send("stop")
    assert receive(pipe) == 1 and ballast


# The drop-in's Pool


@pytest.mark.unaudited("it ends its daemon")
def test_a_pools_outstanding_results_fail_when_the_daemon_ends(mortal, torch, monkeypatch):
    import ipcmem.torch.multiprocessing as mp

    monkeypatch.setenv("IPCMEM_ADDRESS", mortal.address)
    with mp.get_context("fork").Pool(2) as workers:
        done = workers.apply_async(abs, (-1,))
        assert done.get(PATIENCE) == 1
        busy, mapped = workers.apply_async(linger), workers.map_async(first_at_once, [(1,)] * 5, 2)
        ordered, unordered = workers.imap(abs, range(3)), workers.imap_unordered(abs, range(3))
        os.kill(mortal.pid, signal.SIGKILL)
        later = [lambda: workers.apply_async(abs, (1,)).get(PATIENCE)]
        for wait in (busy.get, mapped.get, *[ordered.next, unordered.next] * 3, *later):
            with pytest.raises(ipcmem.DaemonUnavailable):
                wait() if wait in later else wait(PATIENCE)
    workers.join()


@pytest.mark.unaudited("it ends its daemon")
def test_a_pool_without_its_daemon_starts_no_more_workers_and_can_be_joined(mortal, torch, monkeypatch):
    import ipcmem.torch.multiprocessing as mp

    monkeypatch.setenv("IPCMEM_ADDRESS", mortal.address)
    workers = mp.get_context("fork").Pool(2)
    assert workers.map(abs, [-1, -2]) == [1, 2]
    os.kill(mortal.pid, signal.SIGKILL)
    wait_until(lambda: [worker.pid for worker in workers._pool] == [None, None])
    workers.close()
    workers.join()
