"""Tensors that torch has just allocated, sent as they are, beside torch.multiprocessing."""

import ctypes
import os
import time

import payloads
import pickling
import queues
from harness import OverMultiprocessing, Row, contest, in_a_fresh_process, interleave
from payloads import sized

from ipcmem.client import native
from ipcmem.sizes import KiB, MiB, format_size

PEER = "torch.multiprocessing"
STORED, STORED_BYTES = 581, 5 * MiB + 112 * KiB  # 2.9 GiB in all


class OverTheDropIn(OverMultiprocessing):
    def __init__(self, client):
        import ipcmem.torch.multiprocessing

        os.environ["IPCMEM_ADDRESS"] = client.address
        self.queues = [ipcmem.torch.multiprocessing.get_context("spawn").Queue() for _ in range(2)]


class Device(payloads.TorchDeviceTensor, queues.OverQueues):
    pass


class DeviceDict(payloads.TorchDeviceDict, queues.OverQueues):
    pass


class TorchDeviceDict(payloads.TorchDeviceDict, OverMultiprocessing):
    pass


class DropInDevice(payloads.TorchDeviceTensor, OverTheDropIn):
    streams = False


class DropInHost(payloads.TorchHostTensor, OverTheDropIn):
    pass


def faster(path, ours, theirs, at_least):
    return Row(f"{path}, hop", ours, PEER, theirs, "us", theirs / ours, at_least)


def host(client):
    hop, _ = contest({"ours": sized(DropInHost(client), MiB), "torch": sized(pickling.TorchHost(), MiB)})
    yield faster("CPU tensor 1 MiB, the drop-in", hop["ours"], hop["torch"], 10)


def device(client):
    ways = {
        "pooled": sized(queues.Device(client), MiB, client.pool("cuda:0")),
        "drop-in": sized(DropInDevice(client), MiB),
        "dict": sized(DeviceDict(client), 64 * KiB),
        "torch dict": sized(TorchDeviceDict(), 64 * KiB),
    }
    for size in (MiB, 64 * MiB):
        ways[size], ways["torch", size] = sized(Device(client), size), sized(pickling.TorchDevice(), size)
    hop, rate = contest(ways)
    for size, least in ((MiB, 3), (64 * MiB, 2.3)):
        yield faster(f"CUDA tensor {format_size(size)}, ipcmem queue", hop[size], hop["torch", size], least)
    path, ours, theirs = "CUDA tensor 1 MiB, ipcmem queue", rate[MiB], rate["torch", MiB]
    yield Row(f"{path}, hop", hop[MiB], "pooled", hop["pooled"], "us", hop[MiB] / hop["pooled"], at_most=1.4)
    yield Row(f"{path}, streaming", ours, PEER, theirs, "/s", ours / theirs, at_least=6)
    yield faster("dict of 200 CUDA tensors of 64 KiB, ipcmem queue", hop["dict"], hop["torch dict"], 5)
    yield faster("CUDA tensor 1 MiB, the drop-in", hop["drop-in"], hop["torch", MiB], 2.5)


def milliseconds(work):
    """Until the GPU has finished it."""
    import torch

    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1e3


def _time_calls(client, results):
    import torch

    queue = client.queue()
    torch.cuda._sleep(1)
    cycles = int(1e8 * 100 / milliseconds(lambda: torch.cuda._sleep(100_000_000)))

    def put_behind_a_kernel():
        torch.cuda._sleep(cycles)
        tensor = torch.ones(MiB // 4, device="cuda")
        started = time.perf_counter()
        queue.put(tensor)
        took = time.perf_counter() - started
        assert queue.get().sum() == MiB // 4
        return took * 1e3

    state = {f"layer{n}": torch.full((STORED_BYTES // 4,), float(n), device="cuda") for n in range(STORED)}
    flat, target = (torch.ones(STORED * STORED_BYTES, dtype=torch.uint8, device="cuda") for _ in range(2))

    def store():
        """Until the copy has finished, so that a reader would not wait."""
        took = milliseconds(lambda: client.store.put("state", state))
        value = client.store["state"]
        assert all(torch.equal(value[name], tensor) for name, tensor in state.items())
        return took

    def read():
        kept = []
        return milliseconds(lambda: kept.append(client.store["state"]))

    results.put(
        interleave(put=put_behind_a_kernel, kernel=lambda: milliseconds(lambda: torch.cuda._sleep(cycles)))
        | interleave(store=store, read=read, flat=lambda: milliseconds(lambda: target.copy_(flat)))
    )


def calls(client):
    took = in_a_fresh_process(_time_calls, client)
    put, kernel, store, flat = (took[name] for name in ("put", "kernel", "store", "flat"))
    yield Row("put behind a 100 ms kernel", put, "the kernel", kernel, "ms", put / kernel, at_most=0.01)
    path = f"store.put of {STORED} CUDA tensors, {format_size(STORED * STORED_BYTES)}"
    yield Row(path, store, "one flat copy", flat, "ms", store / flat, at_most=3)
    yield Row("store.get of the same", took["read"], "one flat copy", flat, "ms", took["read"] / flat)


def _time_copies(client, results):
    import torch

    count, size, stream = 200, 64 * KiB, torch.cuda.Stream()
    sources = torch.randint(0, 256, (count, size + 512), dtype=torch.uint8, device="cuda")[:, :size].unbind()
    buffers = [client.pool("cuda:0").empty(size) for _ in sources]
    copies = [native.Copy(a, a.data_ptr(), size, 0, b._reference) for a, b in zip(sources, buffers, strict=True)]
    column = ctypes.c_uint64 * count
    batch = column(*(b.ptr for b in buffers)), column(*(a.data_ptr() for a in sources)), column(*[size] * count)
    in_stream_order, first, one = (ctypes.c_int * 6)(1), ctypes.c_size_t(0), ctypes.c_size_t(1)
    rest = ctypes.c_size_t(count), in_stream_order, ctypes.byref(first), one, ctypes.c_void_p(stream.cuda_stream)
    driver_batch = ctypes.CDLL("libcuda.so.1").cuMemcpyBatchAsync_v2

    def checked(copy):
        targets = [buffer.torch().zero_() for buffer in buffers]
        took = milliseconds(copy)
        assert torch.equal(torch.stack(targets), torch.stack(sources))
        return took

    queue, pooled = client.queue(), buffers[0]

    def two_streams(item):
        def work():
            torch.cuda._sleep(10_000_000)
            queue.put(item)
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10_000_000)

        took = milliseconds(work)
        queue.get()
        return took

    results.put(
        interleave(
            ours=lambda: checked(lambda: native.copy_into_pool(client._session, copies)),
            driver=lambda: checked(lambda: driver_batch(*batch, *rest)),
            private=lambda: two_streams(sources[0]),
            pooled=lambda: two_streams(pooled),
        )
    )


def copies(client):
    took = in_a_fresh_process(_time_copies, client)
    ours, driver, private, pooled = (took[name] for name in ("ours", "driver", "private", "pooled"))
    yield Row("copy 200 arrays of 64 KiB", ours, "cuMemcpyBatchAsync", driver, "ms", driver / ours)
    yield Row("a put between kernels on two streams", private, "of a pooled buffer", pooled, "ms", private / pooled)
