"""The books of one segment: its blocks, its gaps, and how long they have been idle."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ipcmem.server.keeper import Keeper, Shelf, has_free, last_held, survey
from ipcmem.server.space import FreeSpace, Numbers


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
        self,
        keeper: Keeper,
        numbers: Numbers,
        number: int,
        size: int,
        tier: int | None,
        can_have_holes: bool,
        now: float,
    ) -> None:
        self.number, self.space, self.can_have_holes = number, FreeSpace(size), can_have_holes
        self.tier = tier  # the sizes that it is for; None for all
        self._keeper, self._numbers = keeper, numbers
        self._shelves: dict[Shelf, None] = {}  # in order, so that a run can be repeated
        self._counts: Counter[int] = Counter()  # of blocks, by size class
        self._vacant: defaultdict[int, set[Shelf]] = defaultdict(set)  # by size class
        self._cut: set[Shelf] = set()  # those that may have a cut block
        self._gaps_idle_from = now
        self.withheld: list[tuple[int, int]] = []  # ranges that no block may have again
        self._unusable = 0  # bytes of those that would otherwise be gaps

    @property
    def size(self) -> int:
        """Without its holes."""
        return self.space.size

    @property
    def is_empty(self) -> bool:
        return not self._shelves

    def count(self, size_class: int) -> int:
        return self._counts[size_class]

    def has_free(self, size_class: int) -> bool:
        return has_free(self._shelves, size_class)

    def last_held(self, size_class: int) -> int:
        return last_held(self._shelves, size_class)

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
                shelf = Shelf(self._keeper, self._numbers.take()[0], key, self.number, size)
                self._shelves[shelf] = None
                vacant.add(shelf)
            shelf = next(iter(vacant))
            if shelf.carve(offset, idle_from):
                self._counts[shelf.size_class] += 1
                return
            vacant.remove(shelf)

    def adopt(self, shelves: Iterable[tuple[int, int, int]], holes: list[tuple[int, int]], now: float) -> list[Shelf]:
        """Takes over an earlier server's shelves, given by index, key and block size. Returns those that it kept.

        Any client can write into the ledger, so a shelf whose blocks overlap others is left out.
        """
        found = [Shelf(self._keeper, index, key, self.number, size) for index, key, size in shelves]
        ranges = {shelf: shelf.adopt(self.size, now) for shelf in found}
        owners = [(piece, shelf) for shelf, pieces in ranges.items() for piece in pieces]
        end, last = 0, None
        for (start, size), owner in sorted([*owners, *((hole, None) for hole in holes)], key=lambda each: each[0]):
            if start < end and (culprit := owner or last):
                culprit.disown()
            if start + size > end:
                end, last = start + size, owner
        kept = [shelf for shelf in found if shelf.blocks]
        self.space.restore([piece for shelf in kept for piece in ranges[shelf]], holes)
        for shelf in kept:
            self._shelves[shelf] = None
            self._counts[shelf.size_class] += shelf.blocks
            self._vacant[shelf.size_class].add(shelf)
        self._cut = {shelf for shelf in kept if shelf.has_cut}
        return kept

    def condemn(self) -> None:
        for shelf in self._shelves:
            shelf.condemn()

    def withhold(self, ranges: list[tuple[int, int]]) -> None:
        self.withheld = ranges
        self._unusable += self.space.take_out(ranges)

    def survey(self, now: float, before: float) -> Survey:
        found = Survey(*survey(self._shelves, now, before))
        return found._replace(gaps=self.space.free + self._unusable if self._gaps_idle_from <= before else 0)

    def reclaim(self, now: float, before: float) -> None:
        """Turns the idle blocks into gaps, which can serve any size."""
        self._reclaim(list(self._shelves), now, before)

    def reclaim_for(self, size: int, now: float) -> None:
        """Only until a gap has that size, and first from the shelves that have most to spare."""
        shelves = sorted(self._shelves, key=lambda shelf: (-Survey(*survey([shelf], now, now)).blocks, shelf.index))
        count = 1
        while shelves and self.space.largest_gap < size:
            self._reclaim(shelves[:count], now, now)
            del shelves[:count]
            count *= 2

    def reclaim_cut(self, now: float) -> None:
        """Only the blocks that were cut, and so can serve nobody once they are free."""
        self._reclaim(list(self._cut), now, now, only_cut=True)

    def _reclaim(self, shelves: list[Shelf], now: float, before: float, only_cut: bool = False) -> None:
        for shelf in shelves:
            had = shelf.blocks
            if self._add_gaps(shelf.reclaim(now, before, only_cut), min(before, now)):
                self._counts[shelf.size_class] -= had - shelf.blocks
                self._vacant[shelf.size_class].add(shelf)
            if not shelf.blocks:
                del self._shelves[shelf]
                self._cut.discard(shelf)
                self._vacant[shelf.size_class].discard(shelf)
                self._numbers.give_back(shelf.index)

    def cut(self, now: float, before: float) -> None:
        """Turns the idle tails of the loans into gaps."""
        self._cut.update(shelf for shelf in self._shelves if self._add_gaps(shelf.cut(now, before), before))

    def _add_gaps(self, ranges: list[tuple[int, int]], idle_from: float) -> bool:
        for start, size in ranges:
            self.space.give_back(start, size)
        if ranges:
            self.withhold(self.withheld)
            self._gaps_idle_from = max(self._gaps_idle_from, idle_from)
        return bool(ranges)
