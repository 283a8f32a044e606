"""Every public call that can touch the GPU, for running beside a receive that is pending."""

import asyncio
import contextlib
import copy
import os
import pickle
import threading
import time

import cupy
import numpy as np
import torch

import ipcmem
import ipcmem.torch
import ipcmem.torch.multiprocessing
from tests.gpu import kernels
from tests.support import KiB, MiB, dumps, in_a_child, succeeds, wait_until


def fresh(value, shape=(64, KiB)):
    return torch.empty(shape, device="cuda").fill_(value)


def check(array, value):
    """With no kernel of torch's: loading one would wait for the receive."""
    array = array.copy_to_host() if isinstance(array, ipcmem.Buffer) else array.detach().cpu().numpy()
    assert array.size and (array == value).all()


class Calls:
    """Each method is one check. Sends name `stream`, which may be None, and so do the buffers where they must."""

    def __init__(self, address, stream):
        os.environ["IPCMEM_ADDRESS"] = address
        self._named, self._client = {"stream": stream}, ipcmem.connect()
        self._download, self._module = torch.empty(KiB, pin_memory=True), torch.nn.Linear(8, 8, device="cuda")
        self._module.bias.data.fill_(3)
        self._core_stream, self._removals = kernels.side_stream(), []
        torch.cuda.Stream(), check(fresh(1), 1)

    def _buffer(self, value, pool="cuda:0"):
        pool = self._client.pool(pool) if isinstance(pool, str) else pool
        buffer = pool.empty(KiB, "float32", **self._named)
        buffer.torch().fill_(value)
        return buffer

    def _item(self, value):
        pooled = self._client.pool("cuda:0").empty(KiB, "float32").torch().fill_(value)
        self._download.copy_(fresh(value, KiB), non_blocking=True)
        return [fresh(value), fresh(value)[:, ::2], pooled, self._buffer(value), self._download]

    def _check(self, item, value):
        for part in item:
            check(part.torch() if isinstance(part, ipcmem.Buffer) else part, value)

    def put_and_get(self):
        for pool in (None, "pinned", "host"):
            (queue := self._client.queue(pool=pool)).put(self._item(1), **self._named)
            self._check(queue.get(), 1)

    def put_nowait_and_get_batch(self):
        (queue := self._client.queue()).put_nowait([fresh(2, KiB) for _ in range(100)], **self._named)
        ipcmem.wait([queue])
        self._check(queue.get_batch(4)[0][::20], 2)

    def claims(self):
        queue = self._client.queue()
        queue.put(self._buffer(3), **self._named)
        for failure in (KeyError, None):
            with contextlib.suppress(KeyError), queue.claim() as buffer:
                if self._named["stream"]:
                    buffer.use_stream(self._named["stream"])
                check(buffer.torch(), 3)
                if failure:
                    raise failure
        wait_until(lambda: not queue.stats().claims)

    def on_a_loop(self):
        async def exchange(queue, topic, subscription):
            await queue.aput(self._item(4), **self._named)
            self._check(await queue.aget(), 4)
            await topic.apublish(self._item(5), **self._named)
            self._check(await subscription.aget(), 5)

        asyncio.run(exchange(self._client.queue(), topic := self._client.topic(), topic.subscribe()))

    def publish(self):
        with (topic := self._client.topic()).subscribe() as subscription:
            topic.publish(self._item(6), **self._named)
            self._check(subscription.get(), 6)

    def share_and_pickle(self):
        self._check(pickle.loads(pickle.dumps(self._client.share(self._item(7), **self._named))), 7)
        arrived = pickle.loads(dumps(self._buffer(8)))
        assert arrived.wait() and arrived.ready
        check(arrived.torch(), 8)

    def store(self):
        self._client.store.put("value", self._item(9), **self._named)
        self._check(self._client.store.pop("value"), 9)
        self._client.store.put("value", self._buffer(1), **self._named)
        check(self._client.store.pop("value").torch(), 1)

    def modules(self):
        ipcmem.torch.share_module(self._client, "module", self._module, **self._named)
        check(ipcmem.torch.load_module(self._client, "module").bias, 3)
        del self._client.store["module"]

    def every_backing(self):
        for kind, backing in (("device", "virtual"), ("device", "mempool"), ("pinned", "memfd"), ("pinned", "mempool")):
            pool = self._client.register_pool(f"{kind} {backing}", kind=kind, backing=backing, capacity=16 * MiB)
            check(pool.zeros(KiB, **self._named), 0)
            check(pool.copy_from(fresh(2)[:, ::2], **self._named), 2)
            check(pool.copy_from(np.ones(KiB), **self._named)[::2], 1)
            assert pool.stats().reserved

    def views(self):
        buffer = self._buffer(2)
        check(ipcmem.buffer_of(buffer.torch()), 2)
        assert float(buffer[0]) == 2
        check(copy.deepcopy(buffer).torch(), 2)
        check(torch.from_dlpack(buffer), 2)
        assert cupy.asarray(buffer).data.ptr == buffer.cupy().data.ptr == int(buffer.cuda_core().handle) == buffer.ptr
        buffer.allocation_handle().close()
        self._client.pool("cuda:0").memory_resource().allocate(KiB, stream=self._core_stream).close()

    def the_drop_in(self):
        context = ipcmem.torch.multiprocessing.get_context("spawn")
        (ours, theirs), queue = context.Pipe(), context.Queue()
        for put, get in ((queue.put, queue.get), (ours.send, theirs.recv)):
            put(sent := fresh(1))
            check(get(), 1)
            put({"again": sent.fill_(2)})
            check(get()["again"], 2)
            ipcmem.buffer_of(sent)

    def moving_in_place(self):
        if self._named["stream"] is None:  # it takes no stream
            check(ipcmem.torch.share_memory_(fresh(4)), 4)

    def drops_and_a_fork(self):
        pinned = self._client.pool("pinned").zeros(KiB)
        for _ in range(300):
            self._client.pool("cuda:0").empty(KiB).torch()
        with ipcmem.capturing():
            self._buffer(1)
        assert succeeds(in_a_child(len, pinned))
        time.sleep(0.2)  # for the background thread

    def memory_going_back(self):
        segments, pools = self._client._session.segments, [pool for pool in self._client.pools() if " " in pool.name]
        self._removals = [threading.Thread(target=self._client.remove_pool, args=(pool,)) for pool in pools]
        for thread in self._removals:
            thread.start()
        wait_until(lambda: len(segments._retired) >= 3)
        time.sleep(0.3)  # for the background thread


def run_all(address, stream, pending_receive):
    """Nothing of ipcmem's is warm: each first use happens beside the receive too."""
    calls, failed = Calls(address, stream), []
    for name in [name for name in vars(Calls) if not name.startswith("_")]:
        try:
            with pending_receive():
                getattr(calls, name)()
        except AssertionError as error:
            failed.append(f"{name}: {error!r}")
        ipcmem.synchronize()
    for thread in calls._removals:
        thread.join()
    wait_until(lambda: not calls._client._session.segments._retired)
    assert not failed, "\n".join(failed)
