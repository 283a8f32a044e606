"""Batches, attempts and read-only claims, on queues and subscriptions, in threads and on a loop."""

import asyncio
import contextlib
import queue
import threading

import numpy as np
import pytest

import ipcmem
from tests.support import PATIENCE, KiB, Loads, finish, holds, kill, linger, pattern, receive, settled_stats, wait_until


@pytest.fixture(params=["queue", "subscription"])
def ends(request, client):
    """A way to put, and a reader with 8 places."""
    if request.param == "queue":
        found = [(channel := client.queue()).put, channel]
    else:
        found = [(channel := client.topic()).publish, channel.subscribe(writable=True)]
    yield found
    found.clear()  # pytest keeps it until after the check for leaks


def get_batch(reader, *arguments, **options):
    return reader.get_batch(*arguments, **options)


def aget_batch(reader, *arguments, **options):
    return asyncio.run(reader.aget_batch(*arguments, **options))


def claim_batch(reader, *arguments, inside=lambda items, claim: items, **options):
    with (claim := reader.claim_batch(*arguments, **options)) as items:
        return inside(items, claim)


def aclaim_batch(reader, *arguments, inside=lambda items, claim: items, **options):
    async def main():
        async with (claim := reader.aclaim_batch(*arguments, **options)) as items:
            return inside(items, claim)

    return asyncio.run(main())


every_way = pytest.mark.parametrize("take", [get_batch, aget_batch, claim_batch, aclaim_batch])
claiming = pytest.mark.parametrize("take", [claim_batch, aclaim_batch])


@every_way
def test_a_batch_has_what_waits_in_order_up_to_its_size(ends, take):
    put, reader = ends
    with pytest.raises(queue.Empty):
        take(reader, 4, 0.01, linger=PATIENCE)
    for number in range(7):
        put(number)
    assert [take(reader, 4), take(reader, 1), take(reader, 4)] == [[0, 1, 2, 3], [4], [5, 6]]
    assert settled_stats(reader).gets == 7


@every_way
def test_a_batch_is_in_order_although_later_items_have_filled_earlier_places(ends, take):
    put, reader = ends
    for number in range(3):
        put(number)
    assert reader.get() == 0
    put(3)
    put(4)
    assert take(reader, 4) == [1, 2, 3, 4]


@every_way
def test_it_lingers_until_it_is_full_or_has_every_place_or_the_time_is_up(ends, take):
    put, reader = ends

    def put_once_it_waits(count):
        for number in range(count):
            wait_until(lambda number=number: len((s := reader.stats()).claims) == number and s.waiting_to_get)
            put(number)

    for size, count in (3, 3), (100, 8):
        (producer := threading.Thread(target=put_once_it_waits, args=(count,))).start()
        assert take(reader, size, linger=2 * PATIENCE) == list(range(count))
        producer.join()
    put("alone")
    assert take(reader, 2, linger=0.01) == ["alone"]


@every_way
def test_a_shutdown_ends_the_lingering_and_then_the_reading(client, take):
    (q := client.queue()).put(1)
    threading.Timer(0.05, q.shutdown).start()
    assert take(q, 4, linger=2 * PATIENCE) == [1]
    with pytest.raises(ipcmem.ShutDown):
        take(q, 4)


@claiming
def test_one_poison_item_costs_the_others_of_its_batch_nothing(ends, take):
    put, reader = ends
    seen = []

    def work(items, claim):
        seen.append((items, claim.attempt))
        return 1 / all(items)

    for number in (1, 2, 0, 3):
        put(number)
    with pytest.raises(ZeroDivisionError):
        take(reader, 8, inside=work)
    put(4), put(5)
    while reader.qsize():
        with contextlib.suppress(ZeroDivisionError):
            take(reader, 8, inside=work)
    assert seen == [([1, 2, 0, 3], 1), ([1], 1), ([2], 1), ([0], 1), ([0], 2), ([0], 3), ([3], 1), ([4, 5], 1)]
    stats = settled_stats(reader)
    assert (stats.puts, stats.gets, stats.redeliveries, stats.dropped) == (6, 5, 6, 1)


def test_a_batch_stops_short_of_an_item_that_has_failed(client):
    q = client.queue()
    for number in range(4):
        q.put(number)
    with pytest.raises(KeyboardInterrupt), q.claim_batch(2):
        with pytest.raises(ZeroDivisionError), q.claim():
            raise ZeroDivisionError
        raise KeyboardInterrupt  # which leaves its items as they were
    assert [q.get_batch(4, linger=2 * PATIENCE) for _ in range(2)] == [[0, 1], [2]] and q.get_batch(4) == [3]


def hold_a_batch(pipe, q):
    with q.claim_batch(q.maxsize) as items:
        pipe.send(len(items))
        linger()


def test_a_death_fails_a_batch_as_an_exception_does(client, children):
    q = client.queue(max_deliveries=1)
    for number in range(3):
        q.put(number)
    for expected in (3, 1):
        worker, pipe = children.talk(hold_a_batch, q, method="fork")
        assert receive(pipe) == expected
        kill(worker)
        wait_until(lambda: not q.stats().claims)
    assert (q.get_batch(8), q.get_batch(8), q.dropped) == ([1], [2], 1)


def test_a_dead_consumers_batch_comes_back_in_order(client, children):
    q = client.queue(maxsize=512)
    for number in range(512):
        q.put(number)
    for number in q.get_batch(256):  # so that the newest lie in the first cells
        q.put(512 + number)
    worker, pipe = children.talk(hold_a_batch, q, method="fork")
    receive(pipe)
    threading.Timer(0.01, worker.kill).start()
    assert [q.get(timeout=PATIENCE) for _ in range(512)] == list(range(256, 768))


@every_way
def test_an_item_that_cannot_be_loaded_fails_alone(client, take):
    q = client.queue(max_deliveries=1)
    for item in (1, Loads(int, "nonsense"), 3):
        q.put(item)
    with pytest.raises(ValueError, match="nonsense"):
        take(q, 8)
    assert take(q, 8) == [1, 3] and q.dropped == 1


def test_a_cancelled_batch_or_claim_loses_nothing_and_counts_no_delivery(client):
    q = client.queue(max_deliveries=1)

    async def hold(claim):
        async with claim:
            await asyncio.sleep(PATIENCE)

    async def main():
        for work in (q.aget_batch(8, linger=PATIENCE), hold(q.aclaim_batch(8)), hold(q.aclaim())):
            task = asyncio.create_task(work)
            while not q.stats().claims:
                await asyncio.sleep(0.001)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    q.put(1), q.put(2)
    asyncio.run(main())
    assert q.get_batch(8) == [1, 2] and q.stats().redeliveries == 0


def test_a_retry_sees_edits_unless_the_claim_was_read_only(client, host):
    (q := client.queue()).put(host.zeros(4 * KiB).numpy())
    claim = q.claim()
    assert claim.attempt is None
    with pytest.raises(ZeroDivisionError), claim as array:
        array[0] = 1
        raise ZeroDivisionError
    with pytest.raises(ValueError, match="read-only"), q.claim(writable=False) as array:
        array[1] = 1
    with (claim := q.claim_batch(2, writable=False)) as (array,):
        assert (claim.attempt, array[:2].tolist(), array.flags.writeable) == (3, [1, 0], False)


def test_a_claim_does_not_make_a_subscription_writable(client):
    with (topic := client.topic()).subscribe() as subscription:
        topic.publish(np.zeros(4 * KiB))
        with subscription.claim(writable=True) as array:
            assert not array.flags.writeable


def put_seeds(q, pool):
    for seed in range(6):
        q.put(pool.copy_from(pattern(seed)))


@every_way
def test_batches_of_every_backing_arrive_whole(client, pool, children, take):
    finish(children.start(put_seeds, q := client.queue(), pool, method="fork" if pool.kind == "host" else "spawn"))
    assert [holds(buffer, seed) for seed, buffer in enumerate(take(q, 8))] == [True] * 6
    wait_until(lambda: q.stats().gets == 6)


@pytest.mark.gpu
@claiming
def test_a_failed_batch_comes_again_only_after_its_kernels(client, device, take):
    from tests.gpu import kernels

    def fail_behind_a_kernel(items, claim):
        kernels.fill_late(items[-1], 7, 0.3, kernels.side_stream())
        raise ZeroDivisionError

    q = client.queue()
    q.put(device.zeros(KiB)), q.put(device.zeros(KiB))
    with pytest.raises(ZeroDivisionError):
        take(q, 2, inside=fail_behind_a_kernel)
    assert [q.get().copy_to_host().max() for _ in range(2)] == [0, 7]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "named"),
    [
        ((0,), {}, ValueError, "size"),
        ((4097,), {}, ValueError, "size"),
        ((2.5,), {}, TypeError, "size"),
        ((2, -1), {}, ValueError, "timeout"),
        ((2,), {"linger": -1}, ValueError, "linger"),
        ((2,), {"linger": float("nan")}, ValueError, "linger"),
        ((2,), {"linger": None}, TypeError, "linger"),
        ((2,), {"linger": "5ms"}, TypeError, "linger"),
        ((2,), {"writable": "no"}, TypeError, "writable"),
    ],
)
def test_a_bad_argument_is_named_and_takes_nothing(client, arguments, options, error, named):
    (q := client.queue()).put(1)
    for take in (get_batch, aget_batch, claim_batch, aclaim_batch):
        with pytest.raises(error, match=named):
            take(q, *arguments, **options)
    assert q.qsize() == 1
