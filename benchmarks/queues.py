"""ipcmem's queues and topics, beside iceoryx2 and multiprocessing."""

import ctypes
import os
import time
import uuid

import numpy as np
import payloads
from harness import KiB, MiB, Row, Way, contest, format_size, interleave, join_all, spawn
from payloads import sized


class OverQueues(Way):
    bounded = True

    def __init__(self, client):
        self.queues = [client.queue(maxsize=self.in_flight) for _ in range(2)]

    def open(self, side):
        self.put, self.get = self.queues[side].put, self.queues[1 - side].get


class Host(payloads.HostBuffer, OverQueues):
    pass


class Dict(payloads.HostBuffer, OverQueues):
    def make(self, number):
        array = self.pool.empty(self.size).numpy()
        array[0] = array[-1] = number & 255
        return {"frame": array, "id": number, "time": 0.5, "camera": "left"}

    def check(self, message, number):
        array = message["frame"]
        assert array[0] == array[-1] == number & 255 and message["id"] == number


class Iceoryx(Way):
    """Publish-subscribe with a blocking buffer, polled without a pause, viewed as numpy."""

    bounded = True

    def __init__(self):
        self.name = f"benchmark-{uuid.uuid4()}"

    def open(self, side):
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        self.node = iox.NodeBuilder.new().create(iox.ServiceType.Ipc)
        self.services = [
            self.node.service_builder(iox.ServiceName.new(f"{self.name}-{n}"))
            .publish_subscribe(iox.Slice[ctypes.c_uint8])
            .subscriber_max_buffer_size(self.in_flight)
            .enable_safe_overflow(False)
            .max_subscribers(1)
            .open_or_create()
            for n in (side, 1 - side)
        ]
        self.publisher = self.services[0].publisher_builder().initial_max_slice_len(self.size).create()
        self.subscriber = self.services[1].subscriber_builder().create()

    def make(self, number):
        sample = self.publisher.loan_slice_uninit(self.size)
        array = np.frombuffer(sample.payload().as_memory_view(), np.uint8)
        array[0] = array[-1] = number & 255
        return sample

    def put(self, sample):
        sample.assume_init().send()

    def get(self):
        receive = self.subscriber.receive
        while (sample := receive()) is None:
            pass
        return sample

    def check(self, sample, number):
        array = np.frombuffer(sample.payload().as_memory_view(), np.uint8)
        assert array[0] == array[-1] == number & 255


def host(client):
    sizes, ways = (4 * KiB, MiB, 64 * MiB), {"dict": sized(Dict(client), MiB, client.pool("host"))}
    for size in sizes:
        ways[size] = sized(Host(client), size, client.pool("host"))
        ways["peer", size] = sized(Iceoryx(), size)
    hop, rate = contest(ways)
    cases = [(size, f"host {format_size(size)}", ("peer", size), 0.5, 2) for size in sizes]
    for ours, label, peer, slowest, least in [*cases, ("dict", "dict with a 1 MiB array", ("peer", MiB), 1.2, 1)]:
        path = f"{label}, ipcmem queue"
        yield Row(f"{path}, hop", hop[ours], "iceoryx2", hop[peer], "us", hop[ours] / hop[peer], at_most=slowest)
        yield Row(f"{path}, streaming", rate[ours], "iceoryx2", rate[peer], "/s", rate[ours] / rate[peer], least)


def _produce(start, channel, pool, count):
    work = sized(payloads.HostBuffer(), 4 * KiB, pool)
    send = getattr(channel, "put", None) or channel.publish
    work.make(0)
    start.wait()
    for _ in range(count):
        send(work.make(1))


def _consume(start, channel, count, ends):
    check = payloads.HostBuffer().check
    get = (channel.subscribe(maxsize=64) if hasattr(channel, "subscribe") else channel).get
    start.wait()
    for _ in range(count):
        check(get(), 1)
    ends.put(time.monotonic())


def _total_rate(channel, pool, producers, consumers, count, cores=None):
    """Messages received per second, by all consumers together. Each process handles `count`."""
    start, ends, allowed = spawn.Barrier(producers + consumers + 1), spawn.SimpleQueue(), os.sched_getaffinity(0)
    processes = [spawn.Process(target=_produce, args=(start, channel, pool, count)) for _ in range(producers)]
    processes += [spawn.Process(target=_consume, args=(start, channel, count, ends)) for _ in range(consumers)]
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    for process in processes:
        process.start()
    os.sched_setaffinity(0, allowed)
    start.wait()
    started = time.monotonic()
    join_all(processes)
    return consumers * count / (max(ends.get() for _ in range(consumers)) - started)


def many(client):
    pool, cores = client.pool("host"), len(os.sched_getaffinity(0))
    rate = interleave(
        rounds=5,
        pair=lambda: _total_rate(client.queue(maxsize=64), pool, 1, 1, 60_000),
        four=lambda: _total_rate(client.queue(maxsize=64), pool, 4, 4, 30_000),
        topic=lambda: _total_rate(client.topic(), pool, 1, 8, 20_000),
    )
    target = 1 if cores >= 16 else None
    for name, label in (("four", "4 producers and 4 consumers"), ("topic", "a topic with 8 subscribers")):
        path = f"{label} on {cores} cores, total"
        yield Row(path, rate[name], "one pair", rate["pair"], "/s", rate[name] / rate["pair"], target)
    topic = client.topic()
    subscriptions = [topic.subscribe() for _ in range(8)]
    topic.publish(np.ones(64 * MiB, "uint8"))
    arrays = [subscription.get() for subscription in subscriptions]
    used = pool.stats().used / MiB
    yield Row(f"a 64 MiB array held by {len(arrays)} subscribers", used, "one copy", 64, "MiB", used / 64, at_most=1)


def crowded(client):
    pool = client.pool("host")
    rate = interleave(
        rounds=5,
        ours=lambda: _total_rate(client.queue(maxsize=8), pool, 4, 4, 10_000, cores=2),
        theirs=lambda: _total_rate(spawn.Queue(maxsize=8), pool, 4, 4, 2_500, cores=2),
    )
    path, ratio = "8 busy processes on 2 cores, total", rate["ours"] / rate["theirs"]
    yield Row(path, rate["ours"], "multiprocessing.Queue", rate["theirs"], "/s", ratio, at_least=1)
