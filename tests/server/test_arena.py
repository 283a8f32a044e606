"""Whatever happens to a pool, its buffers lie apart in memory that it has, and its books balance."""

import math

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ipcmem.client.memory.base_pool import take_from
from ipcmem.server.ledger import MAX_GROUPS
from tests.server.simulation import Simulation
from tests.support import KiB, MiB

sizes = st.integers(0, 26).flatmap(lambda bits: st.integers(1 << bits, 2 << bits))


class Carving(RuleBasedStateMachine):
    @initialize(
        capacity=st.sampled_from([64 * KiB, MiB + 512, 20 * MiB, 100 * MiB - 4 * KiB, 1024 * MiB]),
        holes=st.booleans(),
        reserve=st.sampled_from([False, False, True]),
    )
    def register(self, capacity, holes, reserve):
        self.simulation, self.held = Simulation(capacity, holes, reserve=reserve), []
        self.arena = self.simulation.arena
        self.extents = {}  # the size that each segment was made with

    def extent(self, reference):
        return min(reference.place[3], self.arena.capacity)

    def take(self, size):
        """Returns whether the pool had room."""
        if reference := self.simulation.allocate(size):
            assert 0 <= self.extent(reference) - size < max(512, size / 8)
            self.held.append(reference)
        self.note_segments()
        return bool(reference)

    def note_segments(self):
        for number, segment in self.arena.segments.items():
            self.extents.setdefault(number, segment.size)

    @rule(size=sizes, count=st.sampled_from([1, 2, 5, 70]))
    def allocate(self, size, count):
        size = min(size, self.arena.capacity)
        if not all(self.take(size) for _ in range(count)):
            assert self.held or self.arena.has_promised(self.simulation.now), "an empty pool refused a buffer"
            assert self.arena.largest_fit(self.simulation.now, None) < size

    @rule(size=sizes)
    def vary(self, size):
        for sixteenths in (16, 9, 14, 10, 12, 15, 11, 13, 16, 16, 3, 5, 2):
            if self.take(max(min(size, self.arena.capacity // 8) * sixteenths // 16, 1)) and sixteenths > 5:
                self.held.pop()

    @rule()
    def take_the_largest_size_that_is_said_to_fit(self):
        if size := self.arena.largest_fit(self.simulation.now, None):
            assert self.take(size)

    @precondition(lambda self: self.held)
    @rule(start=st.integers(0, 200), step=st.sampled_from([1, 2, 3, 1000]))
    def drop(self, start, step):
        del self.held[start % len(self.held) :: step]

    @rule(size=sizes)
    def carve_for_a_client_that_has_yet_to_come(self, size):
        size = min(size, self.arena.capacity)
        if self.simulation.make_room(size):
            self.note_segments()
            self.arena.give_way(self.simulation.now)
            assert self.arena.has_promised(self.simulation.now) and take_from(self.simulation.pool, size)

    @rule(seconds=st.sampled_from([2, 32]))
    def wait(self, seconds):
        self.simulation.wait(seconds)
        assert not self.arena.has_promised(self.simulation.now)

    @rule(step=st.sampled_from(["trim", "give_way"]))
    def shrink(self, step):
        getattr(self.arena, step)(self.simulation.now)

    @invariant()
    def buffers_and_holes_lie_apart_inside_living_segments(self):
        self.note_segments()
        ranges = [(reference.place[1], reference.place[2], self.extent(reference)) for reference in self.held]
        assert all(offset % 512 == 0 and segment in self.arena.segments for segment, offset, _ in ranges)
        ranges += [(release.segment, *hole) for release in self.arena.releases for hole in release.holes]
        last, end = None, 0
        for segment, offset, size in sorted(ranges):
            assert (segment != last or end <= offset) and offset + size <= self.extents[segment]
            last, end = segment, offset + size

    @invariant()
    def the_books_balance(self):
        found = self.arena.survey(self.simulation.now, math.inf)
        assert (found.buffers, found.used) == (len(self.held), sum(map(self.extent, self.held)))
        assert found.used + found.idle == self.arena.size <= self.arena.capacity
        assert self.arena.size == sum(self.extents.values()) - sum(release.size for release in self.arena.releases)
        assert self.simulation.holes or not any(release.holes for release in self.arena.releases)

    @rule()
    def empty_and_serve_the_whole_capacity(self):
        self.held.clear()
        self.simulation.wait(2)
        assert self.take(self.arena.capacity)
        self.held.clear()
        self.arena.trim(self.simulation.now)
        assert self.arena.size == self.arena.capacity * self.arena.is_fixed
        assert self.simulation.groups.left == MAX_GROUPS


TestCarving = Carving.TestCase
TestCarving.settings = settings(max_examples=150, stateful_step_count=40)
