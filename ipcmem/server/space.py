"""Free ranges of a segment, and free numbers."""

import heapq

from ipcmem.errors import PoolExhausted


class FreeSpace:
    """The gaps in one segment. Neighbours merge as soon as both are free."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self._ends = {0: size}  # by start
        self._starts = {size: 0}  # by end

    @property
    def largest_gap(self) -> int:
        return max((end - start for start, end in self._ends.items()), default=0)

    def take(self, size: int, most: int = 1) -> range:
        """The offsets of up to `most` adjacent blocks from the tightest gap that fits one; empty if none does."""
        fitting = ((end - start, start) for start, end in self._ends.items() if end - start >= size)
        gap, start = min(fitting, default=(0, 0)) if size <= self.free else (0, 0)
        taken = min(most, gap // size) * size
        if taken:
            del self._starts[self._ends.pop(start)]
            if taken < gap:
                self._add(start + taken, start + gap)
            self.free -= taken
        return range(start, start + taken, size)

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

    def __init__(self, limit: int, what: str) -> None:
        self._limit, self._what = limit, what
        self._next = 0
        self._returned: list[int] = []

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
