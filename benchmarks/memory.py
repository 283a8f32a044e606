"""Allocation, the rate of pinned memory, and what the daemon itself costs."""

import contextlib
import functools
import gc
import mmap
import os
import resource
import subprocess
import time
import timeit
from pathlib import Path
from queue import Empty

import numpy as np
from harness import Row, interleave, spawn

import ipcmem
from ipcmem import protocol
from ipcmem.client.transport.link import Link
from ipcmem.settings.address import Address
from ipcmem.settings.sizes import GiB, KiB, MiB
from ipcmem.system import driver


def allocation(client):
    pool = client.pool("host")

    def nanoseconds(statement):
        names = {"pool": pool, "np": np, "gc": gc}
        return timeit.timeit(statement, "gc.enable()", number=100_000, globals=names) * 1e4

    for alive in (0, 100_000):
        held = [pool.empty(4 * KiB) for _ in range(alive)]
        found = interleave(
            ours=lambda: nanoseconds('pool.empty(4096, "uint8")'),
            numpy=lambda: nanoseconds('np.empty(4096, "uint8")'),
        )
        path = f"empty and drop, 4 KiB, {len(held):,} buffers alive"
        yield Row(path, found["ours"], "np.empty", found["numpy"], "ns", found["ours"] / found["numpy"], at_most=5)


def _send_pinned(pools, size, queue):
    for pool in pools:
        queue.put(pool.zeros(size))


def pinned(client):
    size, queue, backings = 256 * MiB, spawn.SimpleQueue(), ("memfd", "mempool")
    pools = [client.register_pool(name, kind="pinned", backing=name, capacity=size) for name in backings]
    sender = spawn.Process(target=_send_pinned, args=(pools, size, queue))
    sender.start()
    received = {name: queue.get() for name in backings}
    sender.join()
    with driver.context(0):
        target, plain = driver.call("cuMemAlloc", size), driver.call("cuMemHostAlloc", size, 0)

        def gigabytes_per_second(address):
            started = time.perf_counter()
            for _ in range(4):
                driver.call("cuMemcpyHtoDAsync", target, address, size, 0)
            driver.call("cuStreamSynchronize", 0)
            return 4 * size / (time.perf_counter() - started) / 1e9

        addresses = {"plain": plain, **{name: buffer.ptr for name, buffer in received.items()}}
        rate = interleave(**{name: functools.partial(gigabytes_per_second, at) for name, at in addresses.items()})
        driver.call("cuMemFree", target)
        driver.call("cuMemFreeHost", plain)
    for name in backings:
        path = f"received pinned buffer to the GPU, {name}"
        yield Row(path, rate[name], "cuMemHostAlloc", rate["plain"], "GB/s", rate[name] / rate["plain"], 0.95)


def cpu_seconds(*pids):
    return sum(map(_cpu_seconds, pids))


def _cpu_seconds(pid):
    threads = Path(f"/proc/{pid}/task").iterdir()
    if Path(f"/proc/{pid}/schedstat").exists():
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_mebibytes(*pids):
    return sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids) * resource.getpagesize() / 2**20


def pids_of(daemon):
    """The holder's and the server's."""
    with contextlib.closing(Link(Address.parse(daemon.address), float("inf"), protocol.Hello())) as link:
        return daemon.pid, link.call(protocol.GetStatus()).server_pid


def _gpu_mebibytes():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split()))


def new(client):
    """Taking 1 GiB that the pool does not have, and writing a byte to each page."""
    pool = client.pool("host")

    def milliseconds(make):
        pool.trim()
        started = time.perf_counter()
        (array := make())[:: mmap.PAGESIZE] = 1
        elapsed = (time.perf_counter() - started) * 1e3
        assert array[-mmap.PAGESIZE] == 1
        return elapsed

    def standard():
        with open(os.memfd_create("peer"), "wb") as file:  # what shared_memory maps, without its name
            file.truncate(GiB)
            return np.frombuffer(mmap.mmap(file.fileno(), GiB, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE), "uint8")

    took = interleave(
        5, ours=lambda: milliseconds(lambda: pool.empty(GiB).numpy()), peer=lambda: milliseconds(standard)
    )
    path, peer = "1 GiB of new host memory", "mmap with MAP_POPULATE"
    yield Row(path, took["ours"], peer, took["peer"], "ms", took["peer"] / took["ours"], at_least=2)


def daemon(_client):
    try:
        driver.uuid_of(0)
        names = ["host", "pinned", "cuda:0"]
    except ipcmem.CudaUnavailable:
        names = ["host"]
    on_gpu = _gpu_mebibytes() if "cuda:0" in names else 0
    with ipcmem.Daemon() as daemon:
        client, pids = ipcmem.connect(daemon.address), pids_of(daemon)
        held = [client.pool(name).empty(size) for name in names for size in (4 * KiB, MiB) for _ in range(100)]
        client.queue()
        before, started = cpu_seconds(*pids), time.monotonic()
        queue, own_before = client.queue(), time.process_time()
        with contextlib.suppress(Empty):
            queue.get(timeout=5)
        blocked = (time.process_time() - own_before) / (time.monotonic() - started) * 100
        cpu = (cpu_seconds(*pids) - before) / (time.monotonic() - started) * 100
        resident = resident_mebibytes(*pids)
        path = f"daemon with {len(held)} buffers in {', '.join(names)}"
        yield Row(f"{path}: resident", resident, "limit", 100, "MiB", resident / 100, at_most=1)
        yield Row(f"{path}: idle CPU", cpu, "limit", 1, "%", cpu, at_most=1)
        yield Row("a process blocked in get: CPU", blocked, "limit", 1, "%", blocked, at_most=1)
        if "cuda:0" in names:
            extra = _gpu_mebibytes() - on_gpu - client.pool("cuda:0").stats().reserved / MiB
            yield Row(
                "daemon: GPU memory beyond its pools",
                extra,
                "limit",
                50,
                "MiB",
                max(extra, 0) / 50,
                at_most=1,
            )
