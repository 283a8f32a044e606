"""An asyncio front end hands requests to worker processes, and gets each reply back to the task that asked.

python client/asyncio_front_end.py
"""

import asyncio
import contextlib
import itertools
import multiprocessing

import numpy as np

import ipcmem


def work(requests):
    with contextlib.suppress(ipcmem.ShutDown):
        while True:
            # If this process dies here, another worker gets the request. If the front end has, its queue is gone.
            with requests.claim() as request, contextlib.suppress(ipcmem.ShutDown):
                request["reply_to"].put((request["id"], np.sort(request["values"])))


class FrontEnd:
    def __init__(self, client, requests):
        self._requests, self._replies = requests, client.queue(maxsize=64, owned=True)
        self._ids, self._waiting = itertools.count(), {}

    async def route_replies(self):
        async for number, result in self._replies:
            future = self._waiting.get(number)
            if future is not None and not future.done():  # a redelivered request is answered twice
                future.set_result(result)

    async def sort(self, values):
        number = next(self._ids)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            await self._requests.aput({"id": number, "values": values, "reply_to": self._replies})
            return await self._waiting[number]
        finally:
            del self._waiting[number]


async def ask_many(front_end):
    router = asyncio.create_task(front_end.route_replies())
    inputs = np.random.default_rng().random((200, 10_000))
    results = await asyncio.gather(*map(front_end.sort, inputs))
    router.cancel()
    right = sum(np.array_equal(result, np.sort(values)) for values, result in zip(inputs, results, strict=True))
    print(f"{right} of {len(inputs)} replies right")


def main():
    with ipcmem.Daemon() as daemon:
        client = ipcmem.connect(daemon.address)
        requests = client.queue(maxsize=16)
        workers = [multiprocessing.get_context("spawn").Process(target=work, args=(requests,)) for _ in range(3)]
        for worker in workers:
            worker.start()
        asyncio.run(ask_many(FrontEnd(client, requests)))
        requests.shutdown()
        for worker in workers:
            worker.join()


if __name__ == "__main__":
    main()
