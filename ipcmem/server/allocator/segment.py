"""The books of one segment: its blocks, its gaps, and how long they have been idle."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ipcmem.server.allocator.block_group import BlockGroup, has_free, last_held, survey
from ipcmem.server.allocator.space import FreeSpace, Numbers, Range
from ipcmem.server.ledger import Ledger


class Survey(NamedTuple):
    buffers: int = 0
    used: int = 0  # bytes, as are the rest
    busy: int = 0  # in blocks that have lately been allocated or released
    blocks: int = 0  # that are idle
    freed: int = 0  # those of them that have been used
    tails: int = 0  # of loans, that are idle
    gaps: int = 0  # that are idle

    @property
    def idle(self) -> int:
        return self.blocks + self.tails + self.gaps


def total(surveys: Iterable[tuple[int, ...]]) -> Survey:
    return Survey(*map(sum, zip(*surveys, strict=True)))


class Segment:
    """Methods that take `before` touch only what has been idle since then."""

    def __init__(
        self, ledger: Ledger, numbers: Numbers, number: int, size: int, can_have_holes: bool, now: float
    ) -> None:
        self.number, self.space, self.can_have_holes = number, FreeSpace(size), can_have_holes
        self.tier: int | None = None  # the sizes that it is for; None for all
        self._ledger, self._numbers = ledger, numbers
        self._groups: dict[BlockGroup, None] = {}  # in order, so that a run can be repeated
        self._counts: Counter[int] = Counter()  # of blocks, by size class
        self._vacant: defaultdict[int, set[BlockGroup]] = defaultdict(set)  # by size class
        self._cut: set[BlockGroup] = set()  # those that may have a cut block
        self._gaps_idle_from = now
        self.withheld: list[Range] = []  # ranges that no block may have again
        self._unusable = 0  # bytes of those that would otherwise be gaps

    @property
    def size(self) -> int:
        """Without its holes."""
        return self.space.size

    @property
    def is_empty(self) -> bool:
        return not self._groups

    def count(self, size_class: int) -> int:
        return self._counts[size_class]

    def live_blocks(self) -> list[tuple[int, int]]:
        """Each with its generation."""
        return [block for group in self._groups for block in group.live_blocks()]

    def has_free(self, size_class: int) -> bool:
        return has_free(self._groups, size_class)

    def last_held(self, size_class: int) -> int:
        return last_held(self._groups, size_class)

    def carve(self, key: int, size: int, idle_from: list[float], from_end: bool) -> int:
        """Makes up to one free block for each of those times, and returns how many."""
        offsets = self.space.take(size, len(idle_from), from_end)
        for made, offset in enumerate(offsets):
            try:
                self._place(key, size, offset, idle_from[made])
            except MemoryError:
                self.space.give_back(offset, size * (len(offsets) - made))
                if not made:
                    raise
                return made
        return len(offsets)

    def _place(self, key: int, size: int, offset: int, idle_from: float) -> None:
        vacant = self._vacant[key & 0xFF]
        while True:
            if not vacant:
                group = BlockGroup(self._ledger, self._numbers.take()[0], key, self.number, size)
                self._groups[group] = None
                vacant.add(group)
            group = next(iter(vacant))
            if group.carve(offset, idle_from):
                self._counts[group.size_class] += 1
                return
            vacant.remove(group)

    def adopt(self, groups: Iterable[tuple[int, int, int]], holes: list[Range], now: float) -> list[BlockGroup]:
        """Takes over an earlier server's groups, given by index, key and block size. Returns those that it kept.

        Any client can write into the ledger, so a group whose blocks overlap others is left out.
        """
        found = [BlockGroup(self._ledger, index, key, self.number, size) for index, key, size in groups]
        ranges = {group: group.adopt(self.size, now) for group in found}
        owners = [(each, group) for group in found for each in ranges[group]]
        end, last = 0, None
        for (start, size), owner in sorted([*owners, *((hole, None) for hole in holes)], key=lambda each: each[0]):
            if start < end and (culprit := owner or last):
                culprit.disown()
            if start + size > end:
                end, last = start + size, owner
        kept = [group for group in found if group.blocks]
        self.space.restore([each for group in kept for each in ranges[group]], holes)
        for group in kept:
            self._groups[group] = None
            self._counts[group.size_class] += group.blocks
            self._vacant[group.size_class].add(group)
        self._cut = {group for group in kept if group.has_cut}
        return kept

    def condemn(self) -> None:
        for group in self._groups:
            group.condemn()

    def withhold(self, ranges: list[Range]) -> None:
        self.withheld = ranges
        self._unusable += self.space.take_out(ranges)

    def survey(self, now: float, before: float) -> Survey:
        found = Survey(*survey(self._groups, now, before))
        return found._replace(gaps=self.space.free + self._unusable if self._gaps_idle_from <= before else 0)

    def reclaim(self, now: float, before: float) -> None:
        """Turns the idle blocks into gaps, which can serve any size."""
        self._reclaim(list(self._groups), now, before)

    def reclaim_for(self, size: int, now: float) -> None:
        """Only until a gap has that size, and first from the groups that have most to spare."""
        groups = sorted(self._groups, key=lambda group: (-Survey(*survey([group], now, now)).blocks, group.index))
        count = 1
        while groups and self.space.largest_gap < size:
            self._reclaim(groups[:count], now, now)
            del groups[:count]
            count *= 2

    def reclaim_cut(self, now: float) -> None:
        """Only the blocks that were cut, and so can serve nobody once they are free."""
        self._reclaim(list(self._cut), now, now, only_cut=True)

    def _reclaim(self, groups: list[BlockGroup], now: float, before: float, only_cut: bool = False) -> None:
        for group in groups:
            had = group.blocks
            if self._add_gaps(group.reclaim(now, before, only_cut), min(before, now)):
                self._counts[group.size_class] -= had - group.blocks
                self._vacant[group.size_class].add(group)
            if not group.blocks:
                del self._groups[group]
                self._cut.discard(group)
                self._vacant[group.size_class].discard(group)
                self._numbers.give_back(group.index)

    def cut(self, now: float, before: float) -> None:
        """Turns the idle tails of the loans into gaps."""
        self._cut.update(group for group in self._groups if self._add_gaps(group.cut(now, before), before))

    def _add_gaps(self, ranges: list[Range], idle_from: float) -> bool:
        for start, size in ranges:
            self.space.give_back(start, size)
        if ranges:
            self.withhold(self.withheld)
            self._gaps_idle_from = max(self._gaps_idle_from, idle_from)
        return bool(ranges)
