"""One pool's allocator on a real ledger, with no daemon and no memory behind its segments."""

import itertools
import os

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import KiB, MiB

from ipcmem.backing import memfd
from ipcmem.client import native
from ipcmem.server.arena import Arena
from ipcmem.server.keeper import LEDGER_BYTES, MAX_SHELVES, Keeper
from ipcmem.server.space import Numbers

POOL = 1
sizes = st.integers(0, 26).flatmap(lambda bits: st.integers(1 << bits, 2 << bits))


class Carving(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        ledger = memfd.sealed("ledger", LEDGER_BYTES)
        self.keeper, self.session = Keeper(ledger), native.Session(ledger, bytes(16), b"nowhere")
        os.close(ledger)
        self.session.add_pages(range(32))
        self.shelves, self.segments = Numbers(MAX_SHELVES, "shelves"), itertools.count(1)
        self.arena, self.held, self.now = None, [], 0.0

    @initialize(capacity=st.sampled_from([64 * KiB, MiB + 512, 20 * MiB, 100 * MiB - 4 * KiB]))
    def register(self, capacity):
        self.arena = Arena(self.keeper, self.shelves, POOL, capacity)
        self.allocator = native.Pool(self.session, POOL, capacity, "host")

    def make_room(self, size):
        """In the daemon's order: carve, grow, take idle blocks back, and last exchange empty segments."""
        if self.arena.carve(size, self.now) or self.grow(size):
            return True
        self.arena.reclaim(self.arena.promised(self.now))
        if self.arena.carve(size, self.now):
            return True
        self.retire()
        self.unmap()
        return self.grow(size)

    def grow(self, size):
        best, least = self.arena.next_segment(size)
        if best:
            assert size <= least <= best
            self.arena.add_segment(next(self.segments), best)
            assert self.arena.carve(size, self.now)
        return bool(best)

    def block_size(self, hold):
        return min(hold.place[3], self.arena.capacity)

    @rule(size=sizes, count=st.sampled_from([1, 2, 5, 70]))
    def allocate(self, size, count):
        size = min(size, self.arena.capacity)
        for _ in range(count):
            if not self.arena.has_free(size) and not self.make_room(size):
                assert self.held or self.arena.promised(self.now), "an empty pool refused a buffer"
                room = [space.largest_gap for space in self.arena.segments.values()]
                assert max([*room, self.arena.capacity - self.arena.reserved]) < size + max(512, size / 8)
                return
            self.held.append(hold := self.allocator._try_allocate(size))
            assert 0 <= self.block_size(hold) - size < max(512, size / 8)

    @precondition(lambda self: self.held)
    @rule(start=st.integers(0, 200), step=st.sampled_from([1, 2, 3, 1000]))
    def drop(self, start, step):
        del self.held[start % len(self.held) :: step]

    @rule(size=sizes)
    def carve_for_a_client_that_has_yet_to_come(self, size):
        size = min(size, self.arena.capacity)
        if self.make_room(size):
            self.arena.reclaim(self.arena.promised(self.now))
            assert self.arena.has_free(size)

    @rule()
    def let_promises_lapse(self):
        self.now += 60
        assert not self.arena.promised(self.now)

    @rule()
    def reclaim(self):
        """Afterwards every stretch between two buffers is one gap."""
        self.arena.reclaim(spared=set())
        for segment, space in self.arena.segments.items():
            gaps = self.gaps(segment)
            assert (space.free, space.largest_gap) == (sum(gaps), max(gaps))

    @rule()
    def retire(self):
        self.arena.retire_empty()

    @rule()
    def unmap(self):
        for segment in list(self.arena.retired):
            self.arena.forget(segment)

    def gaps(self, segment):
        blocks = sorted((hold.place[2], self.block_size(hold)) for hold in self.held if hold.place[1] == segment)
        ends = [0, *(offset + size for offset, size in blocks)]
        starts = [*(offset for offset, _ in blocks), self.arena.segments[segment].size]
        return [start - end for start, end in zip(starts, ends, strict=True)]

    @invariant()
    def blocks_are_aligned_and_apart_inside_living_segments(self):
        assert all(hold.place[2] % 512 == 0 for hold in self.held)
        for segment in {hold.place[1] for hold in self.held}:
            assert min(self.gaps(segment)) >= 0

    @invariant()
    def the_books_balance(self):
        arena = self.arena
        assert arena.usage() == (len(self.held), sum(map(self.block_size, self.held)))
        reserved = sum(space.size for space in arena.segments.values()) + sum(arena.retired.values())
        assert arena.reserved == reserved <= arena.capacity

    @rule()
    def empty_and_serve_the_whole_capacity(self):
        self.held.clear()
        self.reclaim()
        self.retire()
        self.unmap()
        assert self.arena.reserved == 0 and self.shelves.left == MAX_SHELVES
        self.allocate(self.arena.capacity, 1)
        assert self.held.pop()


TestCarving = Carving.TestCase
TestCarving.settings = settings(max_examples=100, stateful_step_count=40)
