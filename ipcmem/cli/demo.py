"""`ipcmem demo`: a source, a filter and a sink, each a process, joined by multiprocessing queues.

It needs no array library on the GPU: the stages queue plain driver calls there, and never wait for them.
"""

import multiprocessing
import multiprocessing.connection
import signal
import statistics
import sys
import time
from typing import Any

import numpy as np

import ipcmem
from ipcmem.client.memory.base_pool import info_of
from ipcmem.settings.sizes import format_size
from ipcmem.system import driver

_HEIGHT, _WIDTH = 1080, 1920  # of 4-byte pixels
_BANNER = 40  # the rows that the filter paints over
_IN_FLIGHT = 8
_PACED = 200  # frames that go one at a time, to measure the latency


def _colours(number: int) -> tuple[int, int]:
    picture = (number + 1) * 2654435761 % 2**32
    return picture, picture ^ 0xFFFFFFFF


def _paint(frame: "ipcmem.Buffer", rows: int, colour: int) -> None:
    if frame.pool.kind == "device":
        with driver.context(driver.ordinal_of(str(info_of(frame.pool).device))):
            driver.call("cuMemsetD32Async", frame.ptr, colour, rows * _WIDTH, 0)
    else:
        frame.numpy()[:rows] = colour


def _source(pool: "ipcmem.Pool", frames: int, output: Any, credits: Any) -> None:
    for number in range(_PACED + frames):
        credits.acquire()
        frame = pool.empty((_HEIGHT, _WIDTH), "uint32", timeout=None)
        _paint(frame, _HEIGHT, _colours(number)[0])
        output.put((number, time.monotonic(), frame))
    output.put(None)


def _filter(source: Any, output: Any) -> None:
    for number, sent, frame in iter(source.get, None):
        _paint(frame, _BANNER, _colours(number)[1])
        output.put((number, sent, frame))
    output.put(None)


def _is_right(number: int, frame: "ipcmem.Buffer", staging: "ipcmem.Buffer | None") -> bool:
    if staging is None:
        pixels = frame.numpy()
    else:
        with driver.context(driver.ordinal_of(str(info_of(frame.pool).device))):
            driver.call("cuMemcpyDtoH", staging.ptr, frame.ptr, frame.nbytes)
        pixels = staging.numpy()
    parts = zip((pixels[_BANNER:], pixels[:_BANNER]), _colours(number), strict=True)
    return all(np.min(part) == colour == np.max(part) for part, colour in parts)


def _sink(client: "ipcmem.Client", on_gpu: bool, source: Any, credits: Any, report: Any) -> None:
    staging = client.pool("pinned").empty((_HEIGHT, _WIDTH), "uint32") if on_gpu else None
    right, latencies, started = 0, [], 0.0
    for expected, (number, sent, frame) in enumerate(iter(source.get, None)):
        frame.wait()
        if number < _PACED:
            latencies.append(time.monotonic() - sent)
        right += number == expected and _is_right(number, frame, staging)
        if number == _PACED - 1:
            started = time.monotonic()
            for _ in range(_IN_FLIGHT - 1):
                credits.release()
        credits.release()
    report.put((right, statistics.median(latencies), time.monotonic() - started))


def _best_pool(client: "ipcmem.Client") -> "ipcmem.Pool":
    try:
        return client.pool("cuda:0")
    except ipcmem.CudaUnavailable as error:
        print(f"No GPU, so the frames are in host memory. {error}")
        return client.pool("host")


def _join(stages: list[Any]) -> bool:
    """Returns whether all succeeded, and ends the others as soon as one fails."""
    running = {stage.sentinel: stage for stage in stages}
    try:
        while running:
            for sentinel in multiprocessing.connection.wait(list(running)):
                stage = running.pop(sentinel)
                stage.join()
                if stage.exitcode:
                    print(f"ipcmem: the {stage.name} stage ended with code {stage.exitcode}", file=sys.stderr)
                    return False
        return True
    finally:
        for stage in running.values():
            stage.kill()
            stage.join()


def run(frames: int, memory: str | None) -> int:
    if memory is not None and memory not in ("host", "pinned") and not memory.startswith("cuda"):
        raise ValueError(f'--memory must be "host", "pinned" or "cuda:N", not {memory!r}')
    spawn = multiprocessing.get_context("spawn")
    with ipcmem.Daemon() as daemon:
        client = ipcmem.connect(daemon.address)
        pool = _best_pool(client) if memory is None else client.pool(memory)
        raw, painted, report, credits = spawn.Queue(), spawn.Queue(), spawn.SimpleQueue(), spawn.Semaphore(1)
        stages = [
            spawn.Process(name="source", target=_source, args=(pool, frames, raw, credits)),
            spawn.Process(name="filter", target=_filter, args=(raw, painted)),
            spawn.Process(name="sink", target=_sink, args=(client, pool.kind == "device", painted, credits, report)),
        ]
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the stages inherit this, and `_join` ends them
        for stage in stages:
            stage.start()
        signal.signal(signal.SIGINT, handler)
        if not _join(stages):
            return 1
        right, latency, seconds = report.get()
        left = pool.stats().used
    total, size, rate = _PACED + frames, _HEIGHT * _WIDTH * 4, frames / seconds
    print(f"pipeline  source -> filter -> sink: three processes, {_WIDTH}x{_HEIGHT} frames of {format_size(size)}")
    print(f"memory    {pool.kind} (pool {pool.name!r}), {format_size(left)} still in use at the end")
    print(f"checked   {right} of {total} frames right, in every pixel")
    print(f"rate      {rate:,.0f} frames/s, {rate * size / 1e9:.1f} GB/s, painting and checking included")
    print(f"latency   {latency * 1e6:,.0f} us from source to sink (median of {_PACED} frames sent one at a time)")
    return 0 if right == total else 1
