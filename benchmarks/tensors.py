"""What it costs to copy tensors that torch has allocated into a pool."""

import ctypes
import time

from harness import Row, in_a_fresh_process, interleave

from ipcmem.client.memory.copier import copy_into_pool
from ipcmem.client.memory.copies import Copy
from ipcmem.settings.sizes import KiB, MiB, format_size

STORED, STORED_BYTES = 581, 5 * MiB + 112 * KiB  # 2.9 GiB in all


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
    copies = [Copy(a, a.data_ptr(), size, 0, b._reference) for a, b in zip(sources, buffers, strict=True)]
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

    results.put(
        interleave(
            ours=lambda: checked(lambda: copy_into_pool(client._session, copies)),
            driver=lambda: checked(lambda: driver_batch(*batch, *rest)),
        )
    )


def copies(client):
    ours, driver = in_a_fresh_process(_time_copies, client).values()
    yield Row("copy 200 arrays of 64 KiB", ours, "cuMemcpyBatchAsync", driver, "ms", driver / ours)
