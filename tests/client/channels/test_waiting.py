"""Waiting for several readers, and waiting on an event loop."""

import asyncio
import gc
import itertools
import os
import queue
import signal
import threading

import numpy as np
import pytest

import ipcmem
from ipcmem.client.channels import hub
from ipcmem.client.channels.inbox import Inbox
from tests.support import PATIENCE, MiB, descriptors, finish, gap, pattern, wait_until


def await_any(readers, timeout=None):
    return asyncio.run(ipcmem.await_any(readers, timeout))


both = pytest.mark.parametrize("wait", [ipcmem.wait, await_any])


@pytest.fixture
def no_ticks(monkeypatch):
    """So that only a ring can wake a loop."""
    monkeypatch.setattr(hub, "_TICK_SECONDS", 10 * PATIENCE)


def put_when_awaited(q):
    wait_until(lambda: q.stats().waiting_to_get)
    q.put("item")


@both
@pytest.mark.parametrize("count", [1, 2, 1024])
def test_an_item_from_another_process_ends_the_wait(client, children, no_ticks, wait, count):
    readers = [client.queue(maxsize=1) for _ in range(count)]
    assert wait(readers, 0) == wait(iter(readers), 0.01) == []
    producer = children.start(put_when_awaited, readers[-1], method="fork")
    assert wait(readers, PATIENCE) == [readers[-1]] and readers[-1].get_nowait() == "item"
    finish(producer)
    assert not readers[0].stats().waiting_to_get


@both
def test_it_returns_those_that_have_an_item_or_have_ended(client, wait):
    topic, ended = client.topic(), client.topic()
    idle, full, drained, claimed, deleted = queues = [client.queue() for _ in range(5)]
    heard, closed, orphaned = subscriptions = [topic.subscribe(), topic.subscribe(), ended.subscribe()]
    full.put(1), claimed.put(1), topic.publish(1)
    closed.close(), ended.shutdown(), drained.shutdown(), claimed.shutdown(), deleted.delete()
    with claimed.claim():  # its item may yet come back
        assert wait([*queues, *subscriptions]) == [full, drained, deleted, heard, closed, orphaned]
        assert wait([idle, claimed], 0.01) == []
    assert wait({idle, claimed}) == [claimed] and full.qsize() == 1


@both
@pytest.mark.unaudited("it ends its daemon")
def test_the_daemons_death_ends_the_wait(own_daemon, wait):
    readers = [ipcmem.connect(own_daemon.address).queue() for _ in range(2)]
    threading.Timer(0.05, os.kill, (own_daemon.pid, signal.SIGKILL)).start()
    with pytest.raises(ipcmem.DaemonUnavailable):
        wait(readers)


@both
def test_bad_readers_are_named(client, own_daemon, wait):
    (q := client.queue()).put(1)
    foreign = ipcmem.connect(own_daemon.address).queue()
    for readers in q, None, "jobs", [q, "jobs"], [client.topic()]:
        with pytest.raises(TypeError, match="readers"):
            wait(readers)
    for readers in [], itertools.repeat(q), [q, foreign]:
        with pytest.raises(ValueError, match="readers"):
            wait(readers)
    with pytest.raises(ValueError, match="timeout"):
        wait([q], -1)
    assert q.qsize() == 1


def echo_any(inboxes, outbox):
    while True:
        for inbox in ipcmem.wait(inboxes):
            outbox.put(inbox.get())


def test_waits_and_wakes_need_no_server(mortal, children, no_ticks):
    client = ipcmem.connect(mortal.address)
    inboxes, outbox = [client.queue() for _ in range(4)], client.queue()
    children.start(echo_any, inboxes, outbox, method="fork")

    async def hops():
        for number in range(200):
            await inboxes[number % 4].aput(number)
            assert await outbox.aget(PATIENCE) == number

    asyncio.run(hops())
    with gap(mortal):
        asyncio.run(hops())


def threads():
    return len(os.listdir("/proc/self/task"))


def test_waits_take_no_thread_each_and_leave_nothing_behind(client, no_ticks):
    queues, full, topic = [client.queue() for _ in range(100)], client.queue(maxsize=1), client.topic()
    subscription = topic.subscribe(maxsize=1)
    full.put(0), topic.publish(0)

    async def main():
        await client.store.await_value("first")  # which starts the one helper
        before = threads()
        waits = [*(q.aget() for q in queues), *(ipcmem.await_any(queues[:n]) for n in range(1, 50))]
        waits += [call for n in range(50) for call in (full.aput(n), topic.apublish(n), client.store.await_value("no"))]
        tasks = [asyncio.create_task(wait) for wait in waits]
        while len(hub.hub_of(client._session)._sleepers) < 100 + 49 + 2 + 50:
            await asyncio.sleep(0.005)
        assert threads() <= before + 4
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    client.store["first"] = 1
    asyncio.run(main())
    asyncio.run(main())
    before = threads(), descriptors()
    for _ in range(5):
        with pytest.raises(queue.Empty):
            asyncio.run(queues[0].aget(0.001))
    del client.store["first"]
    wait_until(lambda: gc.collect() >= 0 and threads() <= before[0] and descriptors() <= before[1])
    assert (full.qsize(), subscription.qsize(), full.stats().waiting_to_put) == (1, 1, [])


@pytest.mark.parametrize("item", [None, pattern(1, 8192)], ids=["small", "copied"])
def test_a_backlog_of_puts_keeps_its_order_and_each_tries_only_a_few_times(client, no_ticks, item):
    q, count, tries = client.queue(maxsize=2), 500, itertools.count()

    class Counting(Inbox):
        def offer(self, message):
            next(tries)
            return super().offer(message)

    q._channel = Counting(q._channel.reference)

    async def main():
        puts = asyncio.gather(*(q.aput((number, item)) for number in range(count)))
        got = [(await q.aget())[0] for _ in range(count)]
        await puts
        return got

    assert asyncio.run(main()) == list(range(count)) and next(tries) <= 4 * count


def test_a_put_in_a_backlog_keeps_its_own_timeout(client):
    q = client.queue(maxsize=1, pool=client.register_pool("small", kind="host", capacity=MiB))

    async def main():
        await q.aput(pattern(1, MiB))
        patient = [asyncio.create_task(q.aput(item)) for item in ("for room", pattern(2, MiB))]
        with pytest.raises(queue.Full):
            await q.aput("hasty", 0.01)
        with pytest.raises(ipcmem.PoolExhausted):
            await q.aput(pattern(3, MiB), 0.01)
        q.shutdown()
        return await asyncio.gather(*patient, return_exceptions=True)

    assert [type(outcome) for outcome in asyncio.run(main())] == [ipcmem.ShutDown] * 2


def test_a_put_that_waits_for_memory_shows_as_waiting_and_lets_others_pass(client):
    pool = client.register_pool("small", kind="host", capacity=4 * MiB)
    q, held = client.queue(pool=pool), [pool.empty(3 * MiB)]

    async def main():
        large = asyncio.create_task(q.aput(pattern(1, 3 * MiB)))
        while not q.stats().waiting_to_put:
            await asyncio.sleep(0.001)
        await q.aput(pattern(2, 20_000))
        assert q.get_nowait().nbytes == 20_000 and not large.done()
        held.clear()
        await large

    asyncio.run(main())
    assert q.get_nowait().nbytes == 3 * MiB


def test_apublish_waits_for_every_subscriber_and_gives_all_or_none_the_item(client, no_ticks):
    topic = client.topic()
    slow, slower, quick = topic.subscribe(maxsize=1), topic.subscribe(maxsize=1), topic.subscribe()

    async def main():
        await topic.apublish(np.arange(5000))
        with pytest.raises(queue.Full):
            await topic.apublish("late", 0.01)
        task = asyncio.create_task(topic.apublish("second"))
        for subscription in (slow, slower):
            while not subscription.stats().waiting_to_put:
                await asyncio.sleep(0.001)
            assert quick.qsize() == 1 and subscription.get()[-1] == 4999
        await task

    asyncio.run(main())
    assert slow.get() == slower.get() == quick.get_batch(8)[1] == "second"


def store_versions(store, told):
    for number in range(3):
        told.get()
        store["model"] = pattern(number, MiB)


def test_the_store_can_be_awaited_and_watched(client, children, no_ticks):
    store, told = client.store, client.queue()
    children.start(store_versions, store, told, method="fork")

    async def main():
        with pytest.raises(TimeoutError, match='nobody stored "model"'):
            await store.await_value("model", 0.01)
        asyncio.get_running_loop().call_later(0.02, told.put, "go")
        assert not (await store.await_value("model")).flags.writeable
        seen = []
        async for version, value in store.awatch("model"):
            seen.append(version)
            assert np.array_equal(value, pattern(len(seen) - 1, MiB))
            if len(seen) == 3:
                break
            asyncio.get_running_loop().call_later(0.02, told.put, "go")
        watch = store.awatch("model", timeout=0.01)
        assert (await anext(watch))[0] == seen[0] + 2
        with pytest.raises(TimeoutError, match="a new"):
            await anext(watch)

    asyncio.run(main())
    del store["model"]
    with pytest.raises(TypeError, match="name"):
        store.awatch(5)
