"""One pool's policy: where a block goes, when the pool grows, and what it gives back. It does no I/O.

"Memory" in docs/design.md gives the reasons.
"""

import bisect
import contextlib
import math
import mmap
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from ipcmem.server.allocator.history import History
from ipcmem.server.allocator.segment import Segment, Survey, total
from ipcmem.server.allocator.space import Numbers, Range
from ipcmem.server.ledger import Ledger, class_size, size_class
from ipcmem.settings.sizes import KiB, MiB

IDLE_SECONDS = 30.0

# The sizes up to each of these, and those above, have segments of their own.
_TIERS = [size_class(128 * KiB), size_class(4 * MiB)]
_SMALLEST_SEGMENT = 8 * MiB
LARGEST_STEP = 256 * MiB
_LARGEST_IN_LINE = 32 * MiB
_LARGEST_BATCH = 4096
_GROUP_BLOCKS = 64
# In size classes: a block serves sizes down to a sixteenth of its own, or if it is large for its pool to a quarter.
_REACH, _MODEST_REACH = 32, 16

# A block carved for one client is not taken back for another at once, or two could starve each other.
_PROMISE_SECONDS = 1.0


class Need(NamedTuple):
    """What a client lacks."""

    exact: int  # the size class
    roomy: int  # a class that would be better to make, if there is room
    blocks: int = 0  # how many it is sure to take; with 0, the pool guesses
    coming: int = 0  # the bytes of all the blocks that it is sure to take, of any class

    @property
    def line(self) -> int | None:
        """Needs that one new segment could serve wait in line for it. A huge one waits for none, and holds none up."""
        return _tier(self.exact) if class_size(self.exact) <= _LARGEST_IN_LINE else None


class Growth(NamedTuple):
    """The size of a segment to add, and what will do if the machine is short."""

    best: int
    least: int


class Release(NamedTuple):
    """Memory that the pool has parted with: these holes in a segment, or with none all of it."""

    segment: int
    size: int
    holes: tuple[Range, ...] = ()


def _tier(number: int) -> int:
    return bisect.bisect_left(_TIERS, number)


class Arena:
    def __init__(self, ledger: Ledger, groups: Numbers, pool_id: int, capacity: int, keep: int) -> None:
        self.capacity, self.keep = capacity, keep
        self.is_fixed = False  # it gives nothing back
        self.renews = True  # a new segment never has the memory of one that was retired
        self.size = 0  # of its segments, with those that are being made
        self.unmade = 0  # of the latter
        self.awaited = 0  # of those, the blocks that were asked for
        self.segments: dict[int, Segment] = {}
        self.releases: list[Release] = []  # for the caller to take and carry out
        self._ledger, self._groups, self._pool_id = ledger, groups, pool_id
        self.history = History()
        self._longest_tail = 0  # of a loan; 0 while nothing is lent
        self._short_until = 0.0

    @property
    def bound(self) -> int:
        """What the pool gives back all it can to stay within.

        The promise is twice the peak of the live bytes, which are at least 8/9 of those in use, and 64 MiB. A pool
        without holes cannot part with a segment that is half in use, so it leaves a margin for the next large buffer.
        """
        peak = self.history.peak
        return min(peak * 16 // 9 + 64 * MiB if self._can_have_holes else peak * 3 // 2 + 48 * MiB, self.capacity)

    @property
    def _budget(self) -> int:
        return min(self.history.budget, self.bound)

    @property
    def _can_have_holes(self) -> bool:
        return all(segment.can_have_holes for segment in self.segments.values())

    @property
    def _has_shared(self) -> bool:
        """One segment is for all sizes, so that a few small buffers do not take a segment for each tier."""
        return any(segment.tier is None for segment in self.segments.values())

    def add_segment(self, number: int, size: int, now: float, need: Need | None, can_have_holes: bool) -> Segment:
        segment = Segment(self._ledger, self._groups, number, size, can_have_holes, now)
        if need is not None and (size > _SMALLEST_SEGMENT or self._has_shared):
            segment.tier = _tier(need.exact)
        self.segments[number], self.size = segment, self.size + size
        return segment

    def adopt_blocks(
        self, segment: Segment, tier: int | None, holes: list[Range], groups: list[tuple[int, int]], now: float
    ) -> list[int]:
        """Of a segment that an earlier server had, with its groups by index and key. Returns the indices in use."""
        own = [(index, key, self._block_size(key & 0xFF)) for index, key in groups if key >> 8 == self._pool_id]
        kept = segment.adopt(own, holes, now)
        segment.tier = _tier(kept[0].size_class) if kept and tier is not None else tier
        self.size -= sum(size for _, size in holes)
        return [group.index for group in kept]

    def adopt_history(self, history: History) -> None:
        self.history, self._longest_tail = history, -1  # the ledger may be ahead of what was saved
        self._lend_as_needed()

    @contextlib.contextmanager
    def making(self, size: int, block: int) -> Iterator[None]:
        """Counts a segment meanwhile, so that other requests can be served without passing the capacity."""
        self.size, self.unmade, self.awaited = self.size + size, self.unmade + size, self.awaited + block
        try:
            yield
        finally:
            self.size, self.unmade, self.awaited = self.size - size, self.unmade - size, self.awaited - block

    def _block_size(self, number: int) -> int:
        return min(class_size(number), self.capacity)

    def _count(self, number: int) -> int:
        return sum(segment.count(number) for segment in self.segments.values())

    def has_promised(self, now: float) -> bool:
        """Whether a block waits for the client that asked for it."""
        return self.survey(now).blocks > self.survey(now, now).blocks

    def has_free(self, need: Need) -> bool:
        return any(segment.has_free(need.exact) for segment in self.segments.values())

    def survey(self, now: float, before: float = math.inf) -> Survey:
        return total(self._surveys(now, before).values())

    def _surveys(self, now: float, before: float) -> dict[Segment, Survey]:
        return self.note_surveys({segment: segment.survey(now, before) for segment in self.segments.values()})

    def note_surveys(self, surveys: dict[Segment, Survey]) -> dict[Segment, Survey]:
        self.history.peak = max(self.history.peak, sum(survey.used for survey in surveys.values()))
        return surveys

    # Requests

    def need(self, size: int, now: float) -> Need:
        """Takes note of a request that found no free block."""
        number, history = size_class(size), self.history
        beside_freed, short = False, self.capacity * 3 // 4 - size
        if history.classes - {number}:
            if self.size > short and self.survey(now).used > short:
                # A loan's tail is of little use to a full pool that cannot make a hole of it.
                history.note_shortage()
                self._short_until = now + IDLE_SECONDS * (not self._can_have_holes)
            elif now >= self._short_until:
                tier = (segment for segment in self.segments.values() if segment.tier in (None, _tier(number)))
                beside_freed = any(freed >= size // 2 for freed in accumulate(s.survey(now, now).freed for s in tier))
        history.note_miss(number, beside_freed)
        self._lend_as_needed()
        roomy = history.roomy_class(number) if history.varies and beside_freed else number
        return Need(number, min(roomy, size_class(self.capacity)))

    def _lend_as_needed(self) -> None:
        self._lend(class_size(size_class(self.history.longest_tail)) if self.history.varies else 0)

    def _lend(self, tail: int) -> None:
        """Lets sizes borrow within their tier, or with 0 not at all. Only a modest reach may leave a longer tail."""
        if tail != self._longest_tail:
            self._longest_tail, last = tail, size_class(self.capacity)
            for number in range(last + 1):
                lender = max(size_class(class_size(number) + tail), number + _MODEST_REACH)
                lender = min(lender, number + _REACH, [*_TIERS, last][_tier(number)], last)
                self._ledger.set_reach(self._pool_id << 8 | number, lender - number if tail else 0)

    # Carving

    def _suits(self, segment: Segment, number: int, is_empty: bool) -> bool:
        """Whether a block of this class may keep that segment from going back."""
        if segment.tier is None or not is_empty:
            return segment.tier in (None, _tier(number))
        block = self._block_size(number)
        # What a new size leaves over in old segments would be lost to the capacity, so those are exchanged instead.
        is_picky = not segment.can_have_holes and self.history.is_simple and self.capacity <= 4 * self.size
        if is_picky and segment.size % block > segment.size // 64:
            return False
        could_fill = max(32, 2 * self.history.most_blocks(number)) * block
        return segment.tier == _tier(number) or segment.size <= max(_SMALLEST_SEGMENT, could_fill, self.size // 16)

    def carve(self, need: Need, now: float, anywhere: bool = False) -> int:
        """Makes free blocks in the gaps, and returns how many."""
        for segment in self.segments.values():
            segment.reclaim_cut(now)
        suited = [segment for segment in self.segments.values() if self._suits(segment, need.exact, segment.is_empty)]
        for segments in (suited, self.segments.values() if anywhere else ()):
            for number in dict.fromkeys((need.roomy if self._longest_tail else need.exact, need.exact)):
                if made := self._carve(segments, number, need.blocks, now):
                    return made
        return 0

    def _carve(self, segments: Iterable[Segment], number: int, wanted: int, now: float) -> int:
        """Unless so many are `wanted`, it makes more at a time as the size proves popular."""
        block, count = self._block_size(number), self._count(number)
        at_first = 2 * MiB if len(self.history.classes) <= 8 else 128 * KiB
        share = self.capacity // (16 if _tier(number) else 128)
        batch = wanted or min(max(at_first // block, count // 4), share // block, max(_GROUP_BLOCKS, count))
        promised = [now + _PROMISE_SECONDS] * min(wanted or 1, _LARGEST_BATCH)
        idle_from = promised + [now] * (min(batch, _LARGEST_BATCH) - len(promised))
        for segment in sorted(segments, key=lambda segment: (segment.is_empty, segment.space.free)):
            # A pool that was reserved is one segment, so its small blocks gather at the end.
            from_end = segment.tier is None and segment.size > _SMALLEST_SEGMENT and not _tier(number)
            was_empty = segment.is_empty
            if made := segment.carve(self._pool_id << 8 | number, block, idle_from, from_end):
                if was_empty and segment.tier is not None:
                    segment.tier = _tier(number)
                self.history.note_blocks(number, count + made)
                return made
        return 0

    # Growing

    def make_room(self, need: Need, now: float, urgent: bool = True) -> Growth | None:
        """For when `carve` has made nothing. Returns a segment to add, if any, before it is tried `anywhere`.

        It takes the mildest step that will do. Only an `urgent` need makes holes in order to stay in the capacity.
        """
        if self.keep and self._merge(need, self._surveys(now, now - IDLE_SECONDS), now, cut=False):
            return None
        history, surveys = self.history, self._surveys(now, now)
        exact, roomy = self._block_size(need.exact), self._block_size(need.roomy)
        # The blocks of the class that are free by now were in use when the client looked.
        used = total(surveys.values()).used + self.awaited + sum(segment.last_held(need.exact) for segment in surveys)
        peak, history.peak = history.peak, max(history.peak, min(used + max(exact, need.coming), self.capacity))
        if self.size + roomy > self._budget:
            history.note_rearranging(need.roomy, self._count(need.roomy))
            if self._merge(need, surveys, now, cut=False):
                return None
            same_tier = {segment: survey for segment, survey in surveys.items() if segment.tier == _tier(need.exact)}
            self._retire_down_to(self._budget - roomy, same_tier, now)
        if self.size + roomy <= self.bound:
            return self._growth(need, need.roomy)
        if self._merge(need, surveys, now, cut=True):
            return None
        surveys = self._surveys(now, now)
        self._retire_down_to(self.bound - exact, surveys, now)
        spare = sum(survey.idle for segment, survey in surveys.items() if segment.can_have_holes)
        if self.size + exact - spare * urgent <= self.capacity:
            self._punch_down_to(self.bound - exact, surveys, now)
        if self.size + exact <= self.capacity:
            return self._growth(need, need.exact)
        history.peak = peak  # it may never be served
        self.merge_anywhere(need, now)
        return None

    def _growth(self, need: Need, number: int) -> Growth:
        """More at a time as a size proves popular, so that one small buffer beside a huge one reserves little."""
        block = self._block_size(number)
        least = min(max(self.capacity // 32, 2 * MiB), _SMALLEST_SEGMENT) if self._has_shared else _SMALLEST_SEGMENT
        wish = max(self._count(number) * block // 4, need.coming + block - 1, self.size // 32)
        step = min(max(min(wish, LARGEST_STEP, self._budget - self.size), least), self.bound - self.size)
        return Growth(max(step // block, 1) * block, self._block_size(need.exact))

    def _merge(self, need: Need, surveys: dict[Segment, Survey], now: float, cut: bool, anywhere: bool = False) -> bool:
        """Takes back idle blocks, and with `cut` the tails of loans, in one segment after another until a gap fits."""
        block = self._block_size(need.exact)
        for segment, survey in sorted(surveys.items(), key=lambda each: each[1].idle):
            if segment.number not in self.segments or survey.blocks + survey.gaps + survey.tails * cut < block:
                continue
            if not anywhere and not self._suits(segment, need.exact, not survey.buffers):
                continue
            if (survey.buffers or segment.tier is None) and not self.history.is_simple:
                segment.reclaim_for(block, now)
            else:
                segment.reclaim(now, now)
            if cut and segment.space.largest_gap < block:
                segment.cut(now, now)
            if segment.space.largest_gap >= block and (anywhere or self._suits(segment, need.exact, segment.is_empty)):
                return True
        return False

    def merge_anywhere(self, need: Need, now: float) -> None:
        """The last resort, for when the pool cannot grow."""
        if all(segment.space.largest_gap < self._block_size(need.exact) for segment in self.segments.values()):
            self._merge(need, self._surveys(now, now), now, cut=True, anywhere=True)

    def largest_fit(self, now: float, machine: int | None) -> int:
        """The size of the largest buffer that could be had, if the machine can spare so much more."""
        room = self.capacity - self.size if machine is None else min(machine, self.capacity - self.size)
        for segment in self.segments.values():
            segment.reclaim(now, now)
            segment.cut(now, now)
            if self._can_retire(segment):
                room += (
                    segment.size if segment.is_empty else segment.space.pages(mmap.PAGESIZE) * segment.can_have_holes
                )
        room = max([room, *(segment.space.largest_gap for segment in self.segments.values())])
        if self._block_size(number := size_class(room)) <= room:
            return room
        return class_size(number - 1) if number else 0

    # Shrinking

    def _retire_down_to(self, goal: int, surveys: dict[Segment, Survey], now: float) -> None:
        for segment in sorted(surveys, key=lambda segment: segment.size):
            if self.size > goal and surveys[segment].idle == segment.size:
                self._retire(segment, now, now)

    def _punch_down_to(self, goal: int, surveys: dict[Segment, Survey], now: float) -> None:
        for segment in sorted(surveys, key=lambda segment: -surveys[segment].idle):
            if self.size > goal and segment.can_have_holes and segment.number in self.segments:
                self._punch(segment, segment.size, now, now)

    def _can_retire(self, segment: Segment) -> bool:
        return self.renews if segment.withheld else not self.is_fixed

    def _retire(self, segment: Segment, now: float, before: float) -> None:
        segment.reclaim(now, before)
        if segment.is_empty and self._can_retire(segment):
            self.releases.append(Release(segment.number, self.segments.pop(segment.number).size))
            self.size -= segment.size

    def _punch(self, segment: Segment, most: int, now: float, before: float) -> None:
        segment.reclaim(now, before)
        segment.cut(now, before)
        if segment.is_empty and most >= segment.size:
            self._retire(segment, now, before)
        elif segment.can_have_holes and not self.is_fixed and (holes := segment.space.give_up(most, mmap.PAGESIZE)):
            self.releases.append(Release(segment.number, sum(size for _, size in holes), tuple(holes)))
            self.size -= self.releases[-1].size

    def give_way(self, now: float) -> None:
        """Parts with all that it can, since the machine is full."""
        if self.is_fixed:
            return
        for segment, survey in self._surveys(now, now).items():
            if survey.idle and (segment.can_have_holes or not survey.buffers):
                self._punch(segment, segment.size, now, now)
        self._shrunk()

    def trim(self, now: float) -> None:
        """Takes back every free block, and parts with the segments that are then empty."""
        for segment in list(self.segments.values()):
            self._retire(segment, now, math.inf)
        self._shrunk()

    def close(self, now: float) -> bool:
        """Parts with everything, unless it has a buffer."""
        for segment in self.segments.values():
            segment.reclaim(now, math.inf)  # first: a client can allocate any block that is left
        if not all(segment.is_empty for segment in self.segments.values()):
            return False
        self.is_fixed = False
        for segment in self.segments.values():
            segment.withheld = []
        self.trim(now)
        return True

    def decay(self, now: float, surveys: dict[Segment, Survey]) -> Iterator[None]:
        """Parts with what has long been idle, as far as that leaves `keep` bytes idle. Call it every few seconds.

        The `surveys` are of what has been idle for that long, and may be a moment old. It yields after each segment,
        and anything may happen to the pool in between.
        """
        if self.is_fixed:
            return
        size, before = self.size, now - IDLE_SECONDS
        found = total(surveys.values())
        if found.idle <= found.busy // 2:  # a pipeline needs its last few blocks only now and then
            return
        goal = found.used + self.keep
        for segment in sorted(surveys, key=lambda segment: -segment.size):
            if segment.number in self.segments and surveys[segment].idle == segment.size <= self.size - goal:
                self._retire(segment, now, before)
                yield
        # Holes are for good, so they are not made for the little that a pool has to spare in its steady state.
        rest = {segment: survey for segment, survey in surveys.items() if segment.number in self.segments}
        if min(total(rest.values()).idle, self.size - goal) > 2 * _SMALLEST_SEGMENT + self.size // 16:
            for segment, survey in sorted(rest.items(), key=lambda each: -each[1].idle):
                can_shrink = segment.number in self.segments and (survey.buffers or segment.can_have_holes)
                if survey.idle and self.size > goal and can_shrink:
                    self._punch(segment, min(self.size - goal, survey.idle), now, before)
                    yield
        if self.size < size:
            self._shrunk()

    def _shrunk(self) -> None:
        self.history.peak = min(self.history.peak, self.size)
        self.history.forgive()
        if self.is_fixed or not self.segments:
            self.history = History()
            self._lend(0)
