"""Dead letters, dropping the oldest, and queues that end with their owner."""

import asyncio
import contextlib
import queue
import threading

import pytest

import ipcmem
from tests.support import (
    PATIENCE,
    KiB,
    Loads,
    cli,
    failing,
    finish,
    gap,
    holds,
    kill,
    linger,
    pattern,
    receive,
    settled_stats,
    status_of,
    wait_until,
)


def fail(q):
    with contextlib.suppress(ZeroDivisionError), q.claim(0):
        raise ZeroDivisionError


async def afail(q):
    with contextlib.suppress(ZeroDivisionError):
        async with q.aclaim(0):
            raise ZeroDivisionError


def hold(pipe, q):
    with q.claim():
        pipe.send("claimed")
        linger()


def test_an_item_that_uses_up_its_deliveries_is_in_the_dead_letter_queue(client, host, children):
    q = client.queue(max_deliveries=2, dead_letter="failed")
    failed = client.queue("failed")
    for seed in range(3):
        q.put(host.copy_from(pattern(seed)))
    fail(q)
    assert failed.empty()
    fail(q)
    assert holds(failed.get_nowait(), 0)
    asyncio.run(afail(q)), asyncio.run(afail(q))
    assert holds(failed.get_nowait(), 1)
    fail(q)
    worker, pipe = children.talk(hold, q, method="fork")
    receive(pipe)
    kill(worker)
    with (claim := failed.claim(PATIENCE)) as item:
        assert holds(item, 2) and claim.attempt == 1
    q.put(Loads(int, "nonsense"))
    with pytest.raises(ValueError, match="nonsense"):
        q.get()
    assert (q.dropped, q.qsize(), failed.qsize(), failed.stats().puts) == (4, 0, 1, 4)
    failed.delete()


@pytest.mark.parametrize(("dead_letter", "fate"), [(False, "dropped"), (None, "keeps as dead letters")])
def test_the_log_says_what_became_of_an_item_whose_last_consumer_died(serve, address, children, dead_letter, fate):
    daemon = serve(address)
    (q := ipcmem.connect(address).queue("jobs", max_deliveries=1, dead_letter=dead_letter)).put("poison")
    worker, pipe = children.talk(hold, q, method="fork")
    receive(pipe)
    wait_until(lambda: [claim.pid for claim in q.stats().claims] == [worker.pid])
    kill(worker)
    said = next(line for line in daemon.stderr if "last delivery" in line)
    assert f"queue 'jobs' {fate} 1 item(s)" in said and f"pid {worker.pid}" in said


def test_a_full_dead_letter_queue_loses_nothing_and_blocks_nothing(mortal):
    client = ipcmem.connect(mortal.address)
    failed, pool = client.queue(maxsize=2), client.pool("host")
    q = client.queue(maxsize=1, max_deliveries=1, dead_letter=failed)
    for seed in range(20):
        q.put_nowait(pool.copy_from(pattern(seed)))
        fail(q)
    q.put_nowait("live")
    assert q.get_nowait() == "live" and failed.stats().items == 20 and failed.stats().nbytes >= 80 * KiB
    del q
    with gap(mortal):  # only a server can bring those that found no room
        assert failed.qsize() == 20 and [holds(failed.get_nowait(), seed) for seed in range(2)] == [True] * 2
        with pytest.raises(queue.Empty, match="did not answer"):
            failed.get_nowait()
    assert holds(failed.get(timeout=PATIENCE), 2)
    assert [holds(failed.get_nowait(), seed) for seed in range(3, 10)] == [True] * 7
    failed.shutdown()
    assert [holds(item, seed) for seed, item in enumerate(failed, 10)] == [True] * 10
    wait_until(lambda: pool.stats().used == 0)


def test_a_dead_letter_queue_that_is_shut_down_is_not_drained_while_the_server_keeps_some(mortal):
    client = ipcmem.connect(mortal.address)
    failing(client, *range(3), dead_letter=(failed := client.queue(maxsize=1)))
    failed.shutdown()
    with gap(mortal):
        assert failed.get_nowait() == 0
        assert not ipcmem.wait([failed], timeout=0)
    assert list(failed) == [1, 2]


def test_a_loop_goes_on_while_its_tasks_wait_for_dead_letters_that_the_server_keeps(mortal):
    client = ipcmem.connect(mortal.address)
    q = client.queue(max_deliveries=1, dead_letter=(failed := client.queue(maxsize=1)))
    for number in range(30):
        q.put(number)
        fail(q)

    async def main():
        with gap(mortal):
            assert await failed.aget() == 0
            before, tasks = threading.active_count(), [asyncio.create_task(failed.aget()) for _ in range(20)]
            await asyncio.sleep(0.05)
            assert not any(task.done() for task in tasks) and threading.active_count() <= before + 1
        assert sorted(await asyncio.gather(*tasks)) == list(range(1, 21))
        assert [await failed.aget(0) for _ in range(9)] == list(range(21, 30))

    asyncio.run(main())


def test_a_dead_letter_queue_lasts_as_long_as_its_queue_and_its_end_frees_what_waits(client, host):
    q = client.queue(max_deliveries=1, dead_letter=client.queue(maxsize=1))
    for _ in range(3):
        q.put(host.zeros(KiB))
        fail(q)
    assert host.stats().buffers == 3
    del q
    wait_until(lambda: host.stats().buffers == 0)
    q = client.queue(max_deliveries=1, dead_letter=(failed := client.queue()))
    failed.delete()
    q.put(host.zeros(KiB))
    fail(q)
    assert host.stats().buffers == 0 and q.dropped == 1 and not q.stats().claims


def test_the_newest_items_stay_and_put_never_waits(client, host):
    q = client.queue(maxsize=3, overflow="drop_oldest")
    for put in (q.put, q.put_nowait, lambda item: asyncio.run(q.aput(item, 0))):
        for seed in range(10):
            put(host.copy_from(pattern(seed)))
    assert (q.qsize(), q.full(), q.dropped, host.stats().buffers) == (3, True, 27, 3)
    with q.claim_batch(8) as items:
        for number in range(5):
            q.put(number)
        assert [holds(item, seed) for seed, item in enumerate(items, 7)] == [True] * 3
    assert q.get_batch(8) == [2, 3, 4]
    stats = settled_stats(q)
    assert (stats.puts, stats.gets, stats.dropped, stats.redeliveries) == (35, 6, 29, 0)
    q.shutdown()
    with pytest.raises(ipcmem.ShutDown):
        q.put(1)


def test_many_batches_leave_room_for_the_newest_item(client):
    q = client.queue(maxsize=32, overflow="drop_oldest")
    with contextlib.ExitStack() as claims:
        for _ in range(4):
            for number in range(32):
                q.put(number)
            claims.enter_context(q.claim_batch(32))
        q.put("newest")
        assert "newest" in [q.get_nowait() for _ in range(q.qsize())]


def test_racing_writers_and_a_reader_account_for_every_item(client, children):
    q, got = client.queue(maxsize=2, overflow="drop_oldest"), []
    writers = [children.start(put_numbers, q, name, method="fork") for name in "ab"]
    while any(writer.is_alive() for writer in writers) or q.qsize():
        with contextlib.suppress(queue.Empty):
            got.append(q.get(timeout=0.001))
    assert len(got) + q.dropped == q.stats().puts == 6000 and got[-1][1] == 2999
    assert all((own := [n for who, n in got if who == name]) == sorted(set(own)) for name in "ab")


def put_numbers(q, name):
    for number in range(3000):
        q.put((name, number))


def request(pipe, client, name):
    pipe.send(client.queue(name, maxsize=1, owned=True))
    linger()


@pytest.mark.parametrize("name", [None, "replies"])
def test_a_dead_requester_neither_blocks_a_put_nor_keeps_its_replies(client, host, children, name):
    requester, pipe = children.talk(request, client, name, method="fork")
    (replies := receive(pipe)).put(host.zeros(KiB))

    def kill_once_it_waits():
        wait_until(lambda: replies.stats().waiting_to_put)
        kill(requester)

    threading.Thread(target=kill_once_it_waits).start()
    with pytest.raises(ipcmem.ShutDown, match="its owner has ended"):
        replies.put("second")
    wait_until(lambda: host.stats().used == 0)
    assert status_of(client.address).queues == []
    client.queue("replies", maxsize=2).delete()


def test_an_owned_queue_outlasts_other_users_and_the_owners_forks(client, children):
    (q := client.queue(owned=True)).put(1)
    worker, pipe = children.talk(hold, q, method="fork")
    receive(pipe)
    kill(worker)
    assert q.get(timeout=PATIENCE) == 1


def ask_to_own(client):
    with pytest.raises(ipcmem.SettingsConflict, match="owned by another process"):
        client.queue("first", owned=True)


def test_the_new_settings_must_agree_with_a_queue_that_exists(client, children):
    first = client.queue("first", overflow="drop_oldest", owned=True, dead_letter="failed")
    for agreeing in {}, {"overflow": "drop_oldest", "owned": True, "dead_letter": client.queue("failed")}:
        assert client.queue("first", **agreeing).name == "first"
    for setting, value in ("overflow", "block"), ("owned", False), ("dead_letter", client.queue()):
        with pytest.raises(ipcmem.SettingsConflict, match=setting):
            client.queue("first", **{setting: value})
    finish(children.start(ask_to_own, client, method="fork"))
    refusal = cli("rm", "failed", "--address", client.address, check=False)
    assert refusal.returncode == 1 and 'queue "first" would lose' in refusal.stderr
    first.delete()
    client.queue("failed").delete()


def test_a_bad_setting_is_named_and_makes_nothing(client, own_daemon):
    bad = [
        ("overflow", "drop", ValueError),
        ("overflow", ["block"], ValueError),
        ("owned", "yes", TypeError),
        ("dead_letter", 5, TypeError),
        ("dead_letter", client.topic(), TypeError),
        ("dead_letter", "", ValueError),
        ("dead_letter", "jobs", ValueError),
        ("dead_letter", client.queue(overflow="drop_oldest"), ValueError),
        ("dead_letter", ipcmem.connect(own_daemon.address).queue(), ValueError),
    ]
    for setting, value, error in bad:
        with pytest.raises(error, match=setting):
            client.queue("jobs", **{setting: value})
    assert [q.name for q in status_of(client.address).queues if q.name] == []
