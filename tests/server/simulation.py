"""One pool's allocator on a real ledger, with no daemon, no memory behind its segments, and a clock of its own."""

import collections
import itertools
import os
import random
import weakref
from types import SimpleNamespace

from ipcmem.backing import pages
from ipcmem.client.memory.base_pool import BasePool, take_from
from ipcmem.client.references.base_session import BaseSession
from ipcmem.server.allocator.arena import IDLE_SECONDS, Arena
from ipcmem.server.allocator.space import Numbers
from ipcmem.server.ledger import LEDGER_BYTES, MAX_GROUPS, Ledger
from ipcmem.system import linux
from tests.support import GiB, KiB, MiB

POOL = 1


class Simulation:
    """With `holes` it stands for a host pool, and without for a pinned or device pool."""

    def __init__(self, capacity=64 * GiB, holes=False, keep=0, reserve=False):
        self._fd = fd = linux.sealed_memfd("ledger", pages.whole_pages(LEDGER_BYTES))
        weakref.finalize(self, os.close, fd)
        ledger, session = Ledger(fd), BaseSession(fd, bytes(16), b"nowhere")
        session.add_pages(range(64))
        self.groups, self._numbers = Numbers(MAX_GROUPS, "groups"), itertools.count(1)
        self.arena, self.pool = (
            Arena(ledger, self.groups, POOL, capacity, keep),
            BasePool(session, SimpleNamespace(id=POOL, largest_buffer=capacity, kind="host")),
        )
        self.holes, self.now = holes, 1.0
        self.requests = self.growths = self.most_reserved = 0
        if reserve:
            self.arena.add_segment(next(self._numbers), capacity, self.now, None, holes)
            self.arena.is_fixed = True

    def take_over(self):
        """A new ledger and arena, which know only what a server saves."""
        old, ledger, indices = self.arena, Ledger(self._fd), []
        self.groups = Numbers(MAX_GROUPS, "groups")
        self.arena = Arena(ledger, self.groups, POOL, old.capacity, old.keep)
        self.arena.adopt_history(old.history)
        self.arena.releases, carved = old.releases, ledger.carved_groups()
        for number, segment in old.segments.items():
            holes = [hole for release in old.releases if release.segment == number for hole in release.holes]
            size, groups = segment.size + sum(size for _, size in holes), [s[:2] for s in carved if s[2] == number]
            adopted = self.arena.add_segment(number, size, self.now, None, self.holes)
            indices += self.arena.adopt_blocks(adopted, segment.tier, holes, groups, self.now)
        self.groups.restore(indices)

    def make_room(self, size):
        """In the daemon's order. Returns how many blocks that made."""
        arena = self.arena
        self.requests += 1
        need = arena.need(size, self.now)
        if made := arena.carve(need, self.now):
            return made
        if growth := arena.make_room(need, self.now):
            assert size <= growth.least <= growth.best <= arena.capacity - arena.size
            arena.add_segment(next(self._numbers), growth.best, self.now, need, self.holes)
            self.growths += 1
            self.most_reserved = max(self.most_reserved, arena.size)
        return arena.carve(need, self.now, anywhere=True)

    def allocate(self, size):
        """A reference, or None if the pool is full."""
        return take_from(self.pool, size) or (take_from(self.pool, size) if self.make_room(size) else None)

    def fill(self, size):
        return list(iter(lambda: self.allocate(size), None))

    def wait(self, seconds, meanwhile=lambda: None):
        for _ in range(seconds):
            meanwhile()
            self.now += 1
            list(self.arena.decay(self.now, self.arena._surveys(self.now, self.now - IDLE_SECONDS)))

    def replay(self, sizes, depth):
        """Keeps the last few buffers, or at a size of 0 none. Yields the live bytes after each allocation."""
        held, live = collections.deque(), 0
        for size in sizes:
            self.now += 0.0005
            if size:
                held.append((self.allocate(size), size))
                assert held[-1][0], f"{size} bytes were refused with {live} live"
                live += size
                yield live
            while len(held) > (depth if size else 0):
                live -= held.popleft()[1]


def traces(length=3000):
    """By name: the sizes, and how many buffers stay alive."""
    rng, rising = random.Random(1), list(range(MiB, 32 * MiB, 31 * MiB // length))

    def between(low, high):
        return [rng.randrange(low, high) for _ in range(length)]

    return {
        "random": (between(MiB, 32 * MiB), 8),
        "random, one at a time": (between(MiB, 300 * MiB), 0),
        "random and many": (between(MiB, 16 * MiB), 100),
        "random and small": (between(KiB, 256 * KiB), 300),
        "narrow": (between(33 * MiB, 38 * MiB), 8),
        "rising": (rising, 8),
        "falling": (rising[::-1], 8),
        "sawtooth": (rising[::6] * 6, 8),
        "alternating": ([MiB, 32 * MiB] * (length // 2), 8),
        "buckets": ([rng.randrange(1, 5) * 8 * MiB for _ in range(length)], 8),
        "four orders of magnitude": ([int(2 ** rng.uniform(12, 25)) for _ in range(length)], 64),
        "a long tail": ([int(rng.lognormvariate(15, 1)) for _ in range(length)], 16),
        "two kinds of burst": ([n for s in (100 * KiB, 100 * MiB) * 3 for n in [*[s] * (400 * MiB // s), 0]], GiB),
        "bursts": ([n for s in (256 * KiB, 3 * MiB, 40 * MiB) * 3 for n in [*[s] * (400 * MiB // s), 0]], GiB),
    }
