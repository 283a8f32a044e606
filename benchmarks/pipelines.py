"""Batches, waiting for many readers, and asyncio."""

import asyncio
import multiprocessing.connection
import statistics
import tempfile
import time

import payloads
import zmq
import zmq.asyncio
from harness import KiB, MiB, Row, Way, contest, in_a_fresh_process, interleave, join_all, spawn
from payloads import sized

import ipcmem

_READERS = 64
_LINEAR = 3  # quadratic would be 10; the garbage collector's share rises until some 10,000 tasks are alive


def batches(client):
    q, pool = client.queue(maxsize=32), client.pool("host")

    def nanoseconds_each(make, take):
        times = []
        for _ in range(500):
            for number in range(32):
                q.put(make(number))
            started = time.perf_counter()
            items = take()
            times.append(time.perf_counter() - started)
            assert len(items) == 32
        return statistics.median(times) / 32 * 1e9

    for label, make in ("4 KiB buffers", lambda _: pool.empty(4 * KiB)), ("small integers", int):
        found = interleave(
            batch=lambda make=make: nanoseconds_each(make, lambda: q.get_batch(32)),
            single=lambda make=make: nanoseconds_each(make, lambda: [q.get() for _ in range(32)]),
        )
        ratio = found["batch"] / found["single"]
        yield Row(f"get_batch of 32 {label}, per item", found["batch"], "get", found["single"], "ns", ratio, at_most=1)


class _OverMany(Way):
    """Each message takes the next of 64 channels, and the receiver waits on them all."""

    streams = False

    def make(self, number):
        return number

    def check(self, message, number):
        assert message == number

    def put(self, number):
        self.senders[number % _READERS](number)


class OverManyQueues(_OverMany):
    def __init__(self, client):
        self.queues = [[client.queue() for _ in range(_READERS)] for _ in range(2)]

    def open(self, side):
        self.senders, self.readers = [q.put for q in self.queues[side]], self.queues[1 - side]

    def get(self):
        return ipcmem.wait(self.readers)[0].get()


class _OverPipes(_OverMany):
    def __init__(self):
        self.pipes = [spawn.Pipe() for _ in range(_READERS)]

    def open(self, side):
        self.readers = [pipe[side] for pipe in self.pipes]
        self.senders = [connection.send for connection in self.readers]

    def get(self):
        return multiprocessing.connection.wait(self.readers)[0].recv()


def _cpu_percent(work):
    before, started = time.process_time(), time.monotonic()
    work()
    return (time.process_time() - before) / (time.monotonic() - started) * 100


def wait(client):
    hop, _ = contest({"ours": OverManyQueues(client), "pipes": _OverPipes()})
    path, peer = f"hop through wait on {_READERS} readers", "multiprocessing.connection.wait"
    yield Row(path, hop["ours"], peer, hop["pipes"], "us", hop["ours"] / hop["pipes"], at_most=1)
    readers = [client.queue() for _ in range(_READERS)]
    waits = {"wait": lambda: ipcmem.wait(readers, 4), "await_any": lambda: asyncio.run(ipcmem.await_any(readers, 4))}
    for name, work in waits.items():
        cpu = _cpu_percent(work)
        yield Row(f"a process idle in {name} on {_READERS} readers: CPU", cpu, "limit", 1, "%", cpu, at_most=1)


async def _ping_pong(side, queues, pool, address, results):
    work, context = sized(payloads.HostBuffer(), MiB, pool), zmq.asyncio.Context()
    pair = context.socket(zmq.PAIR)
    pair.connect(address) if side else pair.bind(address)

    def check_bytes(message, number):
        assert message[0] == number & 255

    ways = {
        "ours": (queues[side].aput, queues[1 - side].aget, work.make, work.check),
        "zmq": (pair.send, pair.recv, lambda number: bytes([number & 255]) * 100, check_bytes),
    }
    hops = {name: [] for name in ways}
    for _ in range(2 + 9):
        for name, (put, get, make, check) in ways.items():
            times = []
            for number in range(500):
                started = time.perf_counter()
                if side:
                    check(await get(), number)
                await put(make(number))
                if not side:
                    check(await get(), number)
                times.append(time.perf_counter() - started)
            hops[name].append(statistics.median(times) / 2 * 1e6)
    if not side:
        results.put({name: statistics.median(rounds[2:]) for name, rounds in hops.items()})
    context.destroy(linger=1000)


def _play(*arguments):
    asyncio.run(_ping_pong(*arguments))


async def _backlog(q, count):
    """Microseconds for each put, when all begin at once."""
    started = time.perf_counter()
    puts = asyncio.gather(*map(q.aput, range(count)))
    for _ in range(count):
        await q.aget()
    await puts
    return (time.perf_counter() - started) / count * 1e6


def on_a_loop(client):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        shared = [client.queue(), client.queue()], client.pool("host"), f"ipc://{directory}/pair"
        (other := spawn.Process(target=_play, args=(1, *shared, None), daemon=True)).start()
        hop = in_a_fresh_process(_play, 0, *shared)
        join_all([other])
    peer = "100 bytes over pyzmq's asyncio sockets"
    yield Row("asyncio hop, 1 MiB buffer", hop["ours"], peer, hop["zmq"], "us", hop["ours"] / hop["zmq"], at_most=1)
    q = client.queue()
    each = interleave(5, long=lambda: asyncio.run(_backlog(q, 10_000)), short=lambda: asyncio.run(_backlog(q, 1000)))
    ratio = each["long"] / each["short"]
    yield Row(
        "a backlog of 10,000 aput calls, per call", each["long"], "of 1,000", each["short"], "us", ratio, None, _LINEAR
    )
