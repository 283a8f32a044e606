import asyncio
import queue

import numpy as np
import pytest

import ipcmem
from ipcmem import protocol
from tests.support import MiB, pattern, write_counter


def test_producers_and_consumers_share_one_loop(client):
    q = client.queue(maxsize=2)

    async def produce():
        for number in range(200):
            await q.aput((number, np.full(MiB if number % 20 == 0 else 3, number)))
        q.shutdown()

    async def consume():
        return [number async for number, array in q if array[-1] == number]

    async def main():
        return await asyncio.gather(consume(), consume(), produce())

    first, second, _ = asyncio.run(main())
    assert sorted(first + second) == list(range(200)) and first == sorted(first)


def test_timeouts_and_refusals(client):
    q = client.queue(maxsize=1, pool=client.register_pool("small", kind="host", capacity=MiB))

    async def main():
        with pytest.raises(queue.Empty):
            await q.aget(0.02)
        with pytest.raises(ipcmem.PoolExhausted, match="whole capacity"):
            await q.aput(pattern(1, 2 * MiB))
        await q.aput(pattern(1, MiB))
        with pytest.raises(ipcmem.PoolExhausted):
            await q.aput(pattern(2, MiB), 0.02)
        with pytest.raises(queue.Full):
            await q.aput(2, 0.02)
        return await q.aget()

    assert np.array_equal(asyncio.run(main()), pattern(1, MiB))


def test_cancelled_gets_lose_nothing(client):
    q = client.queue()

    async def main():
        got = []
        for number in range(300):
            task = asyncio.create_task(q.aget())
            for step in range(number % 7):
                if step == number % 3:
                    q.put(number)
                await asyncio.sleep(0.0002 * (number % 2))
            if number % 7 <= number % 3:
                q.put(number)
            task.cancel()
            (result,) = await asyncio.gather(task, return_exceptions=True)
            got.append(q.get_nowait() if isinstance(result, asyncio.CancelledError) else result)
        return got

    assert asyncio.run(main()) == list(range(300))


def test_a_pending_fence_blocks_neither_the_loop_nor_a_cancellation(own_daemon):
    client = ipcmem.connect(own_daemon.address)
    q, session, buffer = client.queue(), client._session, client.pool("host").copy_from(pattern(1))
    counter = session.link.call(protocol.GrantCounter())
    buffer._reference.add_fences((write_counter(session, counter, 1, 0),))
    q.put(buffer)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(q.aget(), 0.05)
        assert q.qsize() == 1
        asyncio.get_running_loop().call_later(0.05, write_counter, session, counter, 1, 1)
        return await q.aget()

    assert asyncio.run(main()).ready


def test_a_bytearray_is_the_callers_again_once_aput_has_begun(client):
    q, data = client.queue(), bytearray(100_000)

    async def main():
        task = asyncio.create_task(q.aput([data, pattern(1, MiB)]))
        await asyncio.sleep(0)
        data.clear()
        await task

    asyncio.run(main())
    assert q.get()[0] == bytes(100_000)
