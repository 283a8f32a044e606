"""Random programs of sends, writes, retries and kills, beside a model in which each send is a deep copy.

An array's first element, its last and those between each have one number, so that a write can touch one page or all.
"""

import asyncio
import contextlib
import itertools
import pickle
import random
from dataclasses import dataclass, field

import numpy as np
from ipcmem.client.objects.owning import MAPPED_BYTES

import ipcmem
from ipcmem.client.objects.parcel import INLINE_BYTES
from tests.support import KiB, MiB, kill, receive, wait_until

THRESHOLDS = INLINE_BYTES, 64 * KiB, MAPPED_BYTES
SIZES = [24, MiB, *(size + more for size in THRESHOLDS for more in (-8, 0, 8)), MAPPED_BYTES * 7 // 8]
SIZES = [*SIZES, *SIZES, 16 * MiB - 8, 16 * MiB]  # from there on, a copy takes threads
PARTS = slice(0, 1), slice(1, -1), slice(-1, None)
DELIVERIES = 2


class Worker:
    """Runs in a process of its own, and does as it is told."""

    def __init__(self, client, channels, pool, is_writable):
        self.client, self.pool, (self.queue, self.topic) = client, pool, channels
        self.subscription = self.topic.subscribe(maxsize=1, overflow="drop_oldest", writable=is_writable)
        self.held, self.wrapped = {}, {}

    def make(self, name, library, size, is_shared):
        if library == "numpy" and not is_shared:
            array = np.empty(size // 8, "int64")
        elif is_shared:
            pool = self.client.pool("cuda:0" if library in ("cuda", "cupy") else self.pool or "host")
            array = getattr(pool.empty(size // 8, "int64"), "torch" if library == "cuda" else library)()
        elif library == "cupy":
            array = __import__("cupy").empty(size // 8, "int64")
        else:
            torch = __import__("torch")
            array = torch.empty(size // 8, dtype=torch.int64, device="cuda" if library == "cuda" else "cpu")
        self.held[name] = array

    def elements(self, name):
        array = self.held[name]
        return array.numpy() if getattr(array, "is_cpu", False) else array  # torch's threads do not survive a fork

    def write(self, name, parts, number, is_shared):
        for part in parts:
            self.elements(name)[PARTS[part]] = number
        if is_shared:  # the others hear of it through no send
            ipcmem.synchronize()

    def look(self, names):
        found = {name: [self.elements(name)[part] for part in PARTS] for name in names}
        return {name: [(int(part.min()), int(part.max())) for part in parts] for name, parts in found.items()}

    def drop(self, name):
        self.held.pop(name, None), self.wrapped.pop(name, None)

    def item(self, name):
        return {"array": self.held[name]} if name in self.held else self.wrapped[name]

    def keep(self, name, item):
        self.held[name] = item["array"]

    def put(self, name):
        self.queue.put(self.item(name))

    def source(self, is_dead):
        return self.queue.dead_letter if is_dead else self.queue

    def get(self, name, is_dead, way):
        source = self.source(is_dead)
        ways = source.get, lambda: source.get_batch(1)[0], lambda: asyncio.run(source.aget())
        self.keep(name, ways[way]())

    def claim(self, name, writable):
        self.open = self.queue.claim(writable=writable)
        self.keep(name, self.open.__enter__())

    def settle(self, is_failure):
        ipcmem.synchronize()
        self.open.__exit__(*(OSError, OSError(), None) if is_failure else (None, None, None))

    def share(self, name, source, writable):
        self.wrapped[name] = self.client.share(self.item(source), writable=writable, pool=self.pool)
        ipcmem.synchronize()

    def dump(self, name):
        return pickle.dumps(self.wrapped[name])

    def load(self, name, data):
        self.keep(name, pickle.loads(data) if isinstance(data, bytes) else self.wrapped[data].load())

    def store(self, name):
        self.client.store.put("value", self.item(name), pool=self.pool)

    def read_store(self, name, writable):
        self.keep(name, self.client.store.get("value", writable=writable))

    def publish(self, name):
        self.topic.publish(self.item(name))

    def hear(self, name):
        self.keep(name, self.subscription.get())


def serve(pipe, *arguments):
    worker = Worker(*arguments)
    pipe.send("ready")
    while True:
        method, *arguments = pipe.recv()
        pipe.send(getattr(worker, method)(*arguments))


@dataclass
class Array:
    """In the model. Those that are the same bytes have one list of `numbers`."""

    numbers: list
    is_shared: bool = False
    is_writable: bool = True

    def copy(self):
        return Array(list(self.numbers))

    def sent(self):
        return self if self.is_shared else self.copy()

    def read(self, writable):
        """What one of several readers gets of it."""
        if self.is_shared:
            return Array(self.numbers, True, self.is_writable and writable is not False)
        return Array(self.numbers, True) if writable else Array(list(self.numbers), False, writable is None)


@dataclass
class Wrapped:
    array: Array
    writable: bool | None

    def load(self):
        return self.array if self.array.is_shared else self.array.read(self.writable)


@dataclass
class Item:
    contents: Array | Wrapped
    failures: int = 0
    lent: list = field(default_factory=list)  # its read-only deliveries: each a side and a name

    def read(self, writable):
        if isinstance(self.contents, Array):
            return self.contents.read(writable)
        array = self.contents.load()
        return Array(array.numbers, array.is_shared, array.is_writable and writable is not False)


class Program:
    def __init__(self, client, children, seed, libraries, pool=None, method="fork", kills=1000):
        self.random, self.children, self.libraries, self.kills = random.Random(seed), children, libraries, kills
        self.client, self.pool, self.method = client, pool, method
        self.channels = client.queue(maxsize=4, max_deliveries=DELIVERIES, pool=pool), client.topic(pool=pool)
        self.numbers, self.history = itertools.count(1), []
        self.workers, self.held, self.wrapped = {}, [{}, {}], [{}, {}]
        self.items, self.letters, self.pickles, self.stored = [], [], [], None
        for side in (0, 1):
            self.start(side)
        for side in (0, 1):
            receive(self.workers[side][1])

    def start(self, side):
        self.workers[side] = self.children.talk(
            serve, self.client, self.channels, self.pool, bool(side), method=self.method
        )
        self.held[side], self.wrapped[side] = {}, {}

    def tell(self, side, *command):
        self.history.append((side, *(part for part in command if not isinstance(part, bytes))))
        self.workers[side][1].send(command)
        return receive(self.workers[side][1])

    def take(self, side, array, method, *arguments):
        self.tell(side, method, name := next(self.numbers), *arguments)
        self.held[side][name] = array
        return name

    def any_of(self, side):
        if not self.held[side]:
            self.make(side)
        return self.random.choice(list(self.held[side]))

    def outgoing(self, side):
        if self.wrapped[side] and self.random.random() < 0.2:
            return self.random.choice(list(self.wrapped[side].items()))
        return (name := self.any_of(side)), self.held[side][name]

    def make(self, side):
        is_shared = self.random.random() < 0.2
        kind = self.random.choice(self.libraries), self.random.choice(SIZES), is_shared
        self.write(side, self.take(side, Array([0, 0, 0], is_shared), "make", *kind), range(3))

    def write(self, side, name=None, parts=None):
        array, number = self.held[side][name := name or self.any_of(side)], next(self.numbers)
        if array.is_writable:
            parts = parts or self.random.sample(range(3), self.random.randint(1, 3))
            self.tell(side, "write", name, parts, number, array.is_shared)
            for part in parts:
                array.numbers[part] = number

    def drop(self, side, name=None):
        self.tell(side, "drop", name := name or self.outgoing(side)[0])
        self.held[side].pop(name, None), self.wrapped[side].pop(name, None)

    def put(self, side):
        if len(self.items) < 3:
            name, contents = self.outgoing(side)
            self.tell(side, "put", name)
            self.items.append(Item(contents.sent() if isinstance(contents, Array) else contents))

    def get(self, side):
        is_dead = bool(self.letters) and self.random.random() < 0.5
        if line := self.letters if is_dead else self.items:
            self.take(side, line.pop(0).read(None), "get", is_dead, self.random.randrange(3))

    def claim(self, side):
        if not self.items:
            return
        item, writable = self.items[0], self.random.choice([None, None, False, True])
        while writable and item.lent:  # it is left open whether those see what is changed in place
            self.drop(*item.lent.pop())
        name = self.take(side, item.read(writable), "claim", writable)
        self.write(side, name)
        self.check()
        item.lent += [(side, name)] * (writable is False)
        ending = self.random.choice(["well", "error", "error", "kill" if self.kills else "error"])
        self.kill(side) if ending == "kill" else self.tell(side, "settle", ending == "error")
        item.failures += 1
        if ending == "well" or item.failures == DELIVERIES:
            self.letters += [self.items.pop(0)][: ending != "well"]
        wait_until(lambda: not self.channels[0].stats().claims)  # a death, or a fence, takes a moment to tell

    def kill(self, side):
        if self.kills:
            self.kills -= 1
            self.history.append((side, "kill"))
            kill(self.workers[side][0])
            self.start(side)
            receive(self.workers[side][1])

    def share(self, side):
        source, writable = self.any_of(side), self.random.choice([None, None, False, True])
        self.tell(side, "share", name := next(self.numbers), source, writable)
        self.wrapped[side][name] = wrapped = Wrapped(self.held[side][source].sent(), writable)
        self.pickles += [(wrapped, self.tell(side, "dump", name)) for _ in range(self.random.randint(0, 2))]
        if self.random.random() < 0.5:
            self.drop(side, name)

    def load(self, side):
        if self.pickles:
            wrapped, data = self.pickles.pop(self.random.randrange(len(self.pickles)))
        elif self.wrapped[side]:
            data, wrapped = self.random.choice(list(self.wrapped[side].items()))
        else:
            return
        self.write(side, self.take(side, wrapped.load(), "load", data))

    def store(self, side):
        name, contents = self.outgoing(side)
        self.tell(side, "store", name)
        self.stored = (contents if isinstance(contents, Array) else contents.array).copy()

    def read_store(self, side):
        """A reader that may not write still sees what a writer does, and sends on a copy."""
        if self.stored is not None:
            writable = self.random.random() < 0.3
            self.take(side, Array(self.stored.numbers, writable, writable), "read_store", writable)

    def publish(self, side):
        array = self.held[side][name := self.any_of(side)].sent()
        self.tell(side, "publish", name)
        quiet = self.take(0, array.read(False), "hear")
        self.take(1, array.read(True), "hear")
        self.check()
        self.drop(0, quiet)  # whether it sees the other's later writes is left open

    def check(self):
        for side, held in enumerate(self.held):
            found = self.tell(side, "look", list(held))
            self.history.pop()
            expected = {name: [(number, number) for number in array.numbers] for name, array in held.items()}
            assert found == expected, self.history[-25:]

    def run(self, steps):
        weights = {self.make: 2, self.write: 5, self.put: 6, self.get: 3, self.claim: 4, self.share: 2, self.load: 3}
        weights |= {self.store: 1, self.read_store: 1, self.publish: 1, self.drop: 1, self.kill: 0.1}
        try:
            for _ in range(steps):
                (step,) = self.random.choices(list(weights), list(weights.values()))
                step(side := self.random.randrange(2))
                self.check()
                while len(self.held[side]) + len(self.wrapped[side]) > 4:
                    self.drop(side, self.random.choice([*self.held[side], *self.wrapped[side]]))
        finally:
            self.children.end()
            for _, data in self.pickles:
                with contextlib.suppress(ipcmem.IpcMemError):
                    pickle.loads(data)
            self.client.store.clear()
