"""Executors, joblib and services, each beside its original."""

import concurrent.futures
import contextlib
import functools
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
from harness import MiB, Row, in_a_fresh_process, interleave, join_all, spawn

import ipcmem

fork = multiprocessing.get_context("fork")
EXECUTORS = {"ours": ipcmem.ProcessPoolExecutor, "standard": concurrent.futures.ProcessPoolExecutor}
WORKERS = min(len(os.sched_getaffinity(0)), 4)
TINY_TASKS = 100_000
CALLERS, CALLING_PROCESSES, BATCH = 64, 8, 32


def _on_its_daemon(benchmark):
    @functools.wraps(benchmark)
    def run(client):
        with mock.patch.dict(os.environ, IPCMEM_ADDRESS=client.address):
            yield from benchmark(client)

    return run


def _seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def _median_microseconds(function, count):
    return statistics.median(_seconds(function) for _ in range(count)) * 1e6


def _on_executors(measure, rounds):
    with contextlib.ExitStack() as stack:
        executors = {name: stack.enter_context(kind(WORKERS, fork)) for name, kind in EXECUTORS.items()}
        return interleave(rounds, **{name: functools.partial(measure, each) for name, each in executors.items()})


def _on_backends(measure, rounds):
    import joblib

    import ipcmem.joblib  # noqa: F401

    def on(backend):
        return lambda: measure(joblib.Parallel(WORKERS, backend, return_as="generator"), joblib.delayed)

    return interleave(rounds, ours=on("ipcmem"), loky=on("loky"))


def _faster(path, found, peer, unit, at_least=None):
    (theirs,) = (figure for name, figure in found.items() if name != "ours")
    return Row(path, found["ours"], peer, theirs, unit, theirs / found["ours"], at_least)


def add_one(array):
    return array + 1


def add_one_in_place(array):
    array += 1
    return array


def nothing():
    pass


def square(number):
    return number * number


@_on_its_daemon
def large(client):
    """Each task has an array of its own, reads it and writes another. The program reads one word of each page."""
    arrays = [np.full(64 * MiB // 8, number, np.float64) for number in range(8)]

    def milliseconds_each(results):
        started = time.perf_counter()
        for number, result in enumerate(results()):
            assert result[::512].min() == number + 1
        return (time.perf_counter() - started) / len(arrays) * 1e3

    for function, name, target in (add_one, "", 5), (add_one_in_place, ", changed in place", None):
        found = _on_executors(lambda pool, f=function: milliseconds_each(lambda: pool.map(f, arrays)), 5)
        yield _faster(f"a task with 64 MiB each way{name}", found, "the standard executor", "ms", target)
    found = _on_backends(lambda run, delayed: milliseconds_each(lambda: run(map(delayed(add_one), arrays))), 5)
    yield _faster("a joblib task with 64 MiB each way", found, "loky", "ms", 3)


@_on_its_daemon
def small(client):
    found = _on_executors(lambda pool: _median_microseconds(lambda: pool.submit(nothing).result(), 1000), 9)
    yield _faster("an empty task's round trip", found, "the standard executor", "µs", 3)

    def microseconds_each(results):
        started = time.perf_counter()
        assert list(results()) == [number * number for number in range(TINY_TASKS)]
        return (time.perf_counter() - started) / TINY_TASKS * 1e6

    numbers = range(TINY_TASKS)
    found = _on_executors(lambda pool: microseconds_each(lambda: pool.map(square, numbers)), 3)
    yield _faster(f"each of {TINY_TASKS:,} tiny tasks", found, "the standard executor", "µs", 3)
    found = _on_backends(lambda run, delayed: microseconds_each(lambda: run(map(delayed(square), numbers))), 15)
    yield _faster(f"each of {TINY_TASKS:,} tiny joblib tasks", found, "loky", "µs", 1)


_STARTS = """
import multiprocessing, time, numpy
from {} import ProcessPoolExecutor
for _ in range(6):
    started = time.perf_counter()
    with ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as pool:
        assert pool.submit(abs, -3).result() == 3
    print((time.perf_counter() - started) * 1e3)
"""


def _time_starts(module):
    return list(map(float, subprocess.check_output([sys.executable, "-c", _STARTS.format(module)]).split()))


@_on_its_daemon
def start(client):
    """From making the executor to the end of its shutdown, in a small program. Its first also connects."""
    runs = [{"ours": _time_starts("ipcmem"), "standard": _time_starts("concurrent.futures")} for _ in range(16)][1:]
    for which, path in (slice(1), "as a process's first executor"), (slice(1, None), "as a later one"):
        ours, theirs = (statistics.median(ms for run in runs for ms in run[name][which]) for name in EXECUTORS)
        path = f"forking 4 workers for one task, {path}"
        yield Row(path, ours, "the standard executor", theirs, "ms", ours / theirs, at_most=2)


def _answer(pool, request):
    reply = pool.empty(MiB)
    reply.numpy()[0] = request.numpy()[0]
    return reply


def _serve_both(pool, service, requests, replies):
    answer = functools.partial(_answer, pool)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(service.serve, answer)
        for request in requests:
            replies.put(answer(request))


def service_call(client):
    pool, service, requests, replies = client.pool("host"), client.service(), client.queue(), client.queue()
    server = spawn.Process(target=_serve_both, args=(pool, service, requests, replies))
    server.start()

    def over_queues(request):
        requests.put(request)
        return replies.get()

    def round_trip(call):
        request = pool.empty(MiB)
        request.numpy()[0] = 7
        assert call(request).numpy()[0] == 7

    def by(call):
        return lambda: _median_microseconds(functools.partial(round_trip, call), 10_000)

    found = interleave(call=by(service.call), queues=by(over_queues))
    service.shutdown()
    requests.shutdown()
    join_all([server])
    path = "service.call, a 1 MiB buffer each way"
    yield Row(path, found["call"], "two queues", found["queues"], "µs", found["call"] / found["queues"], at_most=2.5)


def _image(number):
    return np.random.default_rng(number).integers(0, 256 - 3 * number, (224, 224, 3), np.uint8)


def _classifier():
    import torch

    sys.path.insert(0, str(Path(__file__).parents[1] / "client"))
    from split_network import resnet50

    torch.manual_seed(0)
    network = resnet50().cuda().eval()

    @torch.inference_mode()
    def classify(images):
        batch = torch.from_numpy(np.stack(images)).cuda().permute(0, 3, 1, 2).float() / 255
        return network(batch).cpu().numpy()

    return classify


def _call_until_shut_down(services, numbers, expected):
    def call(number):
        image = _image(number)
        for service in services:
            with contextlib.suppress(ipcmem.ShutDown):
                while True:
                    assert np.abs(service.call(image) - expected[number]).max() < 0.02 * np.abs(expected[number]).max()

    with concurrent.futures.ThreadPoolExecutor(len(numbers)) as threads:
        list(threads.map(call, numbers))


def _serve_network(client, results):
    """The same process and function, alone and as the server in turn. Each rate is that of a round's later batches."""
    classify, images, rounds, warm_up, timed = _classifier(), list(map(_image, range(CALLERS))), 21, 10, 40
    halves = images[:BATCH], images[BATCH:]
    services, expected = [client.service() for _ in range(rounds + 1)], np.concatenate(list(map(classify, halves)))
    shares = [range(first, CALLERS, CALLING_PROCESSES) for first in range(CALLING_PROCESSES)]
    callers = [spawn.Process(target=_call_until_shut_down, args=(services, share, expected)) for share in shares]
    for caller in callers:
        caller.start()

    def alone():
        return timed * BATCH / _seconds(lambda: [classify(halves[number % 2]) for number in range(timed)])

    def served():
        service, marks = services.pop(0), []
        while service.stats().items < CALLERS:
            time.sleep(0.005)

        def counted(batch):
            marks.append((time.perf_counter(), len(batch)))
            if len(marks) > warm_up + timed:
                service.shutdown()
            return classify(batch)

        service.serve(counted, batch=BATCH)
        (started, _), (ended, _) = marks[warm_up], marks[warm_up + timed]
        return math.fsum(count for _, count in marks[warm_up : warm_up + timed]) / (ended - started)

    results.put(interleave(rounds, alone=alone, served=served))
    join_all(callers)


def network(client):
    found = in_a_fresh_process(_serve_network, client)
    path = f"a ResNet-50 for {CALLERS} callers of one image each, batch={BATCH}"
    yield Row(path, found["served"], "one process", found["alone"], "images/s", found["served"] / found["alone"], 0.9)
