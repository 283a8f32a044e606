"""An asyncio front end hands requests to worker processes, and gets each reply back to the task that asked.

python client/asyncio_front_end.py
"""

import asyncio
import multiprocessing

import numpy as np

import ipcmem


async def ask_many(sorter):
    inputs = np.random.default_rng().random((200, 10_000))
    results = await asyncio.gather(*map(sorter.acall, inputs))  # if a worker dies, another gets its request
    print(f"{sum(map(np.array_equal, results, np.sort(inputs)))} of {len(inputs)} replies right")


if __name__ == "__main__":
    with ipcmem.Daemon() as daemon:
        sorter = ipcmem.connect(daemon.address).service()
        workers = [multiprocessing.get_context("spawn").Process(target=sorter.serve, args=(np.sort,)) for _ in range(3)]
        for worker in workers:
            worker.start()
        asyncio.run(ask_many(sorter))
        sorter.shutdown()
        for worker in workers:
            worker.join()
