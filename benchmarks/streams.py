"""Sends beside the program's other streams, and beside torch.multiprocessing."""

import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from harness import Row, in_a_fresh_process, interleave, spawn
from tensors import milliseconds

from ipcmem.settings.sizes import GiB, MiB

PEER, DROP_IN, NAMED = "torch.multiprocessing", "the drop-in", "the queue with stream="
THREADS = 4


def _kernel(ms):
    """Returns a function that queues a kernel of that length."""
    import torch

    torch.cuda._sleep(1)
    cycles = int(1e8 * ms / milliseconds(lambda: torch.cuda._sleep(100_000_000)))
    return lambda: torch.cuda._sleep(cycles)


def _answer(queue, answers):
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        while (result := queue.get()) is not None:
            last = result[-1].item()
            del result
            answers.put(last)


def _consume(lanes):
    with ThreadPoolExecutor(len(lanes)) as threads:
        list(threads.map(_answer, *zip(*lanes, strict=True)))


class Lane:
    """Takes a 1 MiB result to a thread of the consumer, which reads it and answers through a queue of the same kind."""

    def __init__(self, client, way):
        import torch.multiprocessing

        import ipcmem.torch.multiprocessing

        module = torch.multiprocessing if way == PEER else ipcmem.torch.multiprocessing
        # Of torch's two queues this is the faster, since it has no thread.
        make = client.queue if way == NAMED else module.get_context("spawn").SimpleQueue
        self.torch, self.way, self.queue, self.answers = torch, way, make(), make()

    def exchange(self, number):
        options = {"stream": self.torch.cuda.current_stream()} if self.way == NAMED else {}
        self.queue.put(self.torch.full((MiB // 4,), float(number), device="cuda"), **options)
        assert self.answers.get() == number


def _compare(client, count, measure):
    """Each way has so many lanes."""
    os.environ["IPCMEM_ADDRESS"] = client.address
    ways = {way: [Lane(client, way) for _ in range(count)] for way in (PEER, DROP_IN, NAMED)}
    lanes = [lane for each in ways.values() for lane in each]
    (consumer := spawn.Process(target=_consume, args=([(lane.queue, lane.answers) for lane in lanes],))).start()
    try:
        return interleave(**{way: lambda each=each: measure(each) for way, each in ways.items()})
    finally:
        for lane in lanes:
            lane.queue.put(None)
        consumer.join()


def _time_upload(client, results):
    import torch

    source, side = torch.empty(GiB, dtype=torch.uint8, pin_memory=True), torch.cuda.Stream()
    target = torch.empty_like(source, device="cuda")

    def exchange(lane, number):
        with torch.cuda.stream(side):
            target.copy_(source, non_blocking=True)
        started = time.perf_counter()
        lane.exchange(number)
        took = time.perf_counter() - started
        side.synchronize()
        return took * 1e6

    results.put(_compare(client, 1, lambda lanes: statistics.median(exchange(lanes[0], n) for n in range(7))))


def _time_threads(client, results):
    import torch

    kernel, streams, steps = _kernel(2), [torch.cuda.Stream() for _ in range(THREADS)], 40
    barrier, threads = threading.Barrier(THREADS), ThreadPoolExecutor(THREADS)

    def work(lane, stream):
        barrier.wait()
        with torch.cuda.stream(stream):
            for number in range(steps):
                kernel()
                lane.exchange(number)

    def per_second(lanes):
        started = time.perf_counter()
        list(threads.map(work, lanes, streams))
        return THREADS * steps / (time.perf_counter() - started)

    results.put(_compare(client, THREADS, per_second))


def _time_two_kernels(client, results):
    import torch

    kernel, side, queue, result = _kernel(5), torch.cuda.Stream(), client.queue(), torch.ones(MiB // 4, device="cuda")

    def between(**options):
        def work():
            kernel()
            queue.put(result, **options)
            with torch.cuda.stream(side):
                kernel()

        took = milliseconds(work)
        assert torch.equal(queue.get(), result)
        return took

    named = torch.cuda.current_stream()
    results.put(interleave(named=lambda: between(stream=named), default=between, one=lambda: milliseconds(kernel)))


def upload(client):
    took = in_a_fresh_process(_time_upload, client)
    for way in (DROP_IN, NAMED):
        yield Row(
            f"a result beside a 1 GiB upload, {way}", took[way], PEER, took[PEER], "us", took[PEER] / took[way], 2
        )


def threads(client):
    rate = in_a_fresh_process(_time_threads, client)
    for way in (DROP_IN, NAMED):
        path = f"{THREADS} threads with a stream each and 2 ms kernels, {way}"
        yield Row(path, rate[way], PEER, rate[PEER], "/s", rate[way] / rate[PEER], at_least=1)


def two_kernels(client):
    named, default, one = in_a_fresh_process(_time_two_kernels, client).values()
    path = "a put between two 5 ms kernels on two streams"
    yield Row(f"{path}, with stream=", named, "one kernel", one, "ms", named / one, at_most=1.05)
    yield Row(f"{path}, by default", default, "one kernel", one, "ms", default / one)
