"""Free ranges of a segment, and free numbers."""

import heapq
from collections.abc import Collection, Iterable
from typing import TypeAlias

from ipcmem.errors import PoolExhausted

Range: TypeAlias = tuple[int, int]  # a start and a size

_ALIGNMENT = 512


class FreeSpace:
    """The gaps in one segment. Neighbours merge as soon as both are free."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self._ends = {0: size}  # by start
        self._starts = {size: 0}  # by end

    def restore(self, blocks: Iterable[Range], holes: Collection[Range]) -> None:
        """Takes those ranges, which do not overlap, out of a space that is still whole."""
        self._ends, self._starts, self.free, end = {}, {}, 0, 0
        for start, size in [*sorted([*blocks, *holes]), (self.size, 0)]:
            if start > end:
                self.give_back(end, start - end)
            end = start + size
        self.size -= sum(size for _, size in holes)

    @property
    def largest_gap(self) -> int:
        return max((end - start for start, end in self._ends.items()), default=0)

    def take(self, size: int, most: int = 1, from_end: bool = False) -> range:
        """The offsets of up to `most` adjacent blocks; empty if no gap fits one.

        They come from the start of the tightest gap, or from the end of the last.
        """
        fitting = [gap for gap in self._ends.items() if gap[1] - gap[0] >= size] if size <= self.free else []
        if not fitting:
            return range(0)
        start, end = max(fitting) if from_end else min(fitting, key=lambda gap: (gap[1] - gap[0], gap[0]))
        taken = min(most, (end - start) // size) * size
        first = (end - taken) // _ALIGNMENT * _ALIGNMENT if from_end else start
        self._remove(start, first, first + taken)
        return range(first, first + taken, size)

    def pages(self, page: int) -> int:
        """The bytes that `give_up` could part with."""
        return sum(max(end // page + -start // page, 0) for start, end in self._ends.items()) * page

    def give_up(self, most: int, page: int) -> list[Range]:
        """Parts for good with whole pages of the gaps, up to `most` bytes. Returns the holes."""
        holes = []
        for start, end in sorted(self._ends.items(), key=lambda gap: gap[1] - gap[0]):
            last = end // page * page
            size = min((last - start) // page, most // page) * page
            if size > 0:
                self._remove(start, last - size, last)
                holes.append((last - size, size))
                self.size, most = self.size - size, most - size
        return holes

    def take_out(self, ranges: Iterable[Range]) -> int:
        """Takes whatever is free of those ranges, and returns how much that was."""
        before = self.free
        for first, size in ranges:
            for start, end in [gap for gap in self._ends.items() if gap[0] < first + size and first < gap[1]]:
                self._remove(start, max(start, first), min(end, first + size))
        return before - self.free

    def _remove(self, start: int, first: int, last: int) -> None:
        """Takes the bytes from `first` to `last` out of the gap at `start`."""
        del self._starts[end := self._ends.pop(start)]
        for low, high in ((start, first), (last, end)):
            if low < high:
                self._add(low, high)
        self.free -= last - first

    def give_back(self, start: int, size: int) -> None:
        end = start + size
        self.free += size
        if start in self._starts:
            start = self._starts.pop(start)
        if end in self._ends:
            end = self._ends.pop(end)
        self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        self._ends[start], self._starts[end] = end, start


class Numbers:
    """Hands out the lowest free indices of a table, so that the table's used part stays small."""

    def __init__(self, limit: int, what: str, taken: Iterable[int] = ()) -> None:
        self._limit, self._what = limit, what
        self.restore(taken)

    def restore(self, taken: Iterable[int]) -> None:
        taken = set(taken)
        self._next = max(taken, default=-1) + 1
        self._returned = [number for number in range(self._next) if number not in taken]

    @property
    def left(self) -> int:
        return self._limit - self._next + len(self._returned)

    def take(self, count: int = 1) -> list[int]:
        if count > self.left:
            raise PoolExhausted(f"the daemon has reached its limit of {self._what}")
        reused = [heapq.heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        fresh = range(self._next, self._next + count - len(reused))
        self._next = fresh.stop
        return [*reused, *fresh]

    def give_back(self, number: int) -> None:
        heapq.heappush(self._returned, number)
