"""What a pool reserves, and how long an allocation takes, when sizes vary."""

import collections
import contextlib
import functools
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from harness import Row, spawn

from ipcmem.settings.sizes import KiB, MiB

ROUNDS = 3
PASSES = 3  # over each trace: the first starts with an empty pool, and the last is warm
SLOW_SECONDS = 50e-6  # an allocation that grew the pool took longer


class Figures(NamedTuple):
    """Of the first pass, unless they say otherwise. Sizes are in MiB and times in microseconds."""

    live: float
    reserved: float  # the most in any pass
    median: float
    mean: float
    worst: float  # the 99.9th percentile
    warm_mean: float
    warm_worst: float


TIMES = {"median": "median", "mean": "mean", "worst": "p99.9", "warm_mean": "warm mean", "warm_worst": "warm p99.9"}


def traces():
    """By name: the sizes, and how many buffers stay alive."""
    rng, rising = random.Random(1), list(range(MiB, 32 * MiB, 16 * KiB))
    phases = (256 * KiB, MiB), (16 * MiB, 32 * MiB)
    return {
        "random": ([rng.randrange(MiB, 32 * MiB) for _ in range(3000)], 8),
        "rising": (rising, 8),
        "falling": (rising[::-1], 8),
        "alternating": ([rng.randrange(*phases[number // 100 % 2]) for number in range(3000)], 8),
        "wide": ([int(2 ** rng.uniform(12, 25)) for _ in range(3000)], 64),
        "fixed": ([1080 * 1920 * 3] * 3000, 32),
    }


def _replay(name, allocate, reserved):
    (sizes, depth), passes, live, most = traces()[name], [], 0, 0
    for _ in range(PASSES):
        held, times = collections.deque(maxlen=depth), []
        for size in sizes:
            started = time.perf_counter()
            array = allocate(size)
            times.append(time.perf_counter() - started)
            if times[-1] > SLOW_SECONDS:
                most = max(most, reserved())
            live = max(live, size + sum(other.nbytes for other in held))
            held.append(array)
            del array
        passes.append(sorted(seconds * 1e6 for seconds in times))
    first, warm = ((statistics.mean(times), times[int(len(times) * 0.999)]) for times in (passes[0], passes[-1]))
    return Figures(live / MiB, max(most, reserved()) / MiB, statistics.median(passes[0]), *first, *warm)


def _with_ipcmem(client, kind, name):
    pool = client.register_pool("sizes", kind=kind)
    if kind == "host":
        figures = _replay(name, lambda size: pool.empty(size).numpy(), lambda: pool.stats().reserved)
    else:
        import torch

        # By the driver's count, which includes the rounding of each segment to whole granules.
        free = torch.cuda.mem_get_info()[0]
        figures = _replay(name, lambda size: pool.empty(size).torch(), lambda: free - torch.cuda.mem_get_info()[0])
    client.remove_pool(pool)
    return figures


def _with_torch(name):
    import torch

    figures = _replay(
        name, functools.partial(torch.empty, dtype=torch.uint8, device="cuda"), torch.cuda.memory_reserved
    )
    torch.cuda.empty_cache()
    return figures


def _configure(expandable):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{expandable}"


def _medians(name, **rivals):
    """After one round, on another trace, that starts each process's libraries."""
    rounds = [{who: rival(trace) for who, rival in rivals.items()} for trace in ["fixed", *[name] * ROUNDS]][1:]
    return [Figures(*map(statistics.median, zip(*(found[who] for found in rounds), strict=True))) for who in rivals]


def host(client):
    pool = client.pool("host")
    for name in traces():
        (ours,) = _medians(name, ours=functools.partial(_with_ipcmem, client, "host"))
        bound = (2 * ours.live + 64) / ours.live
        yield Row(
            f"{name}: reserved",
            ours.reserved,
            "live",
            ours.live,
            "MiB",
            ours.reserved / ours.live,
            at_most=round(bound, 2),
        )
        request = statistics.median(_microseconds(pool.stats) for _ in range(200))
        for field, label in TIMES.items():
            figure = getattr(ours, field)
            yield Row(f"{name}: {label}", figure, "a request to the daemon", request, "us", figure / request)


def _microseconds(call):
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1e6


def device(client):
    with contextlib.ExitStack() as stack:

        def in_a_process(expandable, *call):
            process = stack.enter_context(ProcessPoolExecutor(1, spawn, _configure, (expandable,)))
            return lambda name: process.submit(*call, name).result()

        rivals = {
            "ours": in_a_process(False, _with_ipcmem, client, "device"),
            "expandable": in_a_process(True, _with_torch),
            "default": in_a_process(False, _with_torch),
        }
        for name in traces():
            ours, expandable, default = _medians(name, **rivals)
            peers = {"live": ours.live, "torch, expandable": expandable.reserved, "torch, default": default.reserved}
            for peer, theirs in peers.items():
                most = None if peer == "live" or name in ("falling", "wide") else 1.3  # docs/performance.md says why
                yield Row(f"{name}: reserved", ours.reserved, peer, theirs, "MiB", ours.reserved / theirs, at_most=most)
            for field, label in TIMES.items():
                figure, theirs = getattr(ours, field), getattr(expandable, field)
                yield Row(f"{name}: {label}", figure, "torch, expandable", theirs, "us", figure / theirs)
